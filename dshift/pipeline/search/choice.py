"""What a rule hands on to the model and the result."""

from dataclasses import dataclass
from typing import Any

from dshift.arrays import Array
from dshift.selection.committee import Seat
from dshift.selection.target_error import TargetError
from dshift.selection.verdict import Verdict


@dataclass(frozen=True)
class Choice:
    seats: list[Seat]
    ks: list[int]  # for each seat
    final: tuple[int, int]  # the ranks of the source rows that vote
    fitted_on: int | None  # a supervised map sees the labels of the ranks below this; by default, the whole sample
    ranking: list[int]
    statistics: list[dict[str, Any]]  # for each candidate, as the result lists them
    verdict: Verdict
    target_error: TargetError
    label_truth: Array
    label_mistakes: Array  # of the model as a whole, on the labelled target rows
