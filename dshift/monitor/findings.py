"""A finding of a check, and how its harm decides its status.

The **harm** of a column's fault is the share of rows that it affects, times the column's permutation importance as a
share of the largest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

DRIFTS = 0.03  # the least harm that is reported
BREAKS = 0.06  # the least that breaks a batch
LARGE_HARM = 0.15  # the least that does if drift could make the same change
MAIN_HARM = 0.25  # that of a fault in a quarter of the main column, which can explain a clear drop in accuracy
STATUSES = ("ok", "drifted", "broken")
LOSSES = ("blank", "missing", "stuck", "recoded")  # the faults that nothing can undo
ROWS = "rows"  # the name of a finding that is of no one column


@dataclass(frozen=True)
class Finding:
    """One fault of a column, or of the whole batch.

    Attributes:
        name: The column, or `ROWS`.
        status: "ok" if it is harmless, "drifted" or "broken".
        fault: Its kind.
        what: The finding, in words.
        harm: Its harm, if it is a column's.
        domains: The domains that it is in, if it is not in all.
        column: The index of its feature among the checked ones, if a test of that feature found it.
        partner: The index of the feature that it was swapped with.
        extrapolates: Whether many of an important column's values lie where no labelled rows had them.
        needs_repair: Whether the column's values cannot be used as they are.
        may_be_drift: Whether it is only a step, which a sudden change of population could also make.
        is_label_shift: Whether it is drift that another class prior explains.
    """

    name: str
    status: str
    fault: str
    what: str
    harm: float | None = None
    domains: Sequence[str] = ()
    column: int | None = None
    partner: int | None = None
    extrapolates: bool = False
    needs_repair: bool = False
    may_be_drift: bool = False
    is_label_shift: bool = False

    @property
    def severity(self) -> float | None:
        """Its harm, where 1 is the least that can break a batch."""
        return None if self.harm is None else self.harm / BREAKS


def status_of(harm: float, breaks: float = BREAKS) -> str:
    """Return the status that a fault of this harm earns, if it takes a harm of `breaks` to break a batch."""
    return "broken" if harm >= breaks else "drifted" if harm >= DRIFTS else "ok"


def fault_harm(findings: Sequence[Finding]) -> float:
    """Return the total harm of the columns whose values cannot be used as they are."""
    return sum(finding.harm or 0.0 for finding in findings if finding.needs_repair)


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    """Sort findings by their status, and then by their harm."""
    return sorted(findings, key=lambda finding: (STATUSES.index(finding.status), finding.harm or 0.0), reverse=True)
