"""A user's model, in the form in which it travels to the sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from capc.errors import InputError
from capc.learn.metrics import Scorer, as_scorer
from capc.models.ensemble import Ensemble
from capc.net.consortium import Task
from capc.schema import Schema
from capc.sums.histogram import ScoreQuestion, log_softmax

Kind = TypeVar("Kind", bound=ScoreQuestion)
_MADE_UP = 128


@dataclass(frozen=True, eq=False, repr=False)
class Sent:
    model: Ensemble
    softmax: bool
    """Its scores are the log-softmax of its logits."""
    untaught: Sequence[int]
    typical: np.ndarray
    """Its scores on made-up rows. They follow from the model alone, and place the first bins."""

    @property
    def identity(self) -> list[bytes]:
        """All of it that decides a question."""
        arrays = [each[at] for each in (self.model.weights, self.model.biases) for at in sorted(each)]
        about = f"{self.model.architecture.model_dump_json()} {self.softmax} {self.untaught}"
        return [about.encode(), *(each.tobytes() for each in arrays)]

    @classmethod
    def of(cls, given: Any, task: Task, single_label: bool, what: str) -> Self:
        """It scores as it does in `capc.evaluate`."""
        inputs, labels = int(np.prod(task.input_shape)), len(task.labels)
        scorer = as_scorer(given, inputs, single_label)
        model = scorer.exported() if scorer is not given else getattr(given, "model", given)
        if not isinstance(model, Ensemble) or len(model) != 1:
            raise InputError(
                f"the sites cannot run {what}; pass a student, a shared model, a torch module or an "
                "Ensemble of one"
            )
        schema, layout = getattr(given, "schema", None), model.architecture
        if (layout.sizes[0], layout.outputs) != (inputs, labels) or (
            isinstance(schema, Schema) and Task.of(schema) != task
        ):
            raise InputError(
                f"{what} was made for other inputs or labels than the consortium's {inputs:,} and {labels}; "
                "train it under the consortium's schema"
            )
        x = np.random.default_rng(0).standard_normal((_MADE_UP, inputs), np.float32)
        x = x.clip(-task.input_bound, task.input_bound)
        logits, untaught = model.logits(x)[0].astype(np.float64), list(getattr(given, "untaught", ()))
        scores = np.delete(scorer.scores(x) if isinstance(scorer, Scorer) else logits, untaught, axis=1)
        for softmax, own in enumerate((logits, log_softmax(logits))):
            slack = 1e-3 * (1 + np.abs(logits).max())
            if np.isfinite(own).all() and (np.abs(np.delete(own, untaught, axis=1) - scores) <= slack).all():
                return cls(model, bool(softmax), untaught, own)
        raise InputError(f"the scores of {what} are not finite, or not those of its `model`; train it again")


def carrying(kind: type[Kind], sent: Sequence[Sent], knots: np.ndarray, *rest: Any) -> Kind:
    """A question with as many of the models as `knots` is for."""
    sent = sent[: len(knots)]
    return kind.of([each.model for each in sent], [each.softmax for each in sent], knots, *rest)
