"""Turn what a script passes as teachers into what each answerer holds."""

import warnings
from collections.abc import Sequence
from math import prod
from os import PathLike
from typing import Any

from capc.data.inputs import read_inputs
from capc.errors import InputError
from capc.learn.teachers.importing import ImportedModel
from capc.models.callables import CallableTeacher
from capc.models.columns import check_fitted, check_one_order
from capc.models.ensemble import Ensemble
from capc.models.fixed_point import MARGIN, Unproven, calibrate, fit
from capc.models.importers.imported import cause_of
from capc.models.importers.outputs import align, picks_one_class
from capc.models.importers.sources import built, read_model
from capc.models.importers.trees import Declared
from capc.models.layers import Digits
from capc.models.made_up import made_up_inputs
from capc.models.shards import check_disjoint
from capc.net.consortium import Task
from capc.roles.kinds import Teachers
from capc.schema import Schema
from capc.sums.site import SiteRecords

_AS_DATA = (Ensemble, ImportedModel, str, PathLike)


class LocalTeachers:
    """Every teacher, imported and checked before any party starts."""

    def __init__(
        self,
        teachers: Sequence[Any],
        task: Task,
        schema: Schema | None,
        *,
        public: bool,
        calibration: Any,
        plaintext: bool = False,
    ) -> None:
        if not isinstance(teachers, Sequence) or isinstance(teachers, str) or not teachers:
            raise InputError("teachers must be a list with one list of teachers for each answerer")
        self._task, self._public, self._plaintext, self._guessed = task, public, plaintext, 0
        self._unfit_for_shares: list[str] = []
        self._notes: list[str] = []
        self._margin = MARGIN
        self._schema, self._single_label = schema, schema.single_label if schema else None
        self._calibration = (
            None if calibration is None else read_inputs(calibration, task.input_shape, schema)
        )
        self.ranks_only = False
        """Whether some teacher's logits have an order, but no yes or no."""
        self.fitted: list[tuple[str, ...]] = []
        """Each list of column names that some teacher was fitted on."""
        self.held = [self._held(f"answerer-{i + 1}", own) for i, own in enumerate(teachers)]
        check_one_order(self.fitted)
        self.take_empty = all(
            isinstance(some, Ensemble) and isinstance(some.architecture.encoding, Digits)
            for own in self.held
            for some in own
            if not isinstance(some, SiteRecords)
        )
        """Whether a query may hold NaN, which only trees can read."""
        if self._unfit_for_shares:
            warnings.warn(
                "some teachers vote here only because the engine is plaintext, and not on secret queries: "
                + " | ".join(dict.fromkeys(self._unfit_for_shares)),
                stacklevel=3,
            )
        for note in dict.fromkeys(self._notes):
            warnings.warn(note, stacklevel=3)
        if self._guessed:
            warnings.warn(
                f"the fixed-point range of {self._guessed} teacher(s) cannot be proven, so it was "
                f"calibrated on made-up inputs with a margin of {self._margin} or more; a query beyond that "
                "gets a wrong vote. Pass calibration= with public inputs like your queries",
                stacklevel=3,
            )

    def _held(self, answerer: str, own: Any) -> list[Teachers]:
        own = [own] if isinstance(own, (*_AS_DATA, SiteRecords)) else own
        if not isinstance(own, Sequence) or not own:
            raise InputError(
                f"{answerer} needs a list of one or more teachers, as in [[net_a, net_b], [net_c]]"
            )
        records = [t for t in own if isinstance(t, SiteRecords)]
        own = [t for t in own if not isinstance(t, SiteRecords)]
        widths = prod(self._task.input_shape), len(self._task.labels)
        if len(records) > 1 or any(each.widths != widths for each in records):
            raise InputError(
                f"{answerer} may keep one set of records, with the consortium's inputs and labels"
            )
        try:
            taken = [self._teacher(t) for t in own]
            callables = [t for t in taken if isinstance(t, CallableTeacher)]
            ensembles = [t for t in taken if isinstance(t, Ensemble)]
            shards = [shard for each in ensembles for shard in each.shards or ()]
            check_disjoint(shards, len(callables) + sum(map(len, ensembles)))
            return [*map(self._fitting, Ensemble.stack(ensembles)), *callables, *records]
        except InputError as error:
            raise InputError(f"{answerer}: {error}") from None

    def _teacher(self, teacher: Any) -> Ensemble | CallableTeacher:
        task = self._task
        if self._public and not isinstance(teacher, _AS_DATA):
            return self._callable(teacher)
        if isinstance(teacher, ImportedModel):
            self._note_columns(teacher.columns)
            teacher = teacher.ensemble
        declared = Declared(labels=len(task.labels), encoded=self._schema is not None)
        teacher = built(teacher, None)
        try:
            imported = read_model(teacher, task.input_shape, task.input_bound, declared=declared)
        except InputError as error:
            if isinstance(teacher, _AS_DATA) or not (self._plaintext or self._public):
                raise
            if not self._public:
                self._unfit_for_shares.append(cause_of(error))
            return self._callable(teacher)
        self._notes += imported.notes
        self._note_columns(imported.columns)
        imported = align(imported, self._task.labels, self._single_label)
        self.ranks_only |= imported.ranks_only
        return imported.ensemble

    def _callable(self, teacher: Any) -> CallableTeacher:
        teacher = built(teacher, None)
        if hasattr(teacher, "state_dict"):
            from capc.models.importers.called import wrap_module

            teacher = wrap_module(teacher, len(self._task.labels), self._single_label)
        function = teacher if callable(teacher) else getattr(teacher, "predict", None)
        if function is None:
            raise InputError(
                f"a teacher must be callable, or have a predict method; got {type(teacher).__name__}"
            )
        estimator = getattr(function, "__self__", teacher)
        if hasattr(estimator, "fit"):
            from capc.models.importers.from_sklearn import wrap_estimator

            function, columns = wrap_estimator(estimator, function, self._task.labels, self._single_label)
            self._note_columns(columns)
        wrapped = CallableTeacher(function, self._task.input_shape, self._task.labels)
        if wrapped.check(self._task.input_bound):
            if self._single_label is False:
                raise picks_one_class()
            self.ranks_only = True
        return wrapped

    def _note_columns(self, columns: tuple[str, ...] | None) -> None:
        check_fitted(columns, self._schema)
        if columns and columns not in self.fitted:
            self.fitted.append(columns)

    def _fitting(self, ensemble: Ensemble) -> Ensemble:
        try:
            return self._calibrated(ensemble)
        except InputError as error:
            if not self._plaintext:
                raise
            self._unfit_for_shares.append(cause_of(error))
            return ensemble

    def _calibrated(self, ensemble: Ensemble) -> Ensemble:
        bound = self._task.input_bound
        try:
            fit(ensemble, bound)
            return ensemble
        except Unproven:
            x = self._calibration
        ensemble = calibrate(
            ensemble, made_up_inputs(ensemble.architecture, bound) if x is None else x.clip(-bound, bound)
        )
        found = fit(ensemble, bound)
        self._guessed += int((~found.proven).sum()) if x is None else 0
        self._margin = min(self._margin, found.margin or MARGIN)
        return ensemble
