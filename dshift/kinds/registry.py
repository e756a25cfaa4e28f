"""The kinds of column. General code reaches them through this module alone."""

from collections.abc import Sequence
from typing import Any

from dshift.adapting.geometry import Geometry
from dshift.adapting.spaces import Space
from dshift.arrays import Array
from dshift.io.table import Table
from dshift.kinds.cells.claim import CellsClaim
from dshift.kinds.cells.novelty import ClassSpace
from dshift.kinds.claim import Claim
from dshift.options import Options

ABSENT: dict[str, Any] = {"genes": None}  # the keys of `result.json` of a kind that the tables lack


def claims_on(source: Table, others: Sequence[Table], columns: list[str], options: Options) -> list[Claim]:
    """`columns` are the source's that could be features."""
    return [CellsClaim(source, others, columns, options)] if source.partial_overlap else []


def space_of(geometry: Geometry, encoded: Array, labels: Array, classes: int) -> Space | None:
    """One that is finer than landmarks, for classes that are tight enough to be aligned one by one."""
    centres = geometry.source.centres
    return ClassSpace.of(centres, encoded, labels, classes) if centres else None
