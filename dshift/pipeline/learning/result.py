"""The reduce stage, and the content of `result.json`, for a run that learns. No task runs here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dshift.adapting import estimate, verdict
from dshift.adapting.reducer import Validation
from dshift.adapting.stand_ins import KINDS, WHOLE
from dshift.adapting.steps import LEAVE_ALONE, WAYS, WORDS
from dshift.arrays import Array
from dshift.maps.scored import Candidate
from dshift.neighbors.audit import Audit
from dshift.pipeline.learning.embedding import Probe
from dshift.pipeline.learning.evaluating import Pooling, Standing
from dshift.pipeline.learning.finishing import Outcome
from dshift.pipeline.learning.fitting import rows_learned
from dshift.pipeline.learning.splitting import Splitting
from dshift.pipeline.learning.workspace import Workspace
from dshift.pipeline.search import result
from dshift.pipeline.search.intake import Intake
from dshift.selection.target_error import TargetError, mean_error
from dshift.selection.verdict import DISAGREEMENT, LOSS_SLACK

MOST_LISTED = 100  # of the target's domains


@dataclass(frozen=True)
class Findings:
    candidates: Sequence[Candidate]
    splitting: Splitting
    standings: Sequence[Standing]
    probes: Sequence[Probe]  # none without a target
    barred: Sequence[bool]
    pooling: Pooling
    validation: Validation
    outcomes: Sequence[Outcome]
    k: int
    audit: Audit | None

    @property
    def way(self) -> int:
        """That of the target's largest domain."""
        return self.outcomes[0].way if self.outcomes else LEAVE_ALONE

    def disagreements(self) -> Array:
        """With φ̂ on the target, for each candidate that classifies the source as well as it does."""
        chosen, errors = self.pooling.seats[0], np.array([own.error for own in self.standings])
        if not self.probes:
            return np.zeros(len(errors))
        on_target = np.array([own.guesses[int(bool(WAYS[self.way].scaling))] for own in self.probes])
        apart = verdict.excess_disagreement(on_target, np.array([own.guesses for own in self.standings]), chosen)
        return apart * (errors <= errors[chosen] + LOSS_SLACK) * ~np.array(self.barred)


def describe(found: Findings, space: Workspace, intake: Intake) -> dict[str, Any]:
    apart, outcomes = found.disagreements(), found.outcomes
    truth, mistakes = (
        np.concatenate([np.zeros(0, kind), *(getattr(own, name) for own in outcomes)])
        for name, kind in (("truth", int), ("mistakes", bool))
    )
    error = _target_error(found, float(apart.max()))
    adapted = any(own.way != LEAVE_ALONE for own in outcomes)
    name, reason = verdict.judge(
        found.pooling.informative, error, bool(outcomes), adapted, float(apart.max()), truth, mistakes
    )
    if intake.genes and name == "decided-by-unlabeled" and all(own.gains[own.way] <= 0 for own in outcomes):
        reason = (
            "Each batch was aligned type by type, which is the default for cells. The stand-ins show no clear gain "
            "or harm."
        )
    members = _members(found)
    shares = [part.share for part in found.splitting.targets]
    predicted = np.average([own.predicted for own in outcomes], axis=0, weights=shares) if outcomes else None
    described = {
        "selected": {key: members[0][key] for key in ("name", "columns", "k")},
        "verdict": name,
        "verdict_reason": reason,
        "disagreement": float(apart.max()) if outcomes else None,
        "target_error": asdict(error),
        "committee": members,
        "candidates": _candidates(found, space, apart),
        "classes": result.describe_classes(intake, found.pooling.quality, predicted, truth, mistakes),
        "validation": _validation(found),
        "budget": asdict(space.budget),
    }
    return result.with_quality(described, found.pooling.quality, intake.classes)


def _target_error(found: Findings, disagreement: float) -> TargetError:
    if not found.outcomes:
        return estimate.from_source_alone(found.validation)
    error = mean_error([own.error for own in found.outcomes], [part.share for part in found.splitting.targets])
    return replace(error, high=min(1.0, error.high + disagreement * (error.basis == "assumption")))


def _members(found: Findings) -> list[dict[str, Any]]:
    weights = found.pooling.weights + 1e-12
    return [
        {
            "name": found.candidates[i].name,
            "columns": found.candidates[i].columns,
            "k": found.k,
            "weight": float(weight),
            "label_share": 0.0,
            "engine": found.audit.engine if found.audit else "exact",
            "audit": asdict(found.audit) if found.audit else None,
        }
        for i, weight in zip(found.pooling.seats, weights / weights.sum(), strict=True)
    ]


def _candidates(found: Findings, space: Workspace, apart: Array) -> list[dict[str, Any]]:
    seats = found.pooling.seats

    def fate(i: int) -> str:
        if i in seats:
            return "committee" if seats.index(i) else "selected"
        if found.barred[i]:
            return "target-uncovered"
        if apart[i] > DISAGREEMENT:
            return "disagrees"
        return "source-loss" if found.standings[i].error > found.standings[seats[0]].error + LOSS_SLACK else "survives"

    def line(i: int) -> dict[str, Any]:
        own, probe, rows = (
            found.standings[i],
            found.probes[i] if found.probes else None,
            rows_learned(space, found.candidates[i]),
        )
        return {
            "name": found.candidates[i].name,
            "source_loss": own.brier,
            "source_error": own.error,
            "vote_error": own.vote_error,
            "source_margin": None,
            "target_margin": probe and probe.margin,
            "target_risk": None,
            "score": -own.brier,
            "k": own.k,
            "rows": rows,
            "indexed_rows": rows,
            "engine": own.engine,
            "coverage": probe and probe.coverage,
            "dimensions": space.classes,
            "fate": fate(i),
        }

    others = sorted(set(range(len(found.candidates))) - set(seats), key=lambda i: found.standings[i].brier)
    return [line(i) for i in (*seats, *others)]


def _validation(found: Findings) -> dict[str, Any]:
    trials = found.validation.trials
    held_out = [
        {
            "domain": own.domain,
            "rows": own.rows,
            "error_before": float(own.errors[LEAVE_ALONE]),
            "error_after": float(own.errors[found.way]),
        }
        for own in trials
        if own.kind == WHOLE
    ]
    targets = [
        {
            "domain": part.name or None,
            "share": part.share,
            "labels": len(outcome.truth),
            "adapted": WAYS[outcome.way].in_words(),
            "gain": float(outcome.gains[outcome.way]),
            "declined": _declined(outcome),
            "target_error": {key: getattr(outcome.error, key) for key in ("estimate", "low", "high", "basis")},
        }
        for part, outcome in list(zip(found.splitting.targets, found.outcomes, strict=True))[:MOST_LISTED]
    ]
    return {
        "split": found.splitting.kind,
        "domains": found.splitting.domains,
        "held_out": sorted(held_out, key=lambda own: own["domain"]),
        "stand_ins": dict(Counter(KINDS[own.kind] for own in trials)),
        "targets": targets,
    }


def _declined(outcome: Outcome) -> list[dict[str, Any]]:
    """Each step that was not taken, with how the best way that has it compares with the one that was chosen."""
    declined = []
    for step, words in WORDS.items():
        gains = outcome.gains[[step in steps for steps in WAYS]]
        if step not in WAYS[outcome.way] and not np.isnan(gains).all():
            declined.append({"step": words, "gain": float(np.nanmax(gains) - outcome.gains[outcome.way])})
    return declined
