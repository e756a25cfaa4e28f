"""This module finds a batch's faults and weighs each by its effect on the predictions.

A fault may be of one column or of the batch as a whole. The harm of a column's fault is the share of rows
that it affects, times the column's permutation importance. The harm decides whether the status is "ok",
"drifted" or "broken".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.errors import quoted_list
from dshift.monitor.faults import LOSSES, Column, Fault
from dshift.monitor.reference import Reference, Summary

# A fault's harm is the share of rows that it touches, times the model's reliance on its column.
BREAKS = 0.06
DRIFTS = 0.03
BREAKS_A_TARGET = 0.5  # the user chose those rows, and a part of a population often has one value in some column
BEYOND_DRIFTS = 0.15  # the same, for rows that only lie outside the source
MOST_OF_A_DOMAIN = 0.75  # a fault in one domain alone must touch this share of it, since there are many to test
SWAPS_TRIED = 30
SWAP_ROWS = 30
MOVES = ("shifted", "rescaled", "spread")
STATUSES = ("ok", "drifted", "broken")
ROWS = "rows"  # the name of a finding that is of no one column
REPEATED = 0.2  # of the rows, beyond the repeats that the source would lead one to expect
RECENT = 14
LEAST_RECENT = 3  # batches of the history
SHORT = 3  # times fewer rows than the smaller of the recent batches had
EXPECTED_ROWS = 10  # of a domain, for its absence to be no chance
Record = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """A finding reports one fault of a column or of the whole batch, with its status and a description."""

    name: str
    status: str
    fault: str
    what: str
    severity: float | None = None  # 1 is the limit of what breaks a batch
    domains: Sequence[str] = ()  # that it is in, if not in all
    has_precedent: bool = False  # whether an earlier batch had it too, and its labels showed no harm


def findings_of(
    cells: Array, domains: Mapping[str, Array], reference: Reference, categories: Sequence[Sequence[str]], vouched: bool
) -> list[Finding]:
    """Return the findings about a batch's columns, worst first.

    Args:
        cells: A sample of the batch, of shape (rows, columns), in the order of `reference.names`.
        domains: The row indices of each domain of the batch, if it has several.
        reference: What the model keeps to check batches against.
        categories: The categories of each column. A numeric column has none.
        vouched: Whether labels have measured the model on its target.
    """
    findings = []
    swaps = _swaps(Summary.of(cells, reference.code_counts), reference) if len(cells) >= SWAP_ROWS else {}
    for place, name in enumerate(reference.names):
        reliance = float(reference.reliance[place])
        fault, where = _located(
            cells[:, place], domains if reliance >= DRIFTS else {}, reference, place, categories[place], vouched
        )
        if place in swaps:
            fault = Fault("swapped", 1.0, f"looks swapped with `{reference.names[swaps[place]]}`")
            where = []
        if fault:
            harm = min(float(fault.share * reliance), DRIFTS if fault.natural else 1)
            what = f"`{name}` {fault.words}" + (f" in {quoted_list(where, 5)}" if where else "")
            status = status_of(min(harm, DRIFTS) if fault.in_target and harm < BREAKS_A_TARGET else harm)
            if status != "ok" or fault.share > 0.5:
                findings.append(Finding(name, status, fault.kind, what, harm / BREAKS, where))
        elif reliance >= BEYOND_DRIFTS and name not in reference.calendar:
            beyond = [
                Column(cells[:, place], categories[place], usual, place).beyond_the_source()
                for usual in reference.usuals
            ]
            if (fault := _least(beyond)) and fault.share * reliance >= BEYOND_DRIFTS:
                findings.append(Finding(name, "drifted", fault.kind, f"`{name}` {fault.words}", fault.share * reliance))
    return sorted(findings, key=lambda finding: (STATUSES.index(finding.status), finding.severity), reverse=True)


def is_out_of_range(finding: Finding) -> bool:
    """Return whether a finding is of an important column that has moved to where no labelled rows had it."""
    return finding.fault in MOVES and finding.status != "ok" and not finding.has_precedent


def status_of(harm: float) -> str:
    """Return the status that a fault of this harm earns: "ok", "drifted" or "broken"."""
    return "broken" if harm >= BREAKS else "drifted" if harm >= DRIFTS else "ok"


def _least(faults: Sequence[Fault | None]) -> Fault | None:
    """Return the mildest fault, or None unless the column is unlike both the source and the model's target."""
    return min(filter(None, faults), key=lambda fault: fault.share) if all(faults) else None


