"""Fitting a side to one domain of the target, in the way that the stand-ins and any labels favour."""

from dataclasses import dataclass, replace

import numpy as np

from dshift.adapting import estimate
from dshift.adapting.classifier import AdaptingClassifier
from dshift.adapting.corrections import fit_corrections
from dshift.adapting.geometry import own_axes
from dshift.adapting.novelty import ALL_NEW_LIMIT, ClassSpace, Novelty
from dshift.adapting.reducer import close_to_best
from dshift.adapting.side import Side
from dshift.adapting.steps import FOR_CELLS, LEAVE_ALONE, WAYS, Adaptation, Seen, Steps
from dshift.adapting.trials import signature_of
from dshift.arrays import Array
from dshift.maps.alignment import LEAST_ROWS
from dshift.maps.feature_map import Linear
from dshift.maps.scored import RowsFor
from dshift.selection.target_error import TargetError, from_labels
from dshift.stored import stored

SAMPLE_ROWS = 4000  # of a target's domain
STAND_INS_WORTH = 50  # in labels
CLOSE_ON_LABELS = 0.005
CELLS_HEAD_START = 0.02  # made-up stand-ins are too small, and too unlike a batch effect, to show what FOR_CELLS gains


@stored("adapted")
@dataclass(frozen=True)
class Adapted:
    side: Side
    gains: Array  # that the stand-ins promise for each way
    error: TargetError
    shares: Array  # of the sample
    labeled_shares: Array  # of the labelled rows, each from a side that did not see its fold


def adapt(
    model: AdaptingClassifier, rows_for: RowsFor, total_rows: int, labeled: tuple[RowsFor, Array] | None = None
) -> Adapted:
    """`rows_for` is a sample of a domain that has `total_rows` in all."""
    encoded, validation = model.geometry.encoded(rows_for), model.validation
    axes = _unit_axes(model.geometry.layers(rows_for))
    blank = replace(
        Side.left_alone(len(model.prior)), alignments=model.for_aligned_rows.alignments(rows_for), axes=axes
    )
    blank = replace(blank, sample_places=model.seen(rows_for, blank).places.astype(np.float32))
    sample = model.seen(rows_for, blank)
    signature = signature_of(sample, encoded, model.geometry, model.prior)
    say = validation.say(signature)
    merits = validation.merits(signature, total_rows, len(encoded) < 50 + 15 * len(model.prior))
    if model.geometry.classes:
        merits[FOR_CELLS] += CELLS_HEAD_START
    if len(encoded) < LEAST_ROWS:
        merits[np.arange(len(WAYS)) != LEAVE_ALONE] = -np.inf

    if _has_collapsed(sample, model.prior):
        merits[WAYS.index(Steps(None, None, "self-trained"))] = -np.inf

    if labeled is None:
        ways, weights = validation.choice(merits, total_rows, only_best=sample.cells)
        way, adaptations = int(ways[0]), tuple(Adaptation.fit(int(own), sample, model.prior) for own in ways)
        side = replace(blank, adaptations=adaptations, weights=weights, power=validation.best_power(say, way))
        shares, labeled_shares = side(sample), np.zeros((0, len(model.prior)))
        doubt = 1 - float(shares.max(axis=1).mean())
        error = estimate.from_confidence(validation, signature, way, side.power, doubt, len(encoded))
    else:
        seen, labels = model.seen(labeled[0], blank), labeled[1]
        side = _favoured_by_labels(blank, merits, sample, seen, labels, model.prior)
        corrections, labeled_shares = fit_corrections(side.shown(seen), labels, side.shown(sample))
        side = replace(side, corrections=corrections)
        shares, error = side(sample), from_labels(labeled_shares.argmax(axis=1) != labels)
        side = replace(side, measured=(error, 1 - float(shares.max(axis=1).mean())))

    classes = model.geometry.classes
    if side.steps.scaling or classes:
        side = replace(side, geometry_alignment=model.geometry.source.alignment(encoded))
    if classes and len(encoded) >= LEAST_ROWS:
        side = _with_novelty(side, classes, encoded, sample.neighbors)
    elif not side.corrections and not any(WAYS[own.way].structure for own in side.adaptations):
        side = replace(side, axes=None, sample_places=None)
    return Adapted(side, validation.gains(say), error, shares.astype(np.float32), labeled_shares)


def _with_novelty(side: Side, classes: ClassSpace, encoded: Array, neighbors: Array) -> Side:
    if classes.is_all_new(encoded):  # aligning would move it onto the nearest class
        novelty = replace(Novelty.of(classes.strangeness(encoded), neighbors), limit=ALL_NEW_LIMIT)
        return replace(side, geometry_alignment=None, novelty=novelty)
    return replace(side, novelty=Novelty.of(classes.strangeness(side.aligned(encoded)), neighbors))


def _has_collapsed(sample: Seen, prior: Array) -> bool:
    """Whether a common class is all but absent unless the rows are aligned. Self-training would then grow it from a
    few wrong rows, and could swap it with another."""
    alone, aligned = (sample.shares(scaling).argmax(axis=1) for scaling in (None, "aligned"))
    absent = np.bincount(alone, minlength=len(prior)) < len(alone) * prior / 5
    return bool(absent[aligned].mean() > 0.3)


def _unit_axes(layers: Array) -> Linear:
    axes = own_axes(layers)
    spread = np.sqrt(axes(layers).var(axis=0).sum()) or 1.0
    return Linear(axes.matrix / spread, axes.offset / spread)


def _favoured_by_labels(blank: Side, merits: Array, sample: Seen, labeled: Seen, labels: Array, prior: Array) -> Side:
    """The ways are judged once their mean mistake is taken out, since a correction will do that much."""
    ways, truth = np.flatnonzero(np.isfinite(merits)), np.eye(len(prior))[labels]
    adaptations = [Adaptation.fit(int(way), sample, prior) for way in ways]
    briers = np.empty(len(ways))
    for i, adaptation in enumerate(adaptations):
        mistakes = truth - adaptation(labeled)
        briers[i] = ((mistakes - (mistakes.sum(axis=0) - mistakes) / (len(labels) + 10)) ** 2).sum(axis=1).mean() / 2
    scores = (STAND_INS_WORTH * merits[ways] - len(labels) * briers) / (STAND_INS_WORTH + len(labels))
    best, weights = close_to_best(scores, CLOSE_ON_LABELS)
    return replace(blank, adaptations=tuple(adaptations[i] for i in best), weights=weights)
