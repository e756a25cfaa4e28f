"""What a new model keeps for its decisions, and what its result says of them."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from dshift.adapting.classifier import Classifier, Prediction
from dshift.adapting.strategies import LEAVE_ALONE
from dshift.deciding.basis import Basis, excess_error, inflation_of
from dshift.deciding.figures import expected_figures, shares_of
from dshift.deciding.rules import Rule
from dshift.io.columns.classes import Classes
from dshift.pipeline.execution.tasks import Output
from dshift.pipeline.search.pooling import Pooling
from dshift.pipeline.search.problem import Problem
from dshift.selection.calibration import expecting, temperature_for, tempered
from dshift.selection.target_error import TargetError

PROMISES = (0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)  # that the result shows the price of


class Aims(NamedTuple):
    rule: Rule
    error: TargetError
    share_spread: float
    vouched: bool  # whether labels measure the model on the target, here or in an update's contest


def basis_of(
    problem: Problem, model: Classifier, prediction: Prediction | None, aims: Aims, pooled: Output[Pooling]
) -> Basis:
    proba = prediction.proba.astype(np.float32) if prediction else pooled.load().fair_proba
    labels, reserved = len(problem.sample("labeled")), problem.reserved()
    spread = min(aims.share_spread, labels**-0.5) if labels else aims.share_spread
    held_out_error = float(model.validation.weights @ model.validation.column("errors")[:, LEAVE_ALONE])
    temperature = 1.0 if prediction or problem.plain else min(1.0, temperature_for(proba, held_out_error))
    basis = Basis(
        proba, inflation_of(aims.error, tempered(proba, temperature)), spread, aims.rule, temperature=temperature
    )
    basis = replace(basis, supported=prediction.supported) if prediction else basis
    if not len(reserved):
        return basis
    unseen = model.predict(problem.rows_for(reserved), reserved.domains)
    return replace(
        basis, labeled_proba=unseen.proba.astype(np.float32), labels=reserved.labels, labeled_supported=unseen.supported
    )


def decision_of(basis: Basis, classes: Classes, error: TargetError) -> dict[str, Any]:
    decision, proba = basis.decision(), basis.proba.astype(np.float64)
    truth = expecting(proba, error.estimate)  # so that every figure agrees with the headline
    return {
        "rule": basis.rule.kind,
        "class": None if decision.cut is None else classes.values[decision.code],
        "cut": decision.cut,
        "excess_error": excess_error(truth, decision(proba)),
        "notices": list(decision.notices),
        "expected": expected_figures(classes.values, truth, decision(proba)),
        "shares": shares_of(classes.values, truth, basis.share_spread),
        "promises": [asdict(basis.promise(decision, accuracy)) for accuracy in PROMISES],
    }
