"""The source and the target prepared together: a scaling, an alignment, and for wide tables, principal axes."""

from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array
from dshift.maps.class_shares import share_ratios
from dshift.maps.feature_map import Bend, Chain, Linear, Scale, Step
from dshift.maps.linear import covariance, matrix_power, principal_axes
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
    like_target: Array | None = None  # weights that give the source's rows the target's class shares

    def then(self, step: Step) -> "View":
        return replace(self.then_target(step), source_chain=(*self.source_chain, step), source=step(self.source))

    def then_target(self, step: Step) -> "View":
        chain = (*self.target_chain, step)
        return replace(self, target_chain=chain, target=step(self.target))

    @property
    def domains(self) -> list[Array]:
        return [rows for rows in (self.source, self.target) if len(rows) > 1]


def view_of(sample: Sample, scaling: str, alignment: str) -> View:
    memo = sample.memo
    if scaling not in memo:
        raw = View(sample.indicators, sample.wide, (), (), sample.source, sample.target)
        scaled = SCALINGS[scaling](raw)
        shared = _reduced(scaled)
        weights = share_ratios(shared.source, sample.labels, sample.classes, shared.target)[sample.labels]
        memo[scaling], memo[scaling, "shared"] = (replace(view, like_target=weights) for view in (scaled, shared))
    if (scaling, alignment) not in memo:
        memo[scaling, alignment] = (
            _coral(memo[scaling, "shared"]) if alignment == "coral" else _per_domain(memo[scaling])
        )
    return memo[scaling, alignment]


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
    """Each of the target's columns is given the source's mean and, nearly, its deviation, at equal class shares."""
    mean = np.average(view.source, axis=0, weights=view.like_target)
    variance = np.average((view.source - mean) ** 2, axis=0, weights=view.like_target)
    floor = 0.1 * variance.mean() + 1e-12
    spread = np.sqrt((view.target.var(axis=0) + floor) / (variance + floor))
    return _reduced(view.then_target(Scale(view.target.mean(axis=0) - spread * mean, spread)))


def _coral(view: View) -> View:
    """The target is given the source's mean and covariance (Sun, Feng and Saenko's CORAL), at equal class shares."""
    ridge = 0.3 * view.source.var(axis=0).mean() * np.eye(view.source.shape[1])
    whiten = matrix_power(covariance(view.target) + ridge, -0.5)
    matrix = whiten @ matrix_power(covariance(view.source, view.like_target) + ridge, 0.5)
    mean = np.average(view.source, axis=0, weights=view.like_target)
    return view.then_target(Linear(matrix, mean - view.target.mean(axis=0) @ matrix))


SCALINGS = {
    "standard": _standard,
    "compressed": _compressed,
    "hellinger": _hellinger,
    "levelled-hellinger": lambda view: _hellinger(_levelled(view)),
}
