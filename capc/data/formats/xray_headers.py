"""Know the tables of CheXpert, MIMIC-CXR and NIH's ChestX-ray14 by their headers."""

import re

from capc.data.parsing.selection import named
from capc.data.table import Column, Table

FINDINGS = (
    *("No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"),
    *("Fracture", "Support Devices"),
)
_MIN_FINDINGS = 5  # many studies keep only those of CheXpert's competition
PATIENT = re.compile(r"(?:^|[/\\_])patient(\d+)", re.IGNORECASE)


def is_xrays(table: Table) -> bool:
    return is_nih(table) or _is_chexpert(table) or is_mimic(table)


def column_named(table: Table, name: str) -> Column | None:
    found = named([column.name for column in table.columns], name)
    return next((column for column in table.columns if column.name in found), None)


def _has_findings(table: Table) -> bool:
    return sum(bool(column_named(table, name)) for name in FINDINGS) >= _MIN_FINDINGS


def is_nih(table: Table) -> bool:
    return all(column_named(table, name) for name in ("Image Index", "Finding Labels", "Patient ID"))


def _is_chexpert(table: Table) -> bool:
    path = column_named(table, "Path")
    return path is not None and any(map(PATIENT.search, path.texts)) and _has_findings(table)


def is_mimic(table: Table) -> bool:
    return all(column_named(table, name) for name in ("subject_id", "study_id")) and _has_findings(table)
