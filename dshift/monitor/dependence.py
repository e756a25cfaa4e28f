"""The check of the dependence between a batch's columns, which shows a bad join, a flipped sign or renumbered codes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dshift.methods.novelty_detection import MARGIN
from dshift.methods.pairwise_dependence import Retention
from dshift.monitor.comparison import KEPT_RETENTION, Comparison, Counted, is_measured
from dshift.monitor.faults import Fault, FaultNamer, column_finding
from dshift.monitor.findings import MAIN_HARM, Finding, status_of
from dshift.monitor.precedents import Precedent

BROKEN_RETENTION = 0.2  # of its dependence, at most, for a column to be broken
BROKEN_STANDARD_ERRORS = 8  # twice those of a measured retention, since rows that come in groups are worth fewer
JOINT_RETENTION = 0.6  # of all the columns' dependence together, at most, for the batch to be broken
MAX_UNRELATED_COLUMNS = 3


@dataclass(frozen=True)
class DependenceCheck:
    """Finds the columns of a `batch` that no longer depend on the others. `namer` gives what describes a column."""

    batch: Comparison
    namer: Callable[[int], FaultNamer]

    def findings(self, found: Mapping[int, Finding]) -> dict[int, Finding]:
        """Return the findings to add to those that each column has shown alone, or to put in their place.

        A column that has moved, or that is unrelated, takes away some of each partner's dependence too. So those that
        have moved are judged first, the one that has lost most is blamed, and the rest are measured again without it.
        """
        has_moved = self.batch.has_moved
        broken = {column for column, finding in found.items() if finding.needs_repair}
        ignored = set(broken)
        unrelated: dict[int, Finding] = {}
        blamed = set()  # for having lost all their dependence, whether or not that does harm
        for suspects in ({column for column in has_moved if has_moved[column]}, set(has_moved)):
            while suspects - ignored and len(unrelated) < MAX_UNRELATED_COLUMNS:
                retention = self.batch.retention(self.batch.cells, ignored)
                lost = {
                    column: each.expected * (1 - each.share)
                    for column, each in retention.items()
                    if column in suspects - ignored and self._has_lost(column, each.share, KEPT_RETENTION)
                }
                if not lost:
                    break
                column = max(lost, key=lost.__getitem__)
                ignored.add(column)
                unrelated[column] = self._of_one_column(column, retention[column])
                if retention[column].share < BROKEN_RETENTION:
                    blamed.add(column)
            ignored |= suspects

        findings = {column: each for column, each in unrelated.items() if each.needs_repair or column not in found}
        return findings | self._of_several_columns(broken | blamed)

    def _has_lost(self, column: int, retention: float, limit: float, is_counted: Counted = is_measured) -> bool:
        """Return whether a column has lost far more of its dependence than in known batches or under label shift."""
        if retention > limit:
            return False
        known = self.batch.known_profiles(column, is_counted).mapped(lambda profile: profile.retention.get(column))
        least = min([*known, self.batch.retention_under_label_shift(column)])
        return min(1.0, 1 - retention) > MARGIN * (1 - least)

    def _is_recent_or_measured(self, precedent: Precedent) -> bool:
        """Return whether a batch is recent or labelled. Any other may have had a bad join that passed for drift."""
        return is_measured(precedent) or self.batch.is_latest(precedent)

    def _of_one_column(self, column: int, retention: Retention) -> Finding:
        """Return the finding of a column that has kept so little of its dependence."""
        is_clear = retention.share < BROKEN_RETENTION and retention.standard_errors > BROKEN_STANDARD_ERRORS
        is_new = self._has_lost(column, retention.share, KEPT_RETENTION, self._is_recent_or_measured)
        is_fault = (
            is_clear and is_new and self.batch.have_changed_alone([column]) and self.batch.are_others_near(column)
        )
        cause = ", as after a bad join or a flipped sign" if is_fault else ""
        if self.batch.has_moved[column]:  # which says more
            moved = self.namer(column).moved()
            fault = Fault(moved.kind, f"{moved.words}, and the columns that depend on it have not followed")
        elif retention.share < -1 / 2:
            fault = Fault("unrelated", f"varies with the other columns in the opposite way to usual{cause}")
        else:
            fault = Fault("unrelated", f"no longer varies with the other columns as it used to{cause}")
        filled_share = 1 - self.batch.distributions[column].missing
        status = status_of(filled_share * self.batch.reference.reliance[column], MAIN_HARM if is_fault else np.inf)
        return column_finding(self.batch, column, fault, filled_share, status)

    def _of_several_columns(self, ignored: Collection[int]) -> dict[int, Finding]:
        """Return a finding if much of the dependence is gone though no column has moved, and no few are to blame.

        When several columns are joined to the wrong rows together, each side keeps its own dependence. Nothing says
        which side is right, so the finding names the most important column that is involved, and repairs none.
        """
        batch = self.batch
        if any(has_moved for column, has_moved in batch.has_moved.items() if column not in ignored):
            return {}
        retention = batch.retention(batch.cells, ignored)
        clear = {
            column: each
            for column, each in retention.items()
            if column in batch.has_moved and column not in ignored and each.standard_errors > BROKEN_STANDARD_ERRORS
        }
        shares = [each.share for each in clear.values()]
        if not clear or np.average(shares, weights=[each.expected for each in clear.values()]) > JOINT_RETENTION:
            return {}
        involved = [
            column
            for column, each in clear.items()
            if self._has_lost(column, each.share, JOINT_RETENTION, self._is_recent_or_measured)
        ]
        if 2 * len(involved) <= len(clear):
            return {}
        column = max(involved, key=batch.reference.reliance.__getitem__)
        if batch.reference.reliance[column] < MAIN_HARM or not batch.are_others_near(column):
            return {}
        words = "and other columns no longer vary together as they used to, as after a bad join of several"
        return {column: replace(column_finding(batch, column, Fault("unrelated", words), 1.0, "broken"), column=None)}
