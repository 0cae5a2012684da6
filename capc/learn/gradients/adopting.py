"""Fit a shared model to one site's own records. Nothing of this leaves the site."""

from dataclasses import replace

from capc.learn.bayes.predictor import Predictor
from capc.learn.bayes.student import Student
from capc.learn.gradients.shared_model import SharedModel


def adopted(student: Student, shared: SharedModel) -> Student:
    if len(shared.model.weights) > 1:
        return replace(student, reason="The shared model is not linear.")
    linear = Predictor.linear(
        shared.model.weights[0][0].T, -shared.model.weights[0][0] @ student.own.cases.mean(axis=0)
    )
    return replace(student, predictor=Predictor.blend([linear, student.predictor], [0.75, 0.25]), reason="")
