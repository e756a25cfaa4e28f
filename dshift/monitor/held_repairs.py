"""Whether a repair that a model holds still suits a later batch, or its feed has been fixed since."""

from collections.abc import Mapping

import numpy as np

from dshift.arrays import Array
from dshift.monitor import distances
from dshift.monitor.comparison import KEPT_RETENTION, MIN_SHIFT, MIN_STEP, Comparison
from dshift.monitor.distributions import Distribution
from dshift.monitor.repairs import Repair, Repairs


def still_applying(held: Repairs, batch: Comparison, positions: Mapping[int, int]) -> dict[int, Repair]:
    """Return the repairs to keep, by their feature's index. One is dropped only on evidence that its fault has gone.

    Args:
        held: The model's repairs.
        batch: The batch as it came, beside the known ones.
        positions: The position in the model's matrix of each checked feature that is one number or one category.
    """
    column_at = {position: column for column, position in positions.items()}
    undone = batch.cells.copy(order="K")
    for repair in held.columns:
        if repair.undo:
            undone[:, column_at[repair.position]] = repair.undo(batch.cells[:, column_at[repair.origin]])

    kept = {}
    for repair in held.columns:
        column = column_at[repair.position]
        if repair.undo:
            together = [column, column_at[repair.origin]]  # the two halves of a swap stand or fall as one
            as_given = undone.copy(order="K")
            as_given[:, together] = batch.cells[:, together]
            gain = sum(_misfit(batch, as_given, each) - _misfit(batch, undone, each) for each in together)
            applies = gain >= -MIN_SHIFT
        else:
            applies = _has_cells_to_avoid(repair, batch, undone, column)
        if applies:
            kept[column] = repair
    return kept


def _has_cells_to_avoid(repair: Repair, batch: Comparison, cells: Array, column: int) -> bool:
    """Return whether a column that a repair does without is still at fault."""
    assert repair.avoidance
    faulty = repair.avoidance.faulty
    if not faulty.is_everything:
        return bool(faulty(cells[:, column]).mean() >= repair.avoided_share / 2)
    retention = batch.retention(cells).get(column)
    is_related = retention.share > KEPT_RETENTION if retention else repair.fault != "unrelated"
    return not (is_related and _shift_from_source(batch, cells, column) <= 2 * MIN_STEP)


def _misfit(batch: Comparison, cells: Array, column: int) -> float:
    """Return a column's shift from the source, plus any share of its dependence that it has lost."""
    retention = batch.retention(cells).get(column)
    lost = float(np.clip(1 - retention.share, 0, 1)) if retention else 0.0
    return _shift_from_source(batch, cells, column) + lost


def _shift_from_source(batch: Comparison, cells: Array, column: int) -> float:
    """Return the distance of one column of these cells from the source's."""
    source = batch.reference.source.whole.distributions[column]
    return distances.shift(Distribution.of(cells[:, column], source.is_category), source)
