"""The faults of a batch as a whole: repeated rows, an earlier batch sent again, too few rows, and absent domains."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.errors import quoted_list
from dshift.methods.novelty_detection import MARGIN
from dshift.monitor.distances import excess
from dshift.monitor.findings import ROWS, Finding
from dshift.monitor.precedents import LASTING, Precedent
from dshift.monitor.reference import Reference

REPEATED = 0.2  # of the rows, beyond the repeats that the source would lead one to expect
RECENT = 14
LEAST_RECENT = 3  # batches of the history
SHORT = 3  # times fewer rows than usual
EXPECTED_ROWS = 10  # of a domain, for its absence to be no chance
SKETCH_ROWS = 512
MIN_SKETCH_ROWS = 30
USUAL_NEW_SHARE = 0.4  # of a batch's rows, until a history has shown how many of them are new as a rule
Record = dict[str, Any]


def repeated_share(hashes: Array) -> float:
    """Return the share of rows that duplicate an earlier row, given a hash of each."""
    return 1 - len(np.unique(hashes)) / len(hashes) if len(hashes) else 0.0


def repeats(hashes: Array, rows: int, reference: Reference, precedents: Sequence[Precedent]) -> list[Finding]:
    """Return a finding if the batch has far more duplicate rows than the source would predict, or a sound batch had.

    `hashes` are of a sample of the batch that holds every copy of each row in it. `rows` is the size of the
    whole batch.
    """
    if reference.repeats is None or len(hashes) < 30:
        return []
    usual, domain_rows, seen_rows = reference.repeats
    # Rows are alike by chance more often among more, even if too seldom for the source to have shown it.
    expected = usual * max(1.0, rows / domain_rows) + 3 * rows / seen_rows**2
    earlier = max((each.record.repeated_share for each in precedents if each.is_sound), default=0.0)
    expected = max(expected, earlier)
    share = repeated_share(hashes)
    # A narrower population repeats more of its rows by chance, so the odds must have grown far too.
    if expected > 0.8 or excess(share, expected, len(hashes)) <= REPEATED:
        return []
    return [
        Finding(
            ROWS,
            "broken",
            "repeated",
            f"{share:.0%} of the rows repeat another, against {max(usual, earlier):.0%} at most",
        )
    ]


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


def row_sketch(hashes: Array) -> Array:
    """Return the MinHash sketch of a batch, given a sample of its rows' hashes as `repeats` takes it.

    Rows that are often alike by chance are known by how many copies they have, too.
    """
    distinct, copies = np.unique(hashes, return_counts=True)
    if len(distinct) < (1 - REPEATED) * len(hashes):
        distinct = distinct + copies.astype(np.uint64)
    return np.unique(distinct)[:SKETCH_ROWS]


class Overlap(NamedTuple):
    """The earlier batch that has most of a batch's rows: its date, and the share of the rows that it lacks."""

    date: str
    new_share: float


def largest_overlap(sketch: Array, precedents: Sequence[Precedent]) -> Overlap | None:
    """Return the latest of the precedents that has most of a sketch's rows, unless too few can be compared."""
    overlaps = []
    for precedent in reversed(precedents):
        theirs = precedent.record.rows
        # Beyond the end of a full sketch, nothing is known of its batch.
        compared = sketch[sketch <= theirs[-1]] if len(theirs) == SKETCH_ROWS else sketch
        if not precedent.is_of_today and len(theirs) and len(compared) >= MIN_SKETCH_ROWS:
            overlaps.append(Overlap(precedent.date, float(np.isin(compared, theirs, invert=True).mean())))
    return min(overlaps, key=lambda overlap: overlap.new_share, default=None)


def resent(hashes: Array, precedents: Sequence[Precedent]) -> list[Finding]:
    """Return a finding if nearly all of a batch's rows came before, and batches usually have far more new ones.

    A daily snapshot of the same customers has few new rows every day, and is stale only if it has fewer still.
    """
    overlap = largest_overlap(row_sketch(hashes), precedents)
    if overlap is None:
        return []
    earlier_shares = [each.record.new_share for each in precedents if each.record.new_share]
    chance_share = 1 - repeated_share(hashes)
    usual_share = min(float(np.median(earlier_shares or [1.0])), USUAL_NEW_SHARE * chance_share)
    if MARGIN * overlap.new_share >= usual_share:
        return []
    what = f"{1 - overlap.new_share:.0%} of the batch's rows are the same as those of {overlap.date}"
    return [Finding(ROWS, "broken", "stale", what)]


def against_history(
    check: Record, date: datetime.date, repeated_dates: Sequence[str], column: str | None, earlier: Sequence[Record]
) -> list[Finding]:
    """Return the faults that the history's records reveal: files that were resent, too few rows or absent domains.

    Args:
        check: The result of checking this batch.
        date: Its date.
        repeated_dates: The earlier dates whose batch had the same files or content.
        column: The column that names the domains, if there is one.
        earlier: The history's records of earlier dates, in order.
    """
    findings = []
    if repeated_dates:
        findings.append(Finding(ROWS, "broken", "stale", f"The batch is the same as that of {repeated_dates[-1]}"))
    recent = list({record["date"]: record for record in earlier}.values())[-RECENT:]
    last_week = next((record for record in recent if is_week_before(record, recent, date)), None)
    if len(recent) >= LEAST_RECENT and _is_short(check["rows"], [record["rows"] for record in recent], last_week):
        usual_rows = np.median([record["rows"] for record in recent])
        what = f"The batch has {check['rows']:,} rows, against {usual_rows:,.0f} as a rule"
        findings.append(Finding(ROWS, "broken", "short", what))

    known = [record["domains"] for record in recent if record.get("domains")]
    if column and check.get("domains") and known:
        everyone = dict.fromkeys(name for shares in [*known, check["domains"]] for name in shares)
        steady = {name: float(np.quantile([shares.get(name, 0) for shares in known], 0.2)) for name in everyone}
        if last_week and last_week.get("domains"):  # a shop that was shut a week ago may be shut today
            steady = {name: share if name in last_week["domains"] else 0.0 for name, share in steady.items()}
        if any(steady[name] for name in check["domains"]):  # else each batch has domains of its own
            findings += absent_domains(column, check["domains"], steady, check["rows"], "broken")
    return findings


def is_week_before(record: Record, earlier: Sequence[Record], date: datetime.date) -> bool:
    """Return whether a record is of a week before this date, with a sound batch among the `earlier` ones since."""
    if record["date"] != str(date - datetime.timedelta(weeks=1)):
        return False
    return any(other["date"] > record["date"] and other["status"] != "broken" for other in earlier)


def _is_short(rows: int, recent_rows: Sequence[int], last_week: Record | None) -> bool:
    """Return whether a batch has far fewer rows than most recent ones, than the very latest, and than a week ago."""
    usual = [np.quantile(recent_rows, 0.2), max(recent_rows[-LASTING:]), last_week["rows"] if last_week else 0]
    least = min(filter(None, usual), default=0)
    return bool(SHORT * rows < least - 3 * np.sqrt(least))
