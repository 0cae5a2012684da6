"""`capc train-private`: a model that protects the labels that it was trained on."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from capc.cli import shared
from capc.cli.party import querier_options
from capc.cli.party.options import CONFIG, report
from capc.cli.reading import Reading, reads_records
from capc.cli.stopping import stoppable
from capc.data.options import Options
from capc.errors import InputError
from capc.rounding import at_least
from capc.wording import counted, score

if TYPE_CHECKING:
    from capc.label_dp.holding_out import Parts
    from capc.party.querier.files import QuerierFiles

_METHODS = "altconv, selfconv, selfspan, dp-sgd, rr, rr-debiased, rr-with-prior, lp-2st, alibi or pate-fm"
_QUERIER = "A querier's model"


@reads_records
def train_private(
    epsilon: Annotated[float, Option(help="What the model may tell of one row's, or person's, labels.")],
    data: shared.Data = None,
    method: Annotated[str, Option(help=f"{_METHODS}.")] = "altconv",
    delta: shared.Delta = 1e-5,
    labels: shared.Labels = None,
    person: shared.Person = None,
    ignore: shared.Ignore = None,
    rows_per_person: Annotated[
        int | None, Option(min=1, help="The most rows to use of each person. Default: the median.")
    ] = None,
    held_out: Annotated[
        float | None,
        Option(help="The share of people to score on, outside ε. Default: the source's test part, or 0.2."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="logistic (default), edges (default for pixels), whitened, dense, cnn or file.py:name."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", help="One of the method's options, as in steps=300. Repeatable."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="Fixes the first weights, and never the noise.")] = 0,
    out: Annotated[Path | None, Option(help="The model file to write, such as model.safetensors.")] = None,
    overwrite: querier_options.Overwrite = False,
    backbone: shared.Backbone = None,
    embed: shared.Embed = None,
    image_size: shared.ImageSize = None,
    components: Annotated[
        int | None,
        Option(
            help="Inputs that an embedding is reduced to. Default: 128.",
            rich_help_panel=shared.BACKBONE_PANEL,
        ),
    ] = None,
    labels_file: Annotated[
        list[Path] | None,
        Option(
            help="Also learn from this file of `capc ask --publish`. Repeatable.", rich_help_panel=_QUERIER
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(help="Read DATA as this party does, under its consortium's schema.", rich_help_panel=_QUERIER),
    ] = None,
    json: shared.Json = False,
    *,
    reading: Reading,
) -> None:
    """Train a model that keeps the labels private, where the features are public. Each run costs ε anew."""
    from capc.data.load import load
    from capc.files import check_output, write_private
    from capc.label_dp import train
    from capc.label_dp.holding_out import Parts
    from capc.label_dp.model_file import PrivacyCard, PrivateModel, shaped
    from capc.label_dp.training import budget_of, method_named
    from capc.learn.metrics import evaluate
    from capc.study.named_network import network_named

    options = _options(settings or [], method)
    budget_of(epsilon, delta, method_named(method, options))
    loading: dict[str, Any] = {"labels": labels, "person": person, "ignore": ignore, "backbone": backbone}
    loading |= {"embed": embed, "image_size": image_size, "components": components}
    if out:
        check_output(out, overwrite=overwrite, inputs=data or [])

    with shared.progress_bars() as bars, stoppable(bars) as progress:
        released = None
        if config or labels_file:
            clinic = _clinic(config, loading, reading)
            parts = _querier_parts(clinic, data or [], held_out)
            if labels_file:
                cases, answers = clinic.publishable(labels_file)
                released = shaped(parts.schema, cases), answers
            if out:
                check_output(out, overwrite=overwrite, inputs=clinic.inputs)
            notes = clinic.warnings
        else:
            given = {name: value for name, value in loading.items() if value is not None}
            source = data[0] if data and len(data) == 1 else data or None
            table = load(source, **given, **reading, progress=progress)
            parts, notes = Parts.of_dataset(table, share=held_out), list(table.notes)
            if parts.schema.single_label and out:
                notes.append("The model file names the held-out people's classes, and ε does not cover that.")
            if not parts.by_person:
                # Here, rows with equal features are protected one by one.
                notes = [note for note in notes if not note.startswith("With no `person`")]
        if rows_per_person and not parts.by_person:
            raise InputError(
                "--rows-per-person needs the id column: give --person, or data.person in --config"
            )
        _check_scorable(parts)
        schema = parts.schema
        name, module = network_named(model or ("edges" if schema.image_shape else "logistic"), schema, seed)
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
    private = PrivateModel(module, schema, card)
    if out:
        write_private(out, private.to_bytes())
    metrics = None
    if len(parts.held_out):
        metrics = evaluate(private, parts.held_out, single_label=schema.single_label)
    facts = card.model_dump() | {
        "accuracy": metrics and metrics.acc,
        "metrics": metrics and metrics.as_dict(),
        "labels": schema.labels,
        "records": len(parts.own),
        "held_out": len(parts.held_out),
        "queries": len(released[0]) if released else 0,
        "out": out and str(out),
        "warnings": notes,
    }
    report(json, facts, *(f"note: {note}" for note in notes), *_lines(facts))


def _options(settings: list[str], method: str) -> dict[str, Any]:
    from capc.label_dp.training import options_of

    options: dict[str, Any] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        try:
            number = float(text)
        except ValueError:
            raise InputError(
                f"--set takes NAME=NUMBER, one each time; {method} has {options_of(method)}"
            ) from None
        options[name.replace("-", "_")] = int(number) if number.is_integer() else number
    return options


def _clinic(config: Path | None, loading: dict[str, Any], reading: Reading) -> "QuerierFiles":
    from capc.party.querier.files import QuerierFiles

    if given := [name for name, value in loading.items() if value is not None]:
        raise InputError(
            f"leave out --{given[0].replace('_', '-')}: a querier's records are read by the consortium's "
            "schema and the config's [data] table"
        )
    return QuerierFiles(config or Path(os.environ.get("CAPC_CONFIG") or CONFIG), Options(**reading))


def _querier_parts(clinic: "QuerierFiles", data: list[Path], held_out: float | None) -> "Parts":
    from capc.label_dp.holding_out import Parts

    if len(data) != 1:
        raise InputError("with --config or --labels-file, name one file: this site's labelled records")
    records = clinic.read(data[0], labels=True).records
    return Parts.of_records(clinic.schema, records, by_person=clinic.knows_people, share=held_out)


def _check_scorable(parts: "Parts") -> None:
    """Before the training, which cannot be repeated for free."""
    y, known = parts.held_out.y, parts.held_out.known_cells
    if len(y) and not ((y & known).any(axis=0) & (~y & known).any(axis=0)).any():
        raise InputError(
            f"no label has both a yes and a no in the {counted(len(y), 'held-out row')}; "
            "raise --held-out, or set it to 0 to go without a score"
        )


def _lines(facts: dict[str, Any]) -> list[str]:
    records = counted(facts["records"], "record")
    released = f" and {counted(facts['queries'], 'released case')}" if facts["queries"] else ""
    unit = "all the labels of one person" if facts["unit"] == "person" else "the labels of one row"
    lines = [
        f"trained   {facts['model']} by {facts['method']}, on {records}{released}",
        f"privacy   ε = {at_least(facts['epsilon'])} at δ = {facts['delta']:g}, for {unit}",
    ]
    if metrics := facts["metrics"]:
        figures = f"accuracy {score(metrics['acc'])}, balanced {score(metrics['bac'])}"
        lines.append(f"scored    {figures}, AUC {score(metrics['auc'])}")
        lines.append(
            f"ε does not cover the features, the labels of the {counted(facts['held_out'], 'held-out row')}, "
            "or these scores."
        )
    else:
        lines.append("ε does not cover the features.")
    if facts["unit"] == "row":
        lines.append("If someone can have several rows, name their id column: ε covers them only then.")
    return [*lines, f"Model: {facts['out']}" if facts["out"] else "The model was not kept: --out saves it."]
