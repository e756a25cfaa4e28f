"""What a rule hands on to the model and the result."""

from dataclasses import dataclass

from dshift.arrays import Array
from dshift.selection.committee import Seat
from dshift.selection.target_error import TargetError
from dshift.selection.verdict import Verdict


@dataclass(frozen=True)
class Figures:
    """A candidate's line in the result. None is for what the rule does not compute."""

    source_loss: float | None
    source_error: float | None
    source_margin: float | None
    target_margin: float | None
    target_risk: float | None
    score: float | None
    k: int
    rows: int
    indexed_rows: int
    engine: str = "exact"  # of its last round


@dataclass(frozen=True)
class Choice:
    seats: list[Seat]
    ks: list[int]  # for each seat
    final: tuple[int, int]  # the ranks of the source rows that vote
    fitted_on: int | None  # a supervised map sees the labels of the ranks below this; by default, the whole sample
    ranking: list[int]
    figures: list[Figures]  # for each candidate
    verdict: Verdict
    target_error: TargetError
    label_truth: Array
    label_mistakes: Array  # of the model as a whole, on the labelled target rows
