"""All that `auto` measures of one candidate on the bounded sample."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.feature_map import FeatureMap
from dshift.maps.recipe import Recipe, Sample
from dshift.neighbors.choosing_k import best_rung, k_ladder
from dshift.neighbors.index import Index, Votes, index_of
from dshift.selection.labeled import FOLDS, LABEL_SHARES, folds_of, labeled_shares
from dshift.selection.loss import HeldOut, Mistakes, balancing
from dshift.selection.quality import Quality, quality_of
from dshift.selection.split import Split
from dshift.stored import stored

PROBE_ROWS = 1000
Fit = Callable[[Recipe, Sample, Array | None], FeatureMap]  # `Recipe.fit`, perhaps remembered


@stored("target-evidence")
@dataclass(frozen=True)
class TargetEvidence:
    coverage: float  # the share of target rows as near to the source as its own held-out rows are
    margin: float  # the distance within which 90% of target rows find the source, in units of its spread
    guesses: Array  # on the probe rows
    confidence: Array


@stored("label-evidence")
@dataclass(frozen=True)
class LabelEvidence:
    """Class shares of shape (folds, rows, classes). Entry [f, i] saw no label of fold f, nor of row i's fold."""

    from_source: Array
    from_labeled: Array
    untuned_mistakes: Array  # of the plain vote, which saw no target label at all
    guesses: Array  # on the probe rows, for each of LABEL_SHARES


@stored("evidence")
@dataclass(frozen=True)
class Evidence:
    dimensions: int
    k: int
    mistakes: Mistakes
    guesses: Array  # on the held-out rows
    margin: float  # the 5% quantile of distances between rows voted differently, in units of the source's spread
    radius: float  # a row with no source row within this is unsupported
    target: TargetEvidence | None
    labels: LabelEvidence | None


def source_folds(sample: Sample) -> list[tuple[Array, Array]]:
    """Pairs of rows to index and rows to score."""
    return Split.by_rank(len(sample.labels), sample.hashes).pairs()


def held_out(sample: Sample) -> HeldOut:
    rows = np.concatenate([scored for _, scored in source_folds(sample)])
    weights = None if sample.weights is None else sample.weights[rows]
    return HeldOut(sample.labels[rows], weights, balancing(sample.labels, sample.classes))


def source_index(points: Array, sample: Sample, rows: Array | slice = slice(None)) -> Index:
    weights = None if sample.weights is None else sample.weights[rows]
    return index_of(points[rows], sample.labels[rows], sample.classes, weights)


def weigh(recipe: Recipe, sample: Sample, k: int | None, fit: Fit) -> Evidence:
    fitted = fit(recipe, sample, None)
    points = fitted.embed(sample.source, "source")
    folds, scored = source_folds(sample), held_out(sample)
    ks = [k] if k else k_ladder(len(folds[0][0]))
    ladders = []
    for indexed, held in folds:
        seen = fit(recipe, sample, indexed).embed(sample.source, "source") if recipe.supervised else points
        ladders.append(source_index(seen, sample, indexed).ladder(seen[held], ks))
    ladder = [Votes(*map(np.concatenate, zip(*rung, strict=True))) for rung in zip(*ladders, strict=True)]
    rung = best_rung(ladder, scored.labels, scored.even_weights)
    votes, k = ladder[rung], ks[rung]

    spread = _spread(points)
    # The floors keep columns with a handful of values, whose distances are all zero, from refusing every new one.
    near = max(float(np.quantile(votes.nearest, 0.95)), 0.01 * spread)
    radius = max(1.5 * float(np.quantile(votes.nearest, 0.99)), 0.25 * spread)
    index = source_index(points, sample) if len(sample.seen_target) else None
    target = labels = None
    if index:
        tuned = tuned_map(recipe, fitted, sample, np.arange(len(sample.labeled)))
        probed = tuned.embed(sample.seen_target[:PROBE_ROWS], "target")
        probe = index.vote(probed, k)
        target = TargetEvidence(
            coverage=min(1.0, float(np.mean(probe.nearest <= near)) / 0.95),
            margin=float(np.quantile(probe.nearest, 0.9)) / spread,
            guesses=probe.winner.astype(np.int16),
            confidence=probe.shares.max(axis=1).astype(np.float16),
        )
        if len(sample.labeled):
            voters = index_of(tuned.embed(sample.labeled, "target"), sample.labeled_labels, sample.classes)
            shares = labeled_shares(voters, probed)
            guesses = np.array([((1 - own) * probe.shares + own * shares).argmax(axis=1) for own in LABEL_SHARES])
            labels = LabelEvidence(*_cross_validate(recipe, fitted, sample, index, k), guesses.astype(np.int16))
    margin = _margin(points[np.concatenate([held for _, held in folds])], votes.winner) / spread
    mistakes = Mistakes(*np.packbits(Mistakes.by_row(votes, scored.labels, scored.balance), axis=1))
    return Evidence(points.shape[1], k, mistakes, votes.winner.astype(np.int16), margin, radius, target, labels)


def held_out_quality(recipe: Recipe, sample: Sample, k: int, fit: Fit) -> Quality:
    shares = []
    for indexed, held in source_folds(sample):
        points = fit(recipe, sample, indexed).embed(sample.source, "source")
        votes = source_index(points, sample, indexed).vote(points[held], k)
        shares.append(votes.shares + 1e-9 * (votes.winner[:, None] == np.arange(sample.classes)))  # as ties are settled
    scored = held_out(sample)
    return quality_of(np.vstack(shares), scored.labels, scored.weights)


def tuned_map(recipe: Recipe, fitted: FeatureMap, sample: Sample, known: Array) -> FeatureMap:
    return dataclasses.replace(fitted, target=recipe.tune(fitted, sample, known)) if len(known) else fitted


def _spread(points: Array) -> float:
    """A typical distance from the centre, which outliers do not move."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return float(np.quantile(distances, 0.75) or distances.mean() or 1.0)


def _margin(points: Array, guesses: Array) -> float:
    """Algorithm 4, with a quantile for its minimum."""
    half = len(points) // 2
    differ = guesses[:half] != guesses[half : 2 * half]
    gaps = np.linalg.norm(points[:half] - points[half : 2 * half], axis=1)[differ]
    return float(np.quantile(gaps, 0.05)) if len(gaps) else 0.0


def _cross_validate(
    recipe: Recipe, fitted: FeatureMap, sample: Sample, index: Index, k: int
) -> tuple[Array, Array, Array]:
    truth, folds = sample.labeled_labels, folds_of(sample.labeled_labels)
    untuned = fitted.embed(sample.labeled, "target")
    plain = index.vote(untuned, k)
    from_source = np.tile(plain.shares, (FOLDS, 1, 1))
    from_labeled = from_source.copy()
    for first, second in itertools.combinations_with_replacement(range(FOLDS), 2):
        hidden = np.isin(folds, (first, second))
        known, points, shares = np.flatnonzero(~hidden), untuned, plain.shares[hidden]
        if not len(known) or not hidden.any():
            continue
        tuned = tuned_map(recipe, fitted, sample, known)
        if tuned.target is not fitted.target:
            points = tuned.embed(sample.labeled, "target")
            shares = index.vote(points[hidden], k).shares
        outer = np.where(folds[hidden] == first, second, first)
        from_source[outer, hidden] = shares
        from_labeled[outer, hidden] = labeled_shares(
            index_of(points[known], truth[known], sample.classes), points[hidden]
        )
    return from_source.astype(np.float16), from_labeled.astype(np.float16), plain.winner != truth
