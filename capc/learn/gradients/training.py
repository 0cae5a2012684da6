"""Train one model on all the answerers' records, from noisy sums alone."""

from itertools import count
from typing import Any

import numpy as np

from capc.learn.gradients import descent, frame
from capc.learn.gradients.measurement import Measurement
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.settings import check_model
from capc.progress import Progress, silent
from capc.sums.asking import Sums


def train_shared(
    sums: Sums,
    rho: float | None = None,
    *,
    model: Any = "linear",
    single_label: bool = False,
    seed: int = 0,
    progress: Progress = silent,
    keep_weights: bool = False,
    steps: int | None = None,
    learning_rate: float | None = None,
) -> SharedModel:
    rho = sums.rho_left if rho is None else rho
    if not isinstance(model, str):
        from capc.learn.gradients.networks import train_network

        return train_network(
            sums,
            rho,
            model,
            single_label=single_label,
            seed=seed,
            progress=progress,
            keep_weights=keep_weights,
            steps=steps,
            learning_rate=learning_rate,
        )
    check_model(model)
    survey, done = frame.survey(sums, rho, seed=seed), count(1)
    rest = rho * (1 - 2 * frame.OUTLINE_SHARE - frame.MOMENTS_SHARE)
    fit = descent.descend(
        sums,
        survey,
        rest,
        single_label=single_label,
        tick=lambda: progress("Gradients", next(done), descent.STEPS),
    )
    return SharedModel(
        descent.predictor(survey, fit).model,
        single_label,
        None,
        Measurement(
            survey.frame,
            survey.variances,
            fit.at[:-1],
            fit.gradient[:-1],
            fit.curvature,
            fit.question.emphasis,
            np.array([fit.noise]),
        ),
    )
