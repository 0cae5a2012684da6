"""`capc retrain`: a site's records and its labels files to a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from capc.cli.party import querier_options as options
from capc.cli.party.options import CONFIG, ConfigFile, report
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json
from capc.data.options import Options
from capc.errors import InputError
from capc.learn.registry import STUDENTS
from capc.wording import counted, either


@reads_records
def retrain(
    records: options.OwnRecords,
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    labels_file: Annotated[list[Path] | None, options.LABELS_FILE] = None,
    more: options.MoreLabelsFiles = None,
    alone: Annotated[bool, Option("--alone", help="Train on this site's records only.")] = False,
    model: options.StudentModel = "linear",
    student: Annotated[
        str | None, Option(help=f"{either(STUDENTS)}: a network that learns from unlabelled cases too.")
    ] = None,
    pool: Annotated[Path | None, Option(help="For --student: this site's unlabelled cases.")] = None,
    teacher_model: options.TeacherModel = "linear",
    shard_size: options.ShardSize = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    config: ConfigFile = CONFIG,
    json: Json = False,
    *,
    reading: Reading,
) -> None:
    """Train this site's model on its own records and the teachers' labels. This spends nothing."""
    files = [*(labels_file or []), *(more or [])]
    if alone == bool(files):
        raise InputError("give either a --labels-file from `capc ask`, or --alone")
    if (student is None) != (pool is None):
        raise InputError("--student learns from the unlabelled cases of --pool; give both, or neither")
    if student and (model, teacher_model, shard_size) != ("linear", "linear", None):
        raise InputError("--student has its own network; leave out --model, --teacher-model and --shard-size")
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.retraining import retrain_into

    site = QuerierFiles(config, Options(**reading))
    learning: dict[str, Any] = {"model": model, "student": student, "pool": pool, "seed": seed}
    teachers: dict[str, Any] = {"shard_size": shard_size, "teacher_model": teacher_model}
    facts = retrain_into(out, site, records, files, overwrite=overwrite, **learning, **teachers)
    lines, own = options.warning_lines(site.warnings), counted(facts["records"], "record")
    if alone or facts["kept_old"]:
        lines.append(f"Trained on {own} alone. {facts['reason']}".strip())
    else:
        lines.append(f"Trained on {own} and {counted(facts['queries'], 'query', 'queries')}.")
    if untaught := facts["untaught"]:
        lines.append(f"Nothing was learned of {', '.join(untaught)}: `capc predict` leaves that empty.")
    report(json, facts, *lines, f"Model: {out}")
