"""`capc retrain`: a site's records and its labels files to a model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from capc.cli import querier_options as options
from capc.cli.party_options import CONFIG, ConfigFile, report
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json
from capc.data.options import Options
from capc.errors import InputError
from capc.study.wording import counted


@reads_records
def retrain(
    records: options.OwnRecords,
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    labels_file: Annotated[list[Path] | None, options.LABELS_FILE] = None,
    more: options.MoreLabelsFiles = None,
    alone: Annotated[bool, Option("--alone", help="Train on this site's records only.")] = False,
    model: options.StudentModel = "linear",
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
    from threadpoolctl import threadpool_limits

    from capc.learn import student as learning
    from capc.party.clinic import Clinic
    from capc.party.outputs import check_output
    from capc.party.student_file import save_student

    clinic = Clinic(config, Options(**reading))
    own = clinic.read(records, labels=True).records
    lessons = clinic.lessons(files)
    check_output(out, overwrite=overwrite, inputs=clinic.inputs)
    with threadpool_limits(1):
        student = learning.train_alone(
            own, pool=lessons.pool, model=model, single_label=clinic.schema.single_label, seed=seed
        )
        if files:
            student = learning.retrain(
                student,
                lessons.x,
                lessons.answers,
                shard_size=shard_size,
                teacher_model=teacher_model,
                seed=seed,
            )
    save_student(out, student.model, clinic.fingerprint, student.untaught)
    untaught = [clinic.schema.labels[label] for label in student.untaught]
    facts = {
        "out": str(out),
        "records": len(own),
        "queries": len(lessons.x),
        "kept_old": student.kept_old,
        "reason": student.reason,
        "untaught": untaught,
        "warnings": clinic.warnings,
    }
    lines = options.warning_lines(clinic.warnings)
    if alone or student.kept_old:
        lines.append(f"Trained on {counted(len(own), 'record')} alone. {student.reason}".strip())
    else:
        lines.append(
            f"Trained on {counted(len(own), 'record')} and {counted(len(lessons.x), 'query', 'queries')}."
        )
    if untaught:
        lines.append(f"Nothing was learned of {', '.join(untaught)}: `capc predict` leaves that empty.")
    report(json, facts, *lines, f"Model: {out}")
