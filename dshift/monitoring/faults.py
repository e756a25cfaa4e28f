"""From a batch's summary to what happened to each column, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.monitoring.reference import Gaps, Reference, Summary

# A gap breaks a column if it passes the first figure, and the source's own domains by the second.
BREAKS = Gaps(
    blank=np.array([0.5, 0.25]),
    stuck=np.log([30, 4]),
    shrunk=np.log([4, 2]),
    grown=np.log([5, 2.5]),
    shifted=np.array([2.5, 1.0]),
    unseen=np.array([0.5, 0.25]),
    mixed=np.array([0.8, 0.3]),
)
DRIFTS = Gaps(
    blank=np.array([0.15, 0.1]),
    stuck=np.log([8, 2]),
    shrunk=np.log([1.8, 1.3]),
    grown=np.log([1.8, 1.3]),
    shifted=np.array([0.5, 0.25]),
    unseen=np.array([0.1, 0.1]),
    mixed=np.array([0.3, 0.15]),
)
LEANED_ON, LEAST_RELIANCE = 10, 0.1
GROSS = 1.2  # times its limit, at which a fault counts in any column that the model makes some use of
SWAPS_TRIED = 30


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # "broken" or "drifted"
    fault: str
    what: str
    severity: float  # 1 is the limit of what breaks a column


def _excess(gaps: Gaps, limits: Gaps, reference: Reference, rows: int) -> Array:
    """Each gap over its limit, of shape (kinds of gap, columns)."""
    least, beyond = np.array(limits).T[:, :, None]
    limit = np.maximum(least, reference.strays + beyond) + 2 / np.sqrt(rows)
    chance = 0.4 * np.sqrt(reference.code_counts / rows)  # the total variation of a fair sample
    limit[Gaps._fields.index("mixed")] += chance
    for share in ("blank", "unseen"):  # a share cannot pass one, so its limit must stay within reach
        place = Gaps._fields.index(share)
        limit[place] = np.minimum(limit[place], np.maximum(0.9, reference.strays[place] + 0.05))
    return np.array(gaps) / limit


def findings_of(
    batch: Summary, reference: Reference, adapted: bool, categories: Sequence[Sequence[str]]
) -> list[Finding]:
    """Worst first. A column is broken only if it is unlike both the source and the model's target.

    A model that was `adapted` expects rows like its target, so even a batch like the source has drifted.
    """
    usuals = [reference.source, *filter(None, [reference.target])]
    gaps = [Gaps.between(batch, usual) for usual in usuals]
    breaks, drifts = (
        np.array([_excess(entry, limits, reference, batch.rows) for entry in gaps]) for limits in (BREAKS, DRIFTS)
    )
    severity, drift = breaks.max(axis=1).min(axis=0), drifts.max(axis=1)
    drift = drift[-1] if adapted else drift.min(axis=0)
    reliance = reference.reliance
    leaned = (reliance >= LEAST_RELIANCE) & (reliance >= np.sort(reliance)[-LEANED_ON:].min(initial=1))
    swaps = _swaps(batch, reference, np.flatnonzero(drift > 1))

    findings = []
    for i in np.flatnonzero(
        (severity > 1) | ((drift > 1) & leaned) | np.isin(np.arange(len(drift)), list(swaps))
    ).tolist():
        counts = leaned[i] or (severity[i] > GROSS and (reliance[i] > 0.02 or len(reliance) > 48))
        broken = (severity[i] > 1 and counts) or (i in swaps and (leaned[i] or leaned[swaps[i]]))
        which = int(breaks[:, :, i].max(axis=1).argmin()) if severity[i] > 1 or not adapted else -1
        fault, what = _in_words(
            i, (breaks if severity[i] > 1 else drifts)[which, :, i], batch, usuals[which], categories[i]
        )
        if i in swaps:
            fault, what = "swapped", f"looks swapped with `{reference.names[swaps[i]]}`"
        name = reference.names[i]
        findings.append(
            (
                broken,
                min(severity[i], 3) * (0.2 + reliance[i]),
                Finding(name, "broken" if broken else "drifted", fault, f"`{name}` {what}", float(severity[i])),
            )
        )
    return [finding for *_, finding in sorted(findings, key=lambda entry: entry[:2], reverse=True)]


def _swaps(batch: Summary, reference: Reference, moved: Array) -> dict[int, int]:
    """Pairs of moved numbers, each of which is far more like the other's usual self than like its own."""
    usual = reference.target or reference.source
    moved = moved[(usual.spread[moved] > 0) & (batch.spread[moved] > 0)]
    moved = moved[np.argsort(-reference.reliance[moved])][:SWAPS_TRIED]
    apart = np.abs(batch.mean[moved, None] - usual.mean[moved]) / usual.spread[moved]
    apart += np.abs(np.log(batch.spread[moved, None] / usual.spread[moved]))
    from_itself = np.diag(apart)
    fits = (apart < 0.5) & (apart < from_itself[:, None] / 4) & (from_itself[:, None] > 1)
    pairs = np.argwhere(fits & fits.T)
    # Where many columns moved, some pair would match by chance.
    return {int(moved[a]): int(moved[b]) for a, b in pairs} if len(moved) <= len(pairs) + 4 else {}


def _in_words(i: int, excess: Array, batch: Summary, usual: Summary, categories: Sequence[str]) -> tuple[str, str]:
    over = {kind for kind, value in zip(Gaps._fields, excess, strict=True) if value > 1}
    if "blank" in over:
        usually = "" if np.isnan(usual.blank[i]) else f", against {usual.blank[i]:.0%} as a rule"
        return "blank", f"is blank in {batch.blank[i]:.0%} of rows{usually}"
    if "unseen" in over:
        return "recoded", f"has values that the source lacks in {batch.shares[i][1]:.0%} of rows"
    if "stuck" in over or (batch.varied[i] == 0 and "shrunk" in over):
        value = (
            repr(("", "an unseen value", *categories)[int(batch.typical[i])])
            if categories
            else f"{batch.typical[i]:.6g}"
        )
        return "stuck", f"is stuck at {value} in {1 - batch.varied[i]:.0%} of rows"
    if categories:
        moved = np.abs(batch.shares[i] - usual.shares[i]).sum() / 2
        return "mixed", f"has its values in other shares: {moved:.0%} of rows would have to change to match"
    ratio, shift = batch.spread[i] / usual.spread[i], (batch.mean[i] - usual.mean[i]) / usual.spread[i]
    if over & {"shrunk", "grown"}:
        if abs(batch.mean[i] / (ratio + 1e-300) - usual.mean[i]) < usual.spread[i] * 1.5:
            return "rescaled", f"is {_figure(ratio)} times its usual size"
        return "spread", f"has {_figure(ratio)} times its usual spread"
    side = "above" if shift > 0 else "below"
    return (
        "shifted",
        f"is {_figure(abs(shift))} deviations {side} its usual mean: {batch.mean[i]:.4g}, against {usual.mean[i]:.4g}",
    )


def _figure(value: float) -> str:
    """To two figures, and never as a power of ten."""
    return np.format_float_positional(value, precision=2, fractional=False, trim="-")
