"""Faults of a batch as a whole: rows that are repeated or missing, and a file that has come before."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.errors import listing
from dshift.monitoring.findings import Finding
from dshift.monitoring.reference import Reference

ROWS = "rows"  # the name of a finding that is of no one column
REPEATED = 0.2  # of the rows, beyond the repeats that the source would lead one to expect
RECENT, LEAST_RECENT = 14, 3  # batches of the history
SHORT = 3  # times fewer rows than the smaller of the recent batches had
EXPECTED_ROWS = 10  # of a domain, for its absence to be no chance
Record = dict[str, Any]


def repeated_share(hashes: Array) -> float:
    return 1 - len(np.unique(hashes)) / len(hashes) if len(hashes) else 0.0


def repeats(hashes: Array, rows: int, reference: Reference) -> list[Finding]:
    """`hashes` are of a sample of the batch that holds every copy of each row in it."""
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
    """The maps are from each domain's name to its share. A batch of other domains, or of a few, lacks none."""
    absent = [name for name, share in expected.items() if name not in present and share * rows >= EXPECTED_ROWS]
    if not absent or len(absent) > len(expected) / 2 or not present.keys() <= expected.keys():
        return []
    return [Finding(column, status, "absent", f"`{column}` has no rows of {listing(absent)}", domains=absent)]


def against_history(check: Record, batch: str, column: str | None, earlier: Sequence[Record]) -> list[Finding]:
    """`earlier` are the records of earlier dates, in order. `column` is the one that names the domains."""
    findings = []
    if twins := [record["date"] for record in earlier if record["batch"] == batch]:
        findings.append(Finding(ROWS, "broken", "stale", f"The batch is the same as that of {twins[-1]}"))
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
