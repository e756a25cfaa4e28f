"""All that the driver has learned by the time that the classifier is adapted, and what follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dshift.adaptation import error_estimate
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.strategies import STRATEGIES
from dshift.adaptation.trials import DomainValidation
from dshift.arrays import Array
from dshift.candidates.candidate import Candidate
from dshift.pipeline.selection.adapting import DomainOutcome
from dshift.pipeline.selection.evidence import ALIGNED, UNALIGNED
from dshift.pipeline.selection.final_votes import FinalVote
from dshift.pipeline.selection.fits import MapKey
from dshift.pipeline.selection.folds import Folds
from dshift.pipeline.selection.geometry import TargetDomain
from dshift.pipeline.selection.ranking import Ranking, Reducer
from dshift.pipeline.selection.search import Search
from dshift.pipeline.selection.stacking import Stack


@dataclass(frozen=True)
class Findings:
    """The answers of a run's tasks. It stays on the driver.

    Attributes:
        search: The search that chose φ̂.
        candidates: Every candidate.
        folds: How they were validated.
        ranking: How they compare.
        stack: The ensemble's members and weights.
        votes: The indexes of those that vote with the whole source.
        validation: The trials on the held-out domains.
        domains: The target's domains. There are none if there is no target.
        outcomes: What came of adapting to each.
    """

    search: Search
    candidates: Sequence[Candidate]
    folds: Folds
    ranking: Ranking
    stack: Stack
    votes: Mapping[MapKey, FinalVote]
    validation: DomainValidation
    domains: Sequence[TargetDomain]
    outcomes: Sequence[DomainOutcome]

    @property
    def reducer(self) -> Reducer:
        """The reducer that compares the candidates."""
        return self.search.reducer(self.folds)

    @cached_property
    def disagreements(self) -> Array:
        """How far each surviving candidate disagrees with φ̂ on the target, aligned if its largest domain was."""
        is_aligned = bool(self.outcomes and STRATEGIES[self.outcomes[0].strategy_index].scaling)
        return self.ranking.target_disagreements(ALIGNED if is_aligned else UNALIGNED)

    @property
    def rivals(self) -> list[int]:
        """The surviving candidates that give another answer than φ̂ on the target, the most different first."""
        order = np.argsort(-self.disagreements, kind="stable")
        return order[self.disagreements[order] > self.search.policy.verdict.max_disagreement].tolist()

    @property
    def target_labels(self) -> Array:
        """The class indices of the labelled rows of all the target's domains."""
        return np.concatenate([np.zeros(0, int), *(outcome.labels for outcome in self.outcomes)])

    @property
    def target_mistakes(self) -> Array:
        """Whether each of those rows is predicted wrongly under cross-validation."""
        return np.concatenate([np.zeros(0, bool), *(outcome.mistakes for outcome in self.outcomes)])

    def estimate_error(self) -> ErrorEstimate:
        """Estimate how often the likeliest class is wrong on the target."""
        if not self.outcomes:
            return error_estimate.from_source(
                self.validation,
                expected=self.stack.expected_error,
                guessing_error=1 - self.stack.metrics.baseline,
                effective_share=self.stack.effective_share,
                policy=self.search.policy.error,
            )
        optimism = 0.0
        if self.search.chooses_by_target_labels:  # they flatter φ̂, and the ensemble as far as φ̂ weighs in it
            weights = self.stack.weights + 1e-12
            of_best = self.reducer.selection_optimism(self.ranking.evidence, self.folds.target_labels)
            optimism = of_best * weights[0] / weights.sum()
        return error_estimate.for_run(
            [outcome.error for outcome in self.outcomes],
            [domain.share for domain in self.domains],
            selection_optimism=optimism,
            # With `auto` candidates, the members' own disagreement is in each domain's interval already.
            rival_disagreement=0.0 if self.search.settings.has_auto_candidates else self.disagreements.max(),
        )
