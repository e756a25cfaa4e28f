"""The committee's members and weights, and its trials on the pseudo-targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.committee import with_vote
from dshift.adapting.geometry import Geometry, widest_axes
from dshift.adapting.strategies import TargetRows
from dshift.adapting.trials import Trial, signature_of, try_strategies
from dshift.arrays import Array, log_softmax, normalised
from dshift.caching import cached_property
from dshift.deciding.basis import UNCHECKED_SHARE_SPREAD, share_spread_of
from dshift.io import records
from dshift.io.storage import embeddings
from dshift.learners.voting import Voters
from dshift.maps.candidate import RowsFor
from dshift.pipeline.search.embedding import ALIGNED, ALONE, held_out_ratios
from dshift.pipeline.search.evaluating import voters_of
from dshift.pipeline.search.locating import Located
from dshift.pipeline.search.weighing import Scored, drifted_rows, weights_of
from dshift.pipeline.search.workspace import Workspace
from dshift.selection.pooling import LARGE_ROWS, Applicant, members_of, pooled
from dshift.selection.quality import Quality, quality_of, standard_error
from dshift.stored import stored

LEAST_WEIGHT = 0.02  # of a member, on a large table
BASIS_ROWS = 4000  # of the source, by which cuts are set if there is no target
DOMAIN_TRIAL_ROWS, TRIAL_ROWS = 2000, 700


@stored("pool")
@dataclass(frozen=True)
class Pool:
    """Of one variant: for rows that are left alone, or for aligned ones."""

    weights: Array
    fold_weights: Array  # (folds, members): fitted without that fold, for scoring it
    places: Array  # the held-out rows' probabilities, by which they vote


@stored("pooling")
@dataclass(frozen=True)
class Pooling:
    members: list[int]
    weights: Array
    quality: Quality
    informative: bool  # whether the held-out labels are clearly likelier than under the classes' shares alone
    share_spread: float  # how far the mean probabilities missed the held-out domains' class shares


def pool(space: Workspace, ranked: Sequence[int], applicants: Sequence[Applicant], variants: int) -> Pooling:
    held, table_rows = space.folds().held, max(rows.count for rows in space.tables.values())
    ratios = np.array([held_out_ratios(space, place) for place in ranked])
    # Where the source's domains are so far apart that only aligned maps learn much, those speak for the candidates.
    gains = np.average(ratios[:, np.arange(len(held)), :, held.labels], axis=0, weights=held.weights).max(axis=0)
    judged = ALIGNED if variants > 1 and gains[ALIGNED] > max(2 * gains[ALONE], 0.1) else ALONE
    chosen = members_of(ratios[:, :, judged], held, applicants, space.settings.committee_size, table_rows)
    drifted = drifted_rows(space, [ranked[i] for i in chosen])
    weights = np.array([weights_of(space, Scored(held, ratios[chosen, :, i]), drifted) for i in range(variants)])
    if table_rows >= LARGE_ROWS:  # a map with next to no weight is not worth its time
        kept = (weights / (weights.sum(axis=1, keepdims=True) + 1e-12)).max(axis=0) >= LEAST_WEIGHT
        kept[0] = True
        chosen, weights = np.array(chosen)[kept].tolist(), weights[:, kept]
        drifted = drifted and Scored(drifted.rows, drifted.ratios[kept])
    pools = [_pool_of(space, Scored(held, ratios[chosen, :, i]), drifted, weights[i]) for i in range(variants)]
    records.save(space.work / "pools.npz", pools)

    # Each fold is scored by weights and voters that it had no part in.
    best = pools[judged]
    blind = np.einsum("rm,mrc->rc", best.fold_weights[held.folds], ratios[chosen, :, judged])
    proba = np.empty(blind.shape)
    for fold in np.unique(held.folds).tolist():
        rows = held.folds == fold
        proba[rows] = with_vote(log_softmax(blind[rows] + held.fold_log_priors[fold]), _voters(space, best, fold))
    gains = (log_softmax(blind + held.log_prior) - held.log_prior)[np.arange(len(held)), held.labels]
    informative = np.average(gains, weights=held.weights) > 1.5 * standard_error(gains, held.weights)
    quality = quality_of(proba, held.labels, held.weights)
    spread = UNCHECKED_SHARE_SPREAD
    if space.folds().split.kind != "rows":
        spread = share_spread_of(proba, held.labels, held.weights, held.domains)
    fair = np.random.default_rng(0).choice(
        len(held), min(len(held), BASIS_ROWS), p=normalised(held.weights[None].astype(float))[0]
    )
    records.save(space.work / "held-out-proba.npz", proba[fair].astype(np.float32))
    return Pooling([ranked[i] for i in chosen], best.weights, quality, bool(informative), spread)


def _pool_of(space: Workspace, held: Scored, drifted: Scored | None, weights: Array) -> Pool:
    split = space.folds().split

    def without(fold: int, scored: Scored) -> Scored:
        return scored.take(split.may_inform(scored.rows.folds, fold))

    by_fold = [weights_of(space, without(i, held), drifted and without(i, drifted)) for i in range(split.count)]
    places = np.exp(pooled(held.ratios, weights, held.rows.log_prior)).astype(np.float32)
    return Pool(weights, np.array(by_fold), places)


def _voters(space: Workspace, pool: Pool, fold: int) -> Voters | None:
    return None if space.plain else voters_of(space, pool.places, fold)


class _PseudoRows(TargetRows):
    def __init__(
        self, log_proba: Array, voters: Sequence[Voters | None], geometry: Geometry, rows_for: RowsFor
    ) -> None:
        self._log_proba, self._voters, self._geometry, self._rows_for = log_proba, voters, geometry, rows_for

    @cached_property
    def alone(self) -> Array:
        return with_vote(log_softmax(self._log_proba[:, ALONE].astype(np.float64)), self._voters[0])

    @cached_property
    def aligned(self) -> Array:
        return with_vote(log_softmax(self._log_proba[:, ALIGNED].astype(np.float64)), self._voters[-1])

    @cached_property
    def places(self) -> Array:
        layers = self._geometry.layers(self._rows_for)
        return widest_axes(layers)(layers)


def run_trials(
    space: Workspace, members: Sequence[int], fold: int, portion: tuple[int, int], strategies: Sequence[int]
) -> list[Trial]:
    """On the i-th of n runs of a fold's pseudo-targets, with a committee that knows nothing of that fold."""
    pools: list[Pool] = records.load(space.work / "pools.npz")
    geometry = Located.load(space).geometry
    targets, log_prior = space.pseudo_targets(fold), space.folds().held.fold_log_priors[fold]
    weights = np.array([pools[0].fold_weights[fold], pools[-1].fold_weights[fold]], np.float32).T
    log_proba = np.tile(log_prior, (len(targets.block), 2, 1))
    for member, pair in zip(members, weights, strict=True):
        log_proba += pair[:, None] * embeddings.read(space.embedding(member, fold))
    voters, prior, trials = [_voters(space, pool, fold) for pool in pools], np.exp(log_prior.astype(float)), []
    most = TRIAL_ROWS if space.folds().split.kind == "rows" else DOMAIN_TRIAL_ROWS
    low, high = (len(targets.each) * i // portion[1] for i in (portion[0], portion[0] + 1))
    for target in targets.each[low:high]:
        rows = slice(target.start, min(target.stop, target.start + most))
        block = targets.block.take(rows)
        assert block.weights is not None
        sample = _PseudoRows(log_proba[rows], voters, geometry, space.rows_for(block))
        signature = signature_of(sample, geometry.encoded(space.rows_for(block)), geometry, prior)
        outcome = try_strategies(strategies, sample, block.labels, block.weights, prior)
        trials.append(Trial(target.kind, target.domain, len(block), signature, *outcome))
    return trials
