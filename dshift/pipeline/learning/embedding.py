"""The embed stage: each fold's stand-ins, and some of the target, under each candidate."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.io import embeddings, records
from dshift.maps.fits import leading_axes
from dshift.maps.scored import ScoreMap
from dshift.neighbors.index import index_of
from dshift.pipeline.learning.splitting import TargetPart
from dshift.pipeline.learning.workspace import WHOLE_SOURCE, MapKey, StandIns, Workspace
from dshift.stored import stored

ALONE, ALIGNED = 0, 1  # along an embedding's second axis
PROBE_ROWS = 500


def _maps(space: Workspace, candidate: int, fold: int, two_variants: bool) -> tuple[ScoreMap, ScoreMap]:
    alone = space.fitted(MapKey(candidate, fold, False))
    return alone, space.fitted(MapKey(candidate, fold, True)) if two_variants else alone


def embed_stand_ins(space: Workspace, candidate: int, fold: int, two_variants: bool) -> None:
    """Write log probabilities of shape (rows, 2, classes): left alone, and with each stand-in aligned on its own."""
    alone, aligned = _maps(space, candidate, fold, two_variants)
    stand_ins: StandIns = records.load(space.stand_ins_file(fold))
    encoded = alone.encoded(space.rows_for(stand_ins.block)(alone.inputs))  # the two variants share their encoder
    scores = np.empty((len(encoded), 2, space.classes), np.float32)
    scores[:, ALONE] = alone.of_encoded(encoded)
    for own in stand_ins.each:
        numbers = encoded.numbers[own.rows]
        numbers[:] = aligned.source.alignment(numbers)(numbers)
    scores[:, ALIGNED] = aligned.of_encoded(encoded)
    embeddings.write(space.embedding(candidate, fold), scores)


@stored("probe")
@dataclass(frozen=True)
class Probe:
    """A candidate on some rows of the target's largest domain."""

    guesses: Array  # (2, rows): left alone, and aligned
    coverage: float  # the share of them that are as near to the source as its own rows are
    margin: float  # the distance within which 90% of them find the source, in units of its spread


def probe(space: Workspace, candidate: int, part: TargetPart, two_variants: bool) -> Probe:
    alone, aligned = _maps(space, candidate, WHOLE_SOURCE, two_variants)
    blocks = space.samples().blocks
    target = alone.encoded(space.rows_for(blocks[part.role].take(part.rows[:PROBE_ROWS]))(alone.inputs))
    scores = alone.of_encoded(target), aligned.of_encoded(target, aligned.source.alignment(target.numbers))
    source = alone.encoded(space.rows_for(blocks["source"].take(slice(3 * PROBE_ROWS)))(alone.inputs))
    return Probe(np.argmax(scores, axis=2), *_coverage(np.nan_to_num(source.numbers), np.nan_to_num(target.numbers)))


def _coverage(source: Array, target: Array) -> tuple[float, float]:
    if not source.shape[1]:
        return 1.0, 0.0
    if source.shape[1] > 16:
        axes = leading_axes(source, 16)
        source, target = source @ axes, target @ axes
    indexed, own = np.split(source, [max(1, 2 * len(source) // 3)])
    index = index_of(indexed, np.zeros(len(indexed), int), 1)
    spread, gaps = float(np.sqrt(source.var(axis=0).sum())) or 1.0, index.vote(target, 1).nearest
    near = max(float(np.quantile(index.vote(own, 1).nearest, 0.95)), 0.01 * spread)
    return min(1.0, float(np.mean(gaps <= near)) / 0.95), float(np.quantile(gaps, 0.9)) / spread
