"""A batch's faults, each weighed by what it does to the predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.errors import listing
from dshift.monitoring.faults import LOSSES, Column, Fault
from dshift.monitoring.reference import Reference
from dshift.monitoring.summary import Summary

# A fault's harm is the share of rows that it touches, times the model's reliance on its column.
BREAKS, DRIFTS = 0.06, 0.03
BREAKS_A_TARGET = 0.5  # the user chose those rows, and a part of a population often has one value in some column
BEYOND_DRIFTS = 0.15  # the same, for rows that only lie outside the source
MOST_OF_A_DOMAIN = 0.75  # a fault in one domain alone must touch this share of it, since there are many to test
SWAPS_TRIED, SWAP_ROWS = 30, 30
STATUSES = ("ok", "drifted", "broken")


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    fault: str
    what: str
    severity: float | None = None  # 1 is the limit of what breaks a batch
    domains: Sequence[str] = ()  # that it is in, if not in all


def findings_of(
    cells: Array, domains: Mapping[str, Array], reference: Reference, categories: Sequence[Sequence[str]], vouched: bool
) -> list[Finding]:
    """Worst first. `domains` has the rows of each domain of the batch, if it has several. The model's target is
    `vouched` for if labels have measured the model on it."""
    findings, swaps = [], _swaps(Summary.of(cells, reference.code_counts), reference) if len(cells) >= SWAP_ROWS else {}
    for place, name in enumerate(reference.names):
        reliance = float(reference.reliance[place])
        fault, where = _located(
            cells[:, place], domains if reliance >= DRIFTS else {}, reference, place, categories[place], vouched
        )
        if place in swaps:
            fault, where = Fault("swapped", 1.0, f"looks swapped with `{reference.names[swaps[place]]}`"), []
        if fault:
            harm = min(float(fault.share * reliance), DRIFTS if fault.natural else 1)
            what = f"`{name}` {fault.words}" + (f" in {listing(where, 5)}" if where else "")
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


def status_of(harm: float) -> str:
    return "broken" if harm >= BREAKS else "drifted" if harm >= DRIFTS else "ok"


def _least(faults: Sequence[Fault | None]) -> Fault | None:
    """None, unless the column is unlike both the source and the model's target."""
    return min(filter(None, faults), key=lambda fault: fault.share) if all(faults) else None


def _located(
    cells: Array,
    domains: Mapping[str, Array],
    reference: Reference,
    place: int,
    categories: Sequence[str],
    vouched: bool,
) -> tuple[Fault | None, list[str]]:
    """The column's fault, with the domains that have it unless all do."""

    def fault_in(part: Array) -> Fault | None:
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
    """Pairs of moved numbers, each of which is far more like the other's usual self than like its own."""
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
