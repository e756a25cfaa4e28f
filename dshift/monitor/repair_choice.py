"""Choosing the repair of each bad column, as the first paper chooses a map: by coverage, and then by source loss.

A candidate **covers** the batch if the source has the values that it leaves, in their usual frequencies and with their
usual dependence on the other columns. Of those that do, the one that loses least on the source is taken. Undoing a
change loses nothing, and doing without some cells loses less than doing without all, which always covers.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from dshift.arrays import Array, cached_property, hashed_uniform
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.learners.examples import MISSING_CODE
from dshift.methods.multiple_imputation import Imputer
from dshift.monitor import distances
from dshift.monitor.comparison import MIN_STEP, Comparison
from dshift.monitor.distributions import RARE_SHARE, Distribution
from dshift.monitor.findings import LOSSES, Finding
from dshift.monitor.repairs import DRAW_STREAM, Avoidance, FaultyCells, Renumbering, Repair, Repairs, Rescaling

MIN_UNDO_ROWS = 30  # with fewer, any candidate would seem to cover
MIN_RETENTION = 0.5
SHIFT_SLACK = 0.02  # by which a simpler undoing may fit worse than the best
FITTED_LEVELS = np.arange(2, 99, 2) / 100
SNAP_SHARE = 0.02  # of a column's usual range
SIMULATED_ROWS = 1000
MIN_LOG_LIKELIHOOD_GAP = 10  # between a code's best reading and the next, for it to be trusted
MAX_GENUINE_SHARE = 0.95


def choose_repairs(
    batch: Comparison, findings: Sequence[Finding], positions: Mapping[int, int], held: Repairs
) -> Repairs:
    """Return the repairs that are `held` already, and one for each other feature that cannot be used as it is.

    Args:
        batch: The batch beside the known ones.
        findings: The findings of its check.
        positions: The position in the model's matrix of each checked feature that is one number or one category.
        held: Repairs that still apply.
    """
    repaired = {batch.reference.names.index(repair.feature) for repair in held.columns}
    bad = {each.column: each for each in findings if each.needs_repair and each.column is not None}
    repairs = list(held.columns)
    for column, finding in bad.items():
        # Without source rows, nothing has told a step from label shift.
        is_unfounded = finding.may_be_drift and batch.reference.profiler.sample is None
        if column in positions and column not in repaired and not is_unfounded:
            repairs.append(_Chooser(batch, column, finding, {*bad, *repaired}, positions).repair())
    return Repairs(tuple(repairs))


def still_applies(repair: Repair, batch: Distribution, source: Distribution) -> bool:
    """Return whether a column has the fault that its repair was made for, or that repair uses none of its values."""
    if repair.avoidance and repair.avoidance.faulty.is_everything:
        return True

    def gap(known: Distribution) -> float:
        return distances.shift(batch, known) + abs(batch.missing - known.missing)

    # A batch that has drifted since is still nearer to the faulty one than to the source, or once undone it is.
    if gap(repair.made_for) <= min(2 * MIN_STEP, gap(source) + SHIFT_SLACK):
        return True
    if not (isinstance(repair.undo, Rescaling) and repair.origin == repair.position):
        return False
    undone = batch.scaled(repair.undo.factor)
    undone = replace(undone, values=undone.values + repair.undo.offset)
    return 2 * distances.shift(undone, source) < distances.shift(batch, source)


@dataclass(frozen=True)
class _Chooser:
    """Chooses the repair of one `column`. The `bad` columns, of which it is one, are no evidence for it."""

    batch: Comparison
    column: int
    finding: Finding
    bad: Collection[int]
    positions: Mapping[int, int]

    def repair(self) -> Repair:
        """Return the first candidate that covers the batch, in order of source loss."""
        position = self.positions[self.column]
        batch = self.batch.distributions[self.column]
        repair = Repair(self.batch.reference.names[self.column], self.finding.fault, position, position, batch)
        repair = replace(repair, may_be_drift=self.finding.may_be_drift and self._keeps_its_dependence(self._cells))
        if self.finding.partner is not None:
            return replace(repair, origin=self.positions[self.finding.partner], undo=Rescaling())

        # A spike may be a frequent value that has moved with all the rest, so undoing is tried even then.
        is_lost = self.finding.fault in LOSSES
        if is_lost and (self.finding.fault != "stuck" or batch.is_category):
            return self._avoiding(repair, self._lost_cells(), self._cells)
        if len(self._cells) >= MIN_UNDO_ROWS:
            if batch.is_category:
                renumbering = self._renumbering()
                unsure = FaultyCells(value=UNSEEN_CODE)
                if self._covers(self._imputed(renumbering(self._cells), unsure)):
                    return self._avoiding(replace(repair, undo=renumbering), unsure, renumbering(self._cells))
            elif rescaling := self._best_rescaling():
                return replace(repair, undo=rescaling)
        if is_lost:
            return self._avoiding(repair, self._lost_cells(), self._cells)
        if not batch.is_category and self._newest.filled_rows:
            outliers = FaultyCells(sound_range=distances.usual_range(self.batch.nearest(self.column)))
            if self._is_partial(outliers) and self._covers(self._imputed(self._cells, outliers)):
                return self._avoiding(repair, outliers, self._cells)
        return self._avoiding(repair, FaultyCells(), self._cells)

    @property
    def _cells(self) -> Array:
        """The column's values in the batch."""
        return self.batch.cells[:, self.column]

    @cached_property
    def _newest(self) -> Distribution:
        """The column's distribution in the latest known batch, which is how the feed was before it broke."""
        return next(iter(self.batch.known(self.column)))

    # Coverage.

    @cached_property
    def _drift_of_others(self) -> float:
        """How far the batch's sound columns have moved, which is how far this one may have moved too."""
        tracked = self.batch.reference.profiler.tracked.tolist()
        others = [each for each in tracked if each not in self.bad and each not in self.batch.reference.seasonal]
        shifts = [distances.shift(self.batch.distributions[each], self.batch.nearest(each)) for each in others]
        return max(shifts, default=0.0)

    def _shift(self, cells: Array) -> float:
        """Return the distance of some values of the column from the nearest known batch."""
        batch = Distribution.of(cells, self._newest.is_category)
        with_values = [known for known in self.batch.known(self.column) if known.filled_rows]
        return min((distances.shift(batch, replace(known, tolerance=0)) for known in with_values), default=0.0)

    def _covers(self, cells: Array) -> bool:
        """Return whether these values have the column's usual distribution and dependence, where its own did not."""
        shift = self._shift(cells)
        has_helped = 2 * shift <= self._shift(self._cells) or not self._keeps_its_dependence(self._cells)
        is_near = shift <= MIN_STEP + self._drift_of_others + self._newest.tolerance
        return has_helped and is_near and self._keeps_its_dependence(cells)

    def _keeps_its_dependence(self, cells: Array) -> bool:
        """Return whether these values of the column depend on the sound columns as usual, as far as can be told."""
        rows = self.batch.cells.copy(order="K")
        rows[:, self.column] = cells
        others = [each for each in self.bad if each != self.column]
        retention = self.batch.reference.profiler.retention(rows, others).get(self.column)
        return retention is None or retention.share >= MIN_RETENTION

    # Undoing.

    def _best_rescaling(self) -> Rescaling | None:
        """Return the simplest affine map that covers the batch and fits about as well as any, if one covers it."""
        if not self._newest.filled_rows:
            return None
        covering = [rescaling for rescaling in self._rescalings() if self._covers(rescaling(self._cells))]
        shifts = [self._shift(rescaling(self._cells)) for rescaling in covering]
        limit = min(shifts, default=0.0) + SHIFT_SLACK + self._drift_of_others + self._newest.tolerance
        return next((rescaling for rescaling, shift in zip(covering, shifts, strict=True) if shift <= limit), None)

    def _rescalings(self) -> Iterator[Rescaling]:
        """Yield affine maps that match the batch's quantiles to the usual ones, those with fewest parameters first."""
        given = self.batch.distributions[self.column].quantile(FITTED_LEVELS)
        usual = self._newest.quantile(FITTED_LEVELS)
        if not (np.ptp(given) and np.ptp(usual)):
            return
        source = self.batch.reference.source.whole.distributions[self.column]
        common = source.values[source.shares > RARE_SHARE] if not source.tolerance else np.zeros(0)
        snapping = Rescaling(common_values=common, snap=SNAP_SHARE * self._newest.range_between(distances.TAIL))

        size = float(np.abs(usual).mean() / np.abs(given).mean())
        spread = float(usual.std() / given.std())
        power_of_ten = 10.0 ** round(np.log10(spread))
        for factor in (power_of_ten, -power_of_ten):
            if factor != 1:
                yield replace(snapping, factor=factor)
        yield replace(snapping, offset=float(np.median(usual - given)))
        yield replace(snapping, factor=size)
        yield replace(snapping, factor=-1.0, offset=float(np.median(usual + given[::-1])))
        yield replace(snapping, factor=spread, offset=float(np.median(usual - spread * given)))

    def _renumbering(self) -> Renumbering:
        """Return the likeliest permutation of the commonest codes, by the Hungarian algorithm.

        The likelihood is the imputer's, so it has both the codes' frequencies and their dependence. A code whose
        reading is in doubt becomes an unseen value.
        """
        donors = self._imputer.donors
        bins = np.flatnonzero((donors[:, 0] == donors[:, -1]) & (donors[:, 0] > UNSEEN_CODE))  # of one value each
        batch = self.batch.distributions[self.column]
        commonest_first = batch.values[np.argsort(-batch.shares, kind="stable")]
        given = commonest_first[commonest_first > UNSEEN_CODE][: len(bins)]
        log_likelihoods = (self._cells == given[:, None]) @ np.log(self._bin_proba[:, bins] + 1e-9)

        rows, assigned = linear_sum_assignment(log_likelihoods, maximize=True)
        exchanged = log_likelihoods[np.ix_(rows, assigned)]
        own = np.diag(exchanged)
        gaps = own[:, None] + own - exchanged - exchanged.T  # the loss from exchanging two codes' readings
        np.fill_diagonal(gaps, np.inf)
        is_sure = gaps.min(axis=1, initial=np.inf) > MIN_LOG_LIKELIHOOD_GAP

        codes = np.full(self.batch.reference.profiler.code_counts[self.column], UNSEEN_CODE)
        codes[MISSING_CODE] = MISSING_CODE
        codes[given[rows[is_sure]].astype(int)] = donors[bins[assigned[is_sure]], 0]
        return Renumbering(codes)

    # Doing without.

    @cached_property
    def _predictors(self) -> list[int]:
        """The sound columns that the model keeps source rows of."""
        reference = self.batch.reference
        if self.column not in reference.profiler.sampled:
            return []
        excluded = {*self.bad, *reference.seasonal}  # a date may lie beyond all of the source's
        return [each for each in reference.profiler.sampled if each in self.positions and each not in excluded]

    @cached_property
    def _imputer(self) -> Imputer:
        """The column's distribution given its predictors. With no source rows of it, that is its marginal one."""
        profiler = self.batch.reference.profiler
        if self.column in profiler.sampled:
            rows = profiler.source_rows([self.column, *self._predictors])
        else:
            source = self.batch.reference.source.whole.distributions[self.column]
            levels = (np.arange(SIMULATED_ROWS) + 0.5) / SIMULATED_ROWS
            missing = MISSING_CODE if source.is_category else np.nan
            rows = (source.quantile(levels) if source.filled_rows else np.full(1, missing))[:, None]
        counts = profiler.code_counts
        return Imputer.fit(rows[:, 0], counts[self.column], rows[:, 1:], counts[self._predictors])

    @cached_property
    def _bin_proba(self) -> Array:
        """The imputer's probabilities for the batch's rows."""
        return self._imputer.bin_proba(self.batch.cells[:, self._predictors])

    def _lost_cells(self) -> FaultyCells:
        """Return the cells that have the value which a blank, stuck or recoded column has too much of."""
        batch = self.batch.distributions[self.column]
        known = self.batch.nearest(self.column)
        if self.finding.fault in ("blank", "missing"):
            value = MISSING_CODE if batch.is_category else np.nan
            share, usual = batch.missing, known.missing
        else:
            value = UNSEEN_CODE if self.finding.fault == "recoded" else distances.highest_spike(batch, known)
            share, usual = float(batch.share_of(value)), float(known.share_of(value))
        # If a share f of the rows is faulty, then share = f + (1 - f) * usual.
        sound_share = (1 - share) / max(1 - usual, 1e-12)
        genuine_share = 0.0 if self.finding.domains else sound_share * usual / max(share, 1e-12)
        return FaultyCells(value=float(value), genuine_share=min(genuine_share, MAX_GENUINE_SHARE))

    def _is_partial(self, faulty: FaultyCells) -> bool:
        """Return whether these cells are a minority, and about as many as the check found at fault."""
        batch = self.batch.distributions[self.column]
        is_out_of_range = distances.out_of_range(batch, self.batch.nearest(self.column)) > 0
        return bool(faulty(self._cells).mean() < 1 / 2 and (is_out_of_range or self.finding.domains))

    def _imputed(self, cells: Array, faulty: FaultyCells) -> Array:
        """Return the column with a random draw in place of each faulty cell."""
        rows = np.arange(len(cells))
        donors = rows % self._imputer.donors.shape[1]
        drawn = self._imputer.draw(self._bin_proba, hashed_uniform(rows, 0, DRAW_STREAM), donors)
        return np.where(faulty(cells), drawn, cells)

    def _avoiding(self, repair: Repair, faulty: FaultyCells, cells: Array) -> Repair:
        """Return a repair that also does without the `faulty` ones among these cells."""
        predictors = np.array([self.positions[each] for each in self._predictors], int)
        avoidance = Avoidance(faulty, self._imputer, predictors)
        return replace(repair, avoidance=avoidance, avoided_share=float(faulty(cells).mean()))