def _located(
    cells: Array,
    domains: Mapping[str, Array],
    reference: Reference,
    place: int,
    categories: Sequence[str],
    vouched: bool,
) -> tuple[Fault | None, list[str]]:
    """Return a column's fault, and the domains that have it unless all of them do."""

    def fault_in(part: Array) -> Fault | None:
        """Return the fault of these values that neither the source nor the target explains."""
        calendar = reference.names[place] in reference.calendar
        faults = [Column(part, categories, usual, place).worst_fault(calendar) for usual in reference.usuals]
        if (least := _least(faults)) or vouched or not faults[0]:
            return least
        # The target explains what has drifted, and not what is lost.
        return faults[0]._replace(in_target=True) if faults[0].kind in LOSSES and not faults[0].natural else None

    whole = fault_in(cells)
    least = whole.share if whole else MOST_OF_A_DOMAIN
    parts = {name: fault for name, rows in domains.items() if (fault := fault_in(cells[rows])) and fault.share > least}
    worst = max(parts.values(), key=lambda fault: fault.share, default=None)
    if worst is None or (whole and worst.share < min(1.5 * whole.share, (1 + whole.share) / 2 + 0.01)):
        return whole, []
    return worst, list(parts)


def _swaps(batch: Summary, reference: Reference) -> dict[int, int]:
    """Find pairs of numeric columns that look swapped, and map each column's index to its partner's.

    Both columns of a pair have moved, and each is far closer to the other's usual mean and standard deviation
    than to its own.
    """
    usual = reference.usuals[-1].summary
    numbers = np.flatnonzero((usual.spread > 0) & (batch.spread > 0))
    numbers = numbers[np.argsort(-reference.reliance[numbers])][:SWAPS_TRIED]
    apart = np.abs(batch.mean[numbers, None] - usual.mean[numbers]) / usual.spread[numbers]
    apart += np.abs(np.log(batch.spread[numbers, None] / usual.spread[numbers]))
    from_itself = np.diag(apart)
    fits = (apart < 0.5) & (apart < from_itself[:, None] / 4) & (from_itself[:, None] > 1)
    pairs = np.argwhere(fits & fits.T)
    # Where many columns moved, some pair would match by chance.
    return {int(numbers[a]): int(numbers[b]) for a, b in pairs} if np.sum(from_itself > 0.5) <= len(pairs) + 2 else {}


def repeated_share(hashes: Array) -> float:
    """Return the share of rows that duplicate an earlier row, given a hash of each."""
    return 1 - len(np.unique(hashes)) / len(hashes) if len(hashes) else 0.0


def repeats(hashes: Array, rows: int, reference: Reference) -> list[Finding]:
    """Return a finding if the batch has far more duplicate rows than the source would predict.

    `hashes` are of a sample of the batch that holds every copy of each row in it. `rows` is the size of the
    whole batch.
    """
    if reference.repeats is None or len(hashes) < 30:
        return []
    usual, domain_rows, seen_rows = reference.repeats
    # Rows are alike by chance more often among more, even if too seldom for the source to have shown it.
    expected = usual * max(1.0, rows / domain_rows) + 3 * rows / seen_rows**2
    if (share := repeated_share(hashes)) <= expected + REPEATED * (1 - expected) or expected > 0.8:
        return []
    return [Finding(ROWS, "broken", "repeated", f"{share:.0%} of the rows repeat another, against {usual:.0%} at most")]


def absent_domains(
    column: str, present: Mapping[str, float], expected: Mapping[str, float], rows: int, status: str
) -> list[Finding]:
    """Return a finding if the batch has no rows of some domains that it is expected to hold.

    `present` and `expected` map each domain's name to its share of the rows. A batch that holds other domains,
    or only a few of the expected ones, is not taken to lack any.
    """
    absent = [name for name, share in expected.items() if name not in present and share * rows >= EXPECTED_ROWS]
    if not absent or len(absent) > len(expected) / 2 or not present.keys() <= expected.keys():
        return []
    return [Finding(column, status, "absent", f"`{column}` has no rows of {quoted_list(absent)}", domains=absent)]


def against_history(
    check: Record, repeated_dates: Sequence[str], column: str | None, earlier: Sequence[Record]
) -> list[Finding]:
    """Return the faults that only earlier batches reveal: a resent batch, too few rows or absent domains.

    Args:
        check: The result of checking this batch.
        repeated_dates: The earlier dates whose batch had the same rows.
        column: The column that names the domains, if there is one.
        earlier: The history's records of earlier dates, in order.
    """
    findings = []
    if repeated_dates:
        findings.append(Finding(ROWS, "broken", "stale", f"The batch is the same as that of {repeated_dates[-1]}"))
    recent = list({record["date"]: record for record in earlier}.values())[-RECENT:]
    if len(recent) >= LEAST_RECENT:
        smaller, usual = np.quantile([record["rows"] for record in recent], [0.2, 0.5])
        if SHORT * check["rows"] < smaller - 3 * np.sqrt(smaller):
            what = f"The batch has {check['rows']:,} rows, against {usual:,.0f} as a rule"
            findings.append(Finding(ROWS, "broken", "short", what))
    known = [record["domains"] for record in recent if record.get("domains")]
    if column and check.get("domains") and known:
        everyone = dict.fromkeys(name for shares in [*known, check["domains"]] for name in shares)
        steady = {name: float(np.quantile([shares.get(name, 0) for shares in known], 0.2)) for name in everyone}
        if any(steady[name] for name in check["domains"]):  # else each batch has domains of its own
            findings += absent_domains(column, check["domains"], steady, check["rows"], "broken")
    return findings
