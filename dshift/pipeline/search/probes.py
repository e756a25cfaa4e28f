"""The target's rows on which candidates are compared: some of its largest domain, and all that have labels."""

from typing import NamedTuple

import numpy as np

from dshift.adapting.batches import domains_in
from dshift.arrays import Array
from dshift.io.rows import Block
from dshift.learners.examples import Inputs
from dshift.maps.alignment import SourceMoments, align
from dshift.maps.encoders import Encoder
from dshift.pipeline.search.problem import Problem
from dshift.selection.evidence import PROBE_ROWS


class Probes(NamedTuple):
    block: Block  # the unlabelled rows, then the labelled ones
    unlabeled: int

    @classmethod
    def of(cls, problem: Problem) -> "Probes":
        target, labeled = problem.target(), problem.sample("labeled")
        if not len(target):
            return cls(target, 0)
        largest = target.take(domains_in(target.domains, len(target))[0][1][:PROBE_ROWS])
        return cls(Block.joined([largest, labeled]) if len(labeled) else largest, len(largest))

    def encoded(
        self, problem: Problem, encoder: Encoder, inputs: tuple[str, ...], moments: SourceMoments
    ) -> list[Inputs]:
        """Left alone, and aligned. There must be some rows."""
        alone = encoder(problem.rows_for(self.block)(inputs))
        aligned = moments.alignment(alone.numbers[: self.unlabeled])(alone.numbers).astype(np.float32)
        if (domains := self.block.domains) is not None and (others := np.flatnonzero(domains != domains[0])).size:
            numbers = alone.numbers[others]
            align(numbers, domains[others], moments.alignments(numbers, domains[others]))
            aligned[others] = numbers
        return [alone, Inputs(aligned, alone.codes)]

    def split(self, answers: Array) -> list[Array]:
        """Those of the unlabelled rows, and of the labelled ones."""
        return np.split(answers, [self.unlabeled])
