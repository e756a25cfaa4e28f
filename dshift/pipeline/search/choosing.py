"""The reducer: from every candidate's evidence to their ranking under the rule. No task runs here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.candidate import Candidate
from dshift.maps.heads import LogitsHead
from dshift.pipeline.settings import Settings
from dshift.selection import paper, ranking
from dshift.selection.evidence import Evidence
from dshift.selection.held_out import HeldOutRows
from dshift.selection.paper import Statistics


@dataclass(frozen=True)
class Ranking:
    """Each list is by the candidates' own places."""

    evidence: list[Evidence]  # on the held-out rows
    reported: list[Evidence]  # with a named rule's own statistics in it
    scores: Array
    order: list[int]  # best first
    fates: list[str]


def race_order(settings: Settings, evidence: Mapping[int, Evidence], held: HeldOutRows) -> list[int]:
    """Those that ran the most rounds come first."""
    scores = dict(
        zip(evidence, ranking.scores_of(list(evidence.values()), held, settings.uncovered_price), strict=True)
    )
    return sorted(evidence, key=lambda place: (-evidence[place].rows, -len(evidence[place].row_losses), -scores[place]))


def by_evidence(settings: Settings, evidence: list[Evidence], held: HeldOutRows, finalists: Sequence[int]) -> Ranking:
    scores = ranking.scores_of(evidence, held, settings.uncovered_price)
    others = {place: candidate for place, candidate in enumerate(evidence) if place not in finalists}
    order = [*sorted(finalists, key=lambda place: -scores[place]), *race_order(settings, others, held)]
    return Ranking(evidence, evidence, scores, order, ranking.fates_of(evidence, held, order[0], settings.automatic))


def by_named_rule(
    rule: str, evidence: list[Evidence], statistics: Sequence[Statistics], held: HeldOutRows, rows: int
) -> Ranking:
    reported = [numbers.in_evidence(candidate) for numbers, candidate in zip(statistics, evidence, strict=True)]
    scores, order = paper.ranking(rule, reported, rows)
    return Ranking(evidence, reported, scores, order, ranking.fates_of(evidence, held, order[0]))


def applicants(ranked: Ranking, finalists: Mapping[int, Candidate]) -> list[int]:
    """The finalists that may be pooled, φ̂ first. A map that needs adapting is left out beside one that is as good
    without, and so is one that the target's labels refute."""
    chosen = ranked.order[0]
    eligible = [place for place in ranked.order if place in finalists]
    return [
        place
        for place in eligible
        if place == chosen or ranked.fates[place] not in ("target-uncovered", "target-labels")
    ]


def linear_and_best_skill(
    ranked: Ranking, finalists: Mapping[int, Candidate], held: HeldOutRows
) -> tuple[float, float]:
    skills = {place: 1 - ranked.evidence[place].source_loss / held.guessing_loss for place in finalists}
    linear = [skills[place] for place, candidate in finalists.items() if isinstance(candidate.head, LogitsHead)]
    return float(np.max(linear, initial=0)), max(skills.values())
