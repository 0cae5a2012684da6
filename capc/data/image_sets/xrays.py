"""Read the labels, patients and images of CheXpert, MIMIC-CXR and NIH's ChestX-ray14."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from capc.data.formats.xray_headers import (
    FINDINGS,
    PATIENT,
    column_named,
    is_mimic,
    is_nih,
)
from capc.data.image_sets.columns import IMAGE, PARTS, cells_of, noting, policy, text_column
from capc.data.image_sets.finding import Finder, all_found
from capc.data.options import Options
from capc.data.table import Column, Table
from capc.data.text import fold, fold_code, tidy
from capc.errors import InputError

_METADATA = (
    *("Sex", "Age", "Frontal/Lateral", "AP/PA", "ViewPosition"),
    *("Patient Age", "Patient Gender", "Patient Sex", "View Position"),
)
_MARK = re.compile(r"([-−–]1|\+?1|0)(?:[.,]0+)?(?:e[-+]?0+)?")
_AGE = re.compile(r"(\d+) ?([ymwd])")
_PER_YEAR = {"y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}
_OF_ANY_TABLE = ("sheet", "columns", "images", "label_names")

Beside = Callable[[str], Table | None]
"""Reads the table in the same folder whose name holds a word."""


def read_xrays(table: Table, finder: Finder, beside: Beside, options: Options) -> Table:
    if is_nih(table):
        options.refuse(f"{table.name}, which is NIH's ChestX-ray14", but=_OF_ANY_TABLE)
        return _with_images(_nih(table), "Image Index", finder)
    options.refuse(table.name, but=(*_OF_ANY_TABLE, "uncertain", "unmentioned"))
    if is_mimic(table):
        return _with_images(_mimic(_findings(table, "MIMIC-CXR", options), beside), IMAGE, finder)
    return _with_images(_chexpert(_findings(table, "CheXpert", options)), "Path", finder)


def _needed(table: Table, name: str) -> Column:
    if not (column := column_named(table, name)):
        raise InputError(f"{table.name} lacks the column {name!r}. Use the file as its makers give it.")
    return column


def _findings(table: Table, maker: str, options: Options) -> Table:
    uncertain, doubt = policy("`uncertain`", options.uncertain, ("unknown", "yes", "no"))
    unmentioned, blank = policy("`unmentioned`", options.unmentioned, ("no", "unknown"))
    read = {}
    for name in FINDINGS:
        if column := column_named(table, name):
            marks = [_MARK.fullmatch(text) if text else "" for text in map(fold, column.texts)]
            if len(rows := column.rows_where([mark is None for mark in marks])):
                raise InputError(
                    f"{table.locate(column, rows)}: {maker}'s labels are 1, 0, -1 (uncertain) or empty "
                    "(not mentioned). Correct the cell."
                )
            cells = [{"0": "0", "1": "1", "+1": "1"}.get(mark[1], doubt) if mark else blank for mark in marks]
            read[column] = text_column(name, np.array(cells, dtype=object)[column.codes])
    return replace(
        noting(
            table,
            f"Read as {maker}. An uncertain label (-1) counts as {uncertain} (`uncertain`), "
            f"and one that is not mentioned as {unmentioned} (`unmentioned`).",
        ),
        columns=[read.get(column, column) for column in table.columns],
        labels=tuple(column.name for column in read.values()),
        blank_is_unknown="unknown" in (uncertain, unmentioned),
    )


def _chexpert(table: Table) -> Table:
    path = _needed(table, "Path")
    matches = [PATIENT.search(text) for text in path.texts]
    if len(rows := path.rows_where([match is None for match in matches])):
        raise InputError(
            f"{table.locate(path, rows)}: the path names no patient. "
            "CheXpert's are like train/patient00001/study1/view1_frontal.jpg."
        )
    ids = np.array([match[1] if match else "" for match in matches], dtype=object)[path.codes]
    others = [column for column in table.columns if column.name != "patient"]
    return replace(table, columns=[*others, text_column("patient", ids)], person="patient")


def _nih(table: Table) -> Table:
    age = column_named(table, "Patient Age")
    findings = _needed(table, "Finding Labels")
    read = {findings: replace(findings, lists=True)}
    if age:
        read[age] = replace(age, texts=list(map(_years, age.texts)))
    return replace(
        noting(table, "Read as NIH's ChestX-ray14."),
        columns=[read.get(column, column) for column in table.columns],
        labels=(findings.name,),
        person=_needed(table, "Patient ID").name,
    )


def _years(text: str) -> str:
    age = _AGE.fullmatch(fold(text))
    return f"{round(int(age[1]) / _PER_YEAR[age[2]], 2):g}" if age else text


def _mimic(table: Table, beside: Beside) -> Table:
    table = replace(table, person=_needed(table, "subject_id").name)
    if not column_named(table, "dicom_id"):
        if not (listing := beside("metadata") or beside("split")):
            return noting(
                table, "A row is a study. For images, put MIMIC-CXR's metadata CSV beside this one."
            )
        table = _row_for_each_image(table, listing)
    keys = (
        _keys(table, "subject_id"),
        _keys(table, "study_id"),
        map(tidy, cells_of(_needed(table, "dicom_id"))),
    )
    paths = [f"files/p{who[:2]}/p{who}/s{study}/{image}.jpg" for who, study, image in zip(*keys, strict=True)]
    others = [column for column in table.columns if column.name != IMAGE]
    table = replace(table, columns=[text_column(IMAGE, paths), *others])
    if not (split := beside("split")):
        return table
    parts = dict(zip(_keys(split, "dicom_id"), map(PARTS.get, _keys(split, "split")), strict=True))
    part = [parts.get(image) for image in _keys(table, "dicom_id")]
    if None in part:
        raise InputError(
            f"{split.name} does not say train, validate or test for the image of {table.name}, "
            f"{table.position_word} {table.positions[part.index(None)]}. Use files of one release."
        )
    return replace(table, part=np.array(part))


def _row_for_each_image(studies: Table, listing: Table) -> Table:
    index, wanted = (
        pd.MultiIndex.from_arrays([_keys(table, "subject_id"), _keys(table, "study_id")])
        for table in (studies, listing)
    )
    if index.has_duplicates:
        where = studies.locate(_needed(studies, "study_id"), np.flatnonzero(index.duplicated()))
        raise InputError(f"{where}: the study has an earlier row too. Keep one.")
    study = index.get_indexer(wanted)
    kept = np.flatnonzero(study >= 0)
    own = [_needed(listing, "dicom_id"), *filter(None, [column_named(listing, "ViewPosition")])]
    columns = [text_column(column.name, cells_of(column)[kept]) for column in own]
    columns += [text_column(column.name, cells_of(column)[study[kept]]) for column in studies.columns]
    notes = [f"A row is an image of {listing.name}, with its study's labels."]
    if len(kept) < len(study):
        notes.append(f"{len(study) - len(kept):,} images of studies without labels were left out.")
    return replace(
        noting(studies, *notes), name=listing.name, columns=columns, positions=listing.positions[kept]
    )


def _keys(table: Table, name: str) -> np.ndarray:
    column = _needed(table, name)
    return cells_of(replace(column, texts=list(map(fold_code, column.texts))))


def _with_images(table: Table, name: str, finder: Finder) -> Table:
    """The image alone is the feature; without images, what is known of the patient and the view."""
    paths = column_named(table, name)
    images = finder.with_images(paths) if paths else None
    if paths and name == "Path" and not (images and all_found(images)):
        images = finder.with_studies(paths) or images
    features = [images] if images else [found for title in _METADATA if (found := column_named(table, title))]
    used = {*table.labels, table.person, *(column.name for column in features)}
    note = (
        "The image is the only feature; the other columns are ignored."
        if images
        else "No images were found, so any age, sex and view are the features. Give the images with `images`."
    )
    return replace(
        noting(table, note),
        columns=[images if images and column is paths else column for column in table.columns],
        ignore=tuple(column.name for column in table.columns if column.name and column.name not in used),
    )
