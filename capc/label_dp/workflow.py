"""From files to a label-private model's file and its scores: what `capc train-private` does."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from capc.data.load import load
from capc.data.options import Options
from capc.errors import InputError
from capc.files import check_output, write_private
from capc.label_dp.holding_out import Parts
from capc.label_dp.model_file import PrivacyCard, PrivateModel, shaped
from capc.label_dp.training import budget_of, method_named, train
from capc.learn.metrics import evaluate
from capc.learn.saved import Use
from capc.party.querier.files import QuerierFiles
from capc.progress import Progress
from capc.schema import Schema
from capc.wording import counted


def train_on_files(
    data: list[Path],
    loading: dict[str, Any],
    reading: dict[str, Any],
    *,
    network: Callable[[Schema], tuple[str, nn.Module]],
    method: str,
    options: dict[str, Any],
    epsilon: float,
    delta: float,
    held_out: float | None,
    rows_per_person: int | None,
    config: Path | None,
    labels_files: Sequence[Path],
    out: Path | None,
    overwrite: bool,
    seed: int,
    progress: Progress,
) -> dict[str, Any]:
    """`loading` and `reading` go to `capc.load`. With a querier's `config`, its schema reads the data."""
    budget_of(epsilon, delta, method_named(method, options))
    if out:
        check_output(out, overwrite=overwrite, inputs=data)
    released, use = None, Use()
    if config:
        if loading:
            raise InputError(
                f"leave out `{next(iter(loading))}`: a querier's records are read by the consortium's "
                "schema and the config's [data] table"
            )
        site = QuerierFiles(config, Options(**reading))
        if len(data) != 1:
            raise InputError("with `config` or `labels_file`, name one file: this site's labelled records")
        use = Use(site_map=site.lasting_map)
        records, notes = site.read(data[0], labels=True).records, site.warnings
        parts = Parts.of_records(site.schema, records, by_person=site.knows_people, share=held_out)
        if labels_files:
            cases, answers = site.publishable(labels_files)
            released = shaped(parts.schema, cases), answers
        if out:
            check_output(out, overwrite=overwrite, inputs=site.inputs)
    else:
        table = load(data[0] if len(data) == 1 else data or None, **loading, **reading, progress=progress)
        parts, notes = Parts.of_dataset(table, share=held_out), list(table.notes)
        if parts.schema.single_label and out:
            notes.append("The model file names the held-out people's classes, and ε does not cover that.")
        if not parts.by_person:
            # Here, rows with equal features are protected one by one.
            notes = [note for note in notes if not note.startswith("With no `person`")]
    if rows_per_person and not parts.by_person:
        raise InputError("`rows_per_person` needs the id column: give `person`, or data.person in `config`")
    _check_scorable(parts)
    schema = parts.schema
    name, module = network(schema)
    trained = train(
        module,
        shaped(schema, parts.own.x),
        parts.targets,
        epsilon=epsilon,
        method=method,
        delta=delta,
        person=parts.own.person if parts.by_person else None,
        rows_per_person=rows_per_person,
        released=released,
        seed=seed,
        progress=progress,
        **options,
    )
    card = PrivacyCard(
        model=name,
        method=method,
        epsilon=trained.epsilon,
        delta=trained.delta,
        unit="person" if parts.by_person else "row",
    )
    private = PrivateModel(module, schema, card, use)
    if out:
        write_private(out, private.to_bytes())
    metrics = None
    if len(parts.held_out):
        metrics = evaluate(private, parts.held_out, single_label=schema.single_label)
    return card.model_dump() | {
        "accuracy": metrics and metrics.acc,
        "metrics": metrics and metrics.as_dict(),
        "labels": schema.labels,
        "records": len(parts.own),
        "held_out": len(parts.held_out),
        "queries": len(released[0]) if released else 0,
        "out": out and str(out),
        "warnings": notes,
    }


def _check_scorable(parts: Parts) -> None:
    """Before the training, which cannot be repeated for free."""
    y, known = parts.held_out.y, parts.held_out.known_cells
    if len(y) and not ((y & known).any(axis=0) & (~y & known).any(axis=0)).any():
        raise InputError(
            f"no label has both a yes and a no in the {counted(len(y), 'held-out row')}; "
            "raise `held_out`, or set it to 0 to go without a score"
        )
