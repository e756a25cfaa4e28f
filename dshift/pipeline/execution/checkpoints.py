"""A task whose answer is kept, so that a rerun reads it instead."""

import logging
from collections.abc import Callable
from typing import Any

from dshift.errors import StorageError
from dshift.io import model_file, records
from dshift.io.location import Location
from dshift.io.profile import Moments, Profile, Values
from dshift.neighbors.audit import Audit
from dshift.pipeline.rows import Block
from dshift.selection.evidence import Evidence, LabelEvidence, TargetEvidence
from dshift.selection.loss import HeldOut, Mistakes
from dshift.selection.paper import Statistics
from dshift.weighting.continuous import LogisticOdds, NeighborOdds, RatioModel
from dshift.weighting.discrete import CellCounts
from dshift.weighting.sampling import Estimate, Tally

ANSWERS = (Profile, Evidence, Mistakes, HeldOut, Statistics, Audit, CellCounts, Tally, RatioModel, Estimate)
KINDS = (*ANSWERS, *model_file.KINDS, Block, Moments, Values, LabelEvidence, TargetEvidence, LogisticOdds, NeighborOdds)


def load(location: Location) -> Any:
    return records.load(location, KINDS)


class Checkpointed:
    def __init__(self, location: Location, call: Callable[[], Any]) -> None:
        self.location, self.call = location, call

    def __call__(self) -> Any:
        if self.location.exists():
            try:
                return load(self.location)
            except StorageError as error:
                logging.getLogger("dshift").warning("%s Computing it again.", error)
        answer = self.call()
        records.save(self.location, answer)
        return answer
