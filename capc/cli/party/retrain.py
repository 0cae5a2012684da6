"""`capc retrain`: a site's records and its labels files to a model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from capc.cli.party import querier_options as options
from capc.cli.party.options import CONFIG, ConfigFile, report
from capc.cli.reading import Reading, reads_records
from capc.cli.shared import Json
from capc.data.options import Options
from capc.errors import InputError
from capc.wording import counted


@reads_records
def retrain(
    records: options.OwnRecords,
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    labels_file: Annotated[list[Path] | None, options.LABELS_FILE] = None,
    more: options.MoreLabelsFiles = None,
    alone: Annotated[bool, Option("--alone", help="Train on this site's records only.")] = False,
    model: options.StudentModel = "linear",
    student: Annotated[
        str | None, Option(help="fixmatch or pate-g: a network that learns from unlabelled cases too.")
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
    from threadpoolctl import threadpool_limits

    from capc.data.site.gaps import Gaps
    from capc.files import check_output
    from capc.learn.bayes import student as learning
    from capc.learn.networks.pool_student import PoolStudent, train_with_pool
    from capc.learn.networks.released import with_released
    from capc.party.querier.files import QuerierFiles
    from capc.party.querier.student_file import save_student

    clinic = QuerierFiles(config, Options(**reading))
    own = clinic.read(records, labels=True).records
    lessons = clinic.lessons(files)
    if student and len(lessons.pool) < len(lessons.x):
        raise InputError("--student learns from real cases; leave out the labels files that answer probes")
    unlabelled = lessons.pool
    if pool:
        cases = clinic.read(pool, labels=False)
        unlabelled = cases.records.x[Gaps.of(cases, clinic.schema).usable]
    check_output(out, overwrite=overwrite, inputs=clinic.inputs)
    trained: learning.Student | PoolStudent
    if student:
        labelled = with_released(own, lessons.x, *lessons.answers)
        trained = train_with_pool(labelled, unlabelled, student=student, schema=clinic.schema, seed=seed)
    else:
        with threadpool_limits(1):
            trained = learning.train_alone(
                own, pool=unlabelled, model=model, single_label=clinic.schema.single_label, seed=seed
            )
            if files:
                trained = learning.retrain(
                    trained,
                    lessons.x,
                    lessons.answers,
                    shard_size=shard_size,
                    teacher_model=teacher_model,
                    seed=seed,
                )
    save_student(out, trained.model, clinic.fingerprint, trained.untaught)
    untaught = [clinic.schema.labels[label] for label in trained.untaught]
    facts = {
        "out": str(out),
        "records": len(own),
        "queries": len(lessons.x),
        "kept_old": trained.kept_old,
        "reason": trained.reason,
        "untaught": untaught,
        "warnings": clinic.warnings,
    }
    lines = options.warning_lines(clinic.warnings)
    if alone or trained.kept_old:
        lines.append(f"Trained on {counted(len(own), 'record')} alone. {trained.reason}".strip())
    else:
        lines.append(
            f"Trained on {counted(len(own), 'record')} and {counted(len(lessons.x), 'query', 'queries')}."
        )
    if untaught:
        lines.append(f"Nothing was learned of {', '.join(untaught)}: `capc predict` leaves that empty.")
    report(json, facts, *lines, f"Model: {out}")
