"""The evaluate stage: votes in the embeddings, the committee's weights, and the trials on stand-ins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.geometry import Geometry, own_axes
from dshift.adapting.pooling import EVENNESS, evidence_of, fit_weights, pooled, with_vote
from dshift.adapting.seating import LARGE_ROWS, LEAST_WEIGHT, Applicant, seat
from dshift.adapting.steps import Seen
from dshift.adapting.trials import Trial, signature_of, try_ways
from dshift.arrays import Array, log_softmax, scramble
from dshift.io import embeddings, records
from dshift.learners.voting import Voters
from dshift.neighbors.choosing_k import k_among_scores
from dshift.pipeline.learning.embedding import ALIGNED, ALONE
from dshift.pipeline.learning.workspace import StandIn, StandIns, Workspace
from dshift.selection.quality import Quality, quality_of, standard_error
from dshift.selection.split import first_rows
from dshift.stored import stored

VOTER_CELLS = 100_000  # voters times classes: a search in many dimensions is a scan
LEAST_VOTERS = 3000
DRIFT_SAY = 3  # of the drifted stand-ins together, where the held-out rows have one
MOST_DRIFT_CELLS = 2**22  # of the held-out scores: past this, the drifted ones would not fit beside them
SMALL_SOURCE = 10_000
SCORED_ROWS = 1000  # of each fold, by each candidate's own vote
DOMAIN_TRIAL_ROWS, TRIAL_ROWS = 2000, 700


@stored("held-out-rows")
@dataclass(frozen=True)
class HeldOutRows:
    """The whole stand-ins of every fold, in turn."""

    labels: Array
    weights: Array
    folds: Array

    @classmethod
    def of(cls, space: Workspace, folds: Sequence[int]) -> "HeldOutRows":
        parts = [records.load(space.held_out_file(fold)) for fold in folds]
        sizes = [len(labels) for labels, _ in parts]
        labels, weights = map(np.concatenate, zip(*parts, strict=True))
        return cls(labels, weights, np.repeat(folds, sizes))

    def embedded(self, space: Workspace, candidate: int) -> Array:
        folds, sizes = np.unique(self.folds, return_counts=True)
        parts = [
            embeddings.read(space.embedding(candidate, fold), slice(size))
            for fold, size in zip(folds, sizes, strict=True)
        ]
        return np.concatenate(parts)

    def voters(self, space: Workspace, shares: Array, without_fold: int | None, engine: str = "exact") -> Voters | None:
        """A random sample of these rows, placed by their out-of-fold probabilities."""
        rows = np.flatnonzero(self.folds != without_fold)
        if not len(rows):
            return None
        rows = rows[np.argsort(scramble(rows, space.settings.seed, 8))]
        rows, weights = first_rows(rows, max(LEAST_VOTERS, VOTER_CELLS // space.classes), self.labels, self.weights)
        k = space.settings.k or k_among_scores(len(rows), space.classes)
        return Voters.of(shares[rows], self.labels[rows], weights, space.classes, k, engine, space.settings.seed)


@stored("standing")
@dataclass(frozen=True)
class Standing:
    """One candidate on the held-out rows."""

    error: float  # of its own scores
    vote_error: float  # of the k-NN vote in the space of those scores
    brier: float
    k: int
    engine: str
    guesses: Array


def evaluate(space: Workspace, candidate: int, folds: Sequence[int]) -> Standing:
    """Each fold is voted on by an index of the others, which is built here from the candidate's embedding."""
    held = HeldOutRows.of(space, folds)
    shares = np.exp(held.embedded(space, candidate)[:, ALONE])
    guesses, wrong, weights, k, engine = shares.argmax(axis=1), [], [], 1, "exact"
    for fold in folds:
        rows = np.flatnonzero(held.folds == fold)
        rows, voters = rows[:: -(-len(rows) // SCORED_ROWS)], held.voters(space, shares, fold, space.settings.engine)
        wrong.append((voters.vote(shares[rows]).winner if voters else guesses[rows]) != held.labels[rows])
        weights.append(held.weights[rows])
        if voters:
            k, engine = voters.k, voters.audit.engine if voters.audit else "exact"
    briers = ((shares**2).sum(axis=1) + 1) / 2 - shares[np.arange(len(shares)), held.labels]
    return Standing(
        error=float(np.average(guesses != held.labels, weights=held.weights)),
        vote_error=float(np.average(np.concatenate(wrong), weights=np.concatenate(weights))),
        brier=float(np.average(briers, weights=held.weights)),
        k=k,
        engine=engine,
        guesses=guesses.astype(np.int16),
    )


@stored("pools")
@dataclass(frozen=True)
class Pools:
    """Each list has the pool for rows that are left alone, then the one for aligned rows."""

    seats: list[int]
    log_prior: Array
    weights: list[Array]
    shares: list[Array]  # of the held-out rows, before the vote
    held: HeldOutRows


@stored("pooling")
@dataclass(frozen=True)
class Pooling:
    seats: list[int]
    weights: Array
    quality: Quality
    informative: bool  # whether the held-out labels are clearly likelier than under the classes' shares alone


def pool(
    space: Workspace, applicants: Sequence[Applicant], folds: Sequence[int], two_variants: bool, table_rows: int
) -> Pooling:
    held, source = HeldOutRows.of(space, folds), space.samples().blocks["source"]
    assert source.weights is not None
    mass = np.bincount(source.labels, source.weights / source.weights.mean(), space.classes) + 0.1
    log_prior = np.log(mass / mass.sum())
    evidence = np.array([evidence_of(held.embedded(space, i), log_prior) for i in range(len(applicants))])
    # Where the source's domains are so far apart that only aligned maps learn much, those speak for the candidates.
    gains = np.average(evidence[:, np.arange(len(held.labels)), :, held.labels], axis=0, weights=held.weights).max(
        axis=0
    )
    judged = ALIGNED if two_variants and gains[ALIGNED] > max(2 * gains[ALONE], 0.1) else ALONE
    seats = seat(
        evidence[:, :, judged], held.labels, held.weights, log_prior, applicants, space.settings.committee, table_rows
    )

    weights, shares = list[Array](), []
    for variant in (ALONE, ALIGNED if two_variants else ALONE):
        own = evidence[seats, :, variant]
        if space.dealt().split.kind == "rows":
            weights.append(weights[0] if weights else _weights_under_drift(space, folds, seats, own, held, log_prior))
        else:
            weights.append(fit_weights(own, held.labels, held.weights, log_prior)[0])
        shares.append(np.exp(pooled(own, weights[-1], log_prior)).astype(np.float32))
    if table_rows >= LARGE_ROWS:  # a map with next to no say is not worth its time
        kept = [
            place
            for place in range(len(seats))
            if max(own[place] / (own.sum() + 1e-12) for own in weights) >= LEAST_WEIGHT
        ] or [0]
        seats, weights = [seats[place] for place in kept], [own[kept] for own in weights]
    records.save(space.pools_file, Pools(seats, log_prior, weights, shares, held))

    logs = np.log(shares[judged] + 1e-30, dtype=np.float64)
    voted = np.concatenate(
        [with_vote(logs[held.folds == fold], held.voters(space, shares[judged], fold)) for fold in folds]
    )
    gains = logs[np.arange(len(logs)), held.labels] - log_prior[held.labels]
    informative = np.average(gains, weights=held.weights) > 1.5 * standard_error(gains, held.weights)
    return Pooling(seats, weights[judged], quality_of(voted, held.labels, held.weights), bool(informative))


def _weights_under_drift(
    space: Workspace, folds: Sequence[int], seats: Sequence[int], evidence: Array, held: HeldOutRows, log_prior: Array
) -> Array:
    """Random rows favour the maps that fit the source's quirks. So with one domain, drifted stand-ins have a say in
    how the weight is shared out, and the rows as they are set only its total. A large source has fewer quirks."""
    quirks = min(1.0, SMALL_SOURCE / space.budget.rows)
    parts, labels, weights = [evidence], [held.labels], [held.weights / held.weights.sum()]
    for fold in folds if evidence.size < MOST_DRIFT_CELLS else ():
        stand_ins: StandIns = records.load(space.stand_ins_file(fold))
        if drifted := [own for own in stand_ins.each if own.kind == "drift"]:
            block = stand_ins.block.take(rows := slice(drifted[0].start, drifted[-1].stop))
            assert block.weights is not None
            scores = [embeddings.read(space.embedding(i, fold), rows)[:, ALONE] for i in seats]
            parts.append(evidence_of(np.array(scores), log_prior))
            labels.append(block.labels)
            weights.append(DRIFT_SAY * quirks**2 / len(folds) * block.weights / block.weights.sum())
    shares = (
        fit_weights(
            np.concatenate(parts, axis=1), np.concatenate(labels), np.concatenate(weights), log_prior, EVENNESS * quirks
        )[0]
        + 1e-9
    )
    shares /= shares.sum()
    return shares * fit_weights(np.tensordot(shares, evidence, 1)[None], held.labels, held.weights, log_prior)[0]


def try_stand_ins(space: Workspace, fold: int, share: tuple[int, int], ways: Sequence[int]) -> list[Trial]:
    """`share` is (i, n): the i-th of n runs of the fold's stand-ins. Their voters are the other folds' rows."""
    pools: Pools = records.load(space.pools_file)
    stand_ins: StandIns = records.load(space.stand_ins_file(fold))
    geometry: Geometry = records.load(space.geometry_file)[0]
    prior, logs = np.exp(pools.log_prior), np.tile(pools.log_prior.astype(np.float32), (len(stand_ins.block), 2, 1))
    for candidate, weights in zip(pools.seats, np.transpose(pools.weights).astype(np.float32), strict=True):
        logs += weights[:, None] * evidence_of(embeddings.read(space.embedding(candidate, fold)), pools.log_prior)
    voters = [pools.held.voters(space, shares, fold) for shares in pools.shares]

    most = TRIAL_ROWS if space.dealt().split.kind == "rows" else DOMAIN_TRIAL_ROWS

    def trial(own: StandIn) -> Trial:
        rows = slice(own.start, min(own.stop, own.start + most))
        block = stand_ins.block.take(rows)
        assert block.weights is not None

        def shares(variant: int) -> Array:
            return with_vote(log_softmax(logs[rows, variant].astype(np.float64)), voters[variant])

        def places() -> Array:
            layers = geometry.layers(space.rows_for(block))
            return own_axes(layers)(layers)

        sample = Seen(lambda: shares(ALONE), lambda: shares(ALIGNED), places, cells=geometry.classes is not None)
        signature = signature_of(sample, geometry.encoded(space.rows_for(block)), geometry, prior)
        return Trial(
            own.kind, own.domain, len(block), signature, *try_ways(ways, sample, block.labels, block.weights, prior)
        )

    low, high = (len(stand_ins.each) * i // share[1] for i in (share[0], share[0] + 1))
    return [trial(own) for own in stand_ins.each[low:high]]
