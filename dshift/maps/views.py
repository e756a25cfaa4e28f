"""Label-free preparation of both domains: a scaling, an alignment, and for wide tables, principal axes."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.feature_map import Bend, Chain, Linear, Scale, Step
from dshift.maps.fits import covariance, matrix_power, principal_axes
from dshift.maps.recipe import Sample, usable_spread

AXES = 80


@dataclass(frozen=True)
class View:
    indicators: Array
    wide: bool
    source_chain: Chain
    target_chain: Chain
    source: Array  # the sample's rows, seen through those
    target: Array
    labeled: Array

    def then(self, step: Step) -> "View":
        rows = map(step, (self.source, self.target, self.labeled))
        return View(self.indicators, self.wide, (*self.source_chain, step), (*self.target_chain, step), *rows)

    def then_target(self, step: Step) -> "View":
        return View(
            self.indicators,
            self.wide,
            self.source_chain,
            (*self.target_chain, step),
            self.source,
            step(self.target),
            step(self.labeled),
        )

    @property
    def domains(self) -> list[Array]:
        return [rows for rows in (self.source, self.target) if len(rows) > 1]


def view_of(sample: Sample, scaling: str, alignment: str) -> View:
    if (scaling, alignment) not in sample.memo:
        if scaling not in sample.memo:
            raw = View(sample.indicators, sample.wide, (), (), sample.source, sample.seen_target, sample.labeled)
            sample.memo[scaling] = SCALINGS[scaling](raw)
        sample.memo[scaling, alignment] = ALIGNMENTS[alignment](sample.memo[scaling])
    return sample.memo[scaling, alignment]


def _variance(view: View) -> Array:
    """Pooled over the domains: a column that barely moves in the source must not blow up in the target."""
    variance = np.mean([rows.var(axis=0) for rows in view.domains], axis=0)
    return np.where(variance > 1e-24 * view.source.mean(axis=0) ** 2, variance, 0)


def _deviation(view: View) -> Array:
    return np.where(view.indicators, 1, usable_spread(np.sqrt(_variance(view))))


def _standard(view: View) -> View:
    return view.then(Scale(view.source.mean(axis=0), _deviation(view)))


def _compressed(view: View) -> View:
    """Long tails are drawn in, so that a few extreme cells cannot decide a distance."""
    centred = view.then(Scale(np.median(view.source, axis=0), _deviation(view) / 2))
    return _standard(centred.then(Bend("asinh")))


def _levelled(view: View) -> View:
    """Columns brought to one magnitude, keeping their zero."""
    magnitude = np.sqrt(np.mean([(rows**2).mean(axis=0) for rows in view.domains], axis=0))
    return view.then(Scale(np.zeros_like(magnitude), usable_spread(magnitude)))


def _hellinger(view: View) -> View:
    """For counts and intensities, whose proportions say more than their total."""
    view = view.then(Bend("root")).then(Bend("unit"))
    return view.then(Scale(view.source.mean(axis=0), usable_spread(np.sqrt(_variance(view).mean(keepdims=True)))))


def _reduced(view: View) -> View:
    if not view.wide and view.source.shape[1] <= AXES:
        return view
    axes = principal_axes(view.domains, AXES)
    return view.then(Linear(axes, np.zeros(axes.shape[1])))


def _per_domain(view: View) -> View:
    """Each of the target's columns is given the source's mean and, nearly, its deviation."""
    source, target = view.source.var(axis=0), view.target.var(axis=0)
    floor = 0.1 * source.mean() + 1e-12
    return _reduced(view.then_target(Scale(view.target.mean(axis=0), np.sqrt((target + floor) / (source + floor)))))


def _coral(view: View) -> View:
    """The target is given the source's mean and covariance (Sun, Feng and Saenko's CORAL)."""
    view = _reduced(view)
    ridge = 0.3 * view.source.var(axis=0).mean() * np.eye(view.source.shape[1])
    matrix = matrix_power(covariance(view.target) + ridge, -0.5) @ matrix_power(covariance(view.source) + ridge, 0.5)
    return view.then_target(Linear(matrix, -view.target.mean(axis=0) @ matrix))


SCALINGS = {
    "standard": _standard,
    "compressed": _compressed,
    "hellinger": _hellinger,
    "levelled-hellinger": lambda view: _hellinger(_levelled(view)),
}
ALIGNMENTS = {"shared": _reduced, "per-domain": _per_domain, "coral": _coral}
