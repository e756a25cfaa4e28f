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
from dshift.monitor.comparison import KEPT_RETENTION, MIN_STEP, Comparison
from dshift.monitor.distributions import RARE_SHARE, Distribution
from dshift.monitor.findings import LOSSES, Finding
from dshift.monitor.repairs import DRAW_STREAM, Avoidance, FaultyCells, Renumbering, Repair, Repairs, Rescaling

MIN_UNDO_ROWS = 30  # with fewer, any candidate would seem to cover
SHIFT_SLACK = 0.02  # by which a simpler undoing may fit worse than the best
FITTED_LEVELS = np.arange(2, 99, 2) / 100
SNAP_SHARE = 0.02  # of a column's usual range
SIMULATED_ROWS = 1000
MIN_LOG_LIKELIHOOD_GAP = 10  # between a code's best reading and the next, for it to be trusted
MAX_GENUINE_SHARE = 0.95
MAX_OUTLIER_SHARE = 0.75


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
    repairs = {batch.reference.names.index(repair.feature): repair for repair in held.columns}
    by_column = {finding.column: finding for finding in findings if finding.column is not None}
    if not any(finding.needs_repair for finding in by_column.values()):
        return held

    # A gross fault of a minor column breaks no batch, but is no evidence for a repair. Another unit is undone.
    bad = {*repairs, *(column for column, each in by_column.items() if each.needs_repair or not each.may_be_drift)}
    for column, finding in by_column.items():
        is_in_other_units = finding.fault == "rescaled" and not finding.may_be_drift
        if column in positions and (finding.needs_repair or is_in_other_units):
            chooser = _Chooser(batch, column, finding, bad, positions)
            if repair := chooser.extended(repairs[column]) if column in repairs else chooser.repair():
                repairs[column] = repair
    return Repairs(tuple(repairs.values()))


@dataclass(frozen=True)
class _Chooser:
    """Chooses the repair of one `column`. The `bad` columns, of which it is one, are no evidence for it."""

    batch: Comparison
    column: int
    finding: Finding
    bad: Collection[int]
    positions: Mapping[int, int]

    def repair(self) -> Repair | None:
        """Return the first candidate that covers the batch, in order of source loss; or None to leave the column."""
        position = self.positions[self.column]
        finding = self.finding
        may_be_drift = finding.may_be_drift and self._keeps_its_dependence(self._cells)
        repair = Repair(
            self.batch.reference.names[self.column], finding.fault, position, position, may_be_drift=may_be_drift
        )
        if may_be_drift and not self._may_repair_a_step():
            return None
        if finding.partner is not None:
            if finding.partner not in self.positions:  # it is a text's length
                return self._avoiding(repair, FaultyCells(), self._cells)
            return replace(repair, origin=self.positions[finding.partner], undo=Rescaling())
        if self._distribution.is_category:
            return self._repair_category(repair)
        return self._repair_number(repair)

    def extended(self, held: Repair) -> Repair:
        """Return a repair that a model holds, with any missing values that have come since avoided too."""
        is_new_loss = self.finding.fault in ("blank", "missing") and held.avoidance is None
        return self._avoiding(held, self._lost_cells(), self._cells) if is_new_loss else held

    def _may_repair_a_step(self) -> bool:
        """Return whether to repair a change that may be real, since no lost dependence shows that it is not.

        If a whole column has really moved, any repair ruins its predictions. So it is left unless its values have
        only changed places, or some of them are at fault, or hardly any lies within a known range.
        """
        if self.batch.reference.profiler.sample is None:  # so nothing has told it from label shift
            return False
        if self.finding.fault in ("swapped", "renumbered", "stuck"):
            return True
        return self._outside_share() > distances.NEARLY_ALL or self._sound_range() is not None

    def _repair_category(self, repair: Repair) -> Repair:
        """Return the repair of a category."""
        if self.finding.fault in LOSSES:
            return self._avoiding(repair, self._lost_cells(), self._cells)
        if len(self._cells) >= MIN_UNDO_ROWS:
            renumbering = self._renumbering()
            unsure = FaultyCells(values=(UNSEEN_CODE,))
            if self._covers(self._imputed(renumbering(self._cells), unsure)):
                return self._avoiding(replace(repair, undo=renumbering), unsure, renumbering(self._cells))
        return self._avoiding(repair, FaultyCells(), self._cells)

    def _repair_number(self, repair: Repair) -> Repair:
        """Return the repair of a number. One that has lost some values may be in other units as well."""
        is_blank = self.finding.fault in ("blank", "missing")
        nearest = self.batch.nearest(self.column)
        may_undo = not is_blank or distances.other_scale(self._distribution, nearest)
        rescaling = self._best_rescaling() if may_undo and self._distribution.filled_rows >= MIN_UNDO_ROWS else None
        # A spike may be a frequent value that has moved with all the rest, and is then gone once that is undone.
        if rescaling and not distances.spike(Distribution.of(rescaling(self._cells), is_category=False), nearest):
            repair = replace(repair, undo=rescaling)
            if distances.missing_values(self._distribution, nearest):
                return self._avoiding(repair, FaultyCells(values=(np.nan,)), self._cells)
            return repair
        if self.finding.fault in LOSSES:
            return self._avoiding(repair, self._lost_cells(), self._cells)
        return self._avoiding(repair, self._sound_range() or FaultyCells(), self._cells)

    @property
    def _distribution(self) -> Distribution:
        """The column's distribution in the batch."""
        return self.batch.distributions[self.column]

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

    @property
    def _allowed_shift(self) -> float:
        """How far a repaired column may lie from the nearest known batch."""
        return MIN_STEP + self._drift_of_others + self._newest.tolerance

    def _shift(self, cells: Array) -> float:
        """Return the distance of some values of the column from the nearest known batch."""
        batch = Distribution.of(cells, self._newest.is_category)
        with_values = [known for known in self.batch.known(self.column) if known.filled_rows]
        return min((distances.shift(batch, replace(known, tolerance=0)) for known in with_values), default=0.0)

    def _covers(self, cells: Array) -> bool:
        """Return whether these values have the column's usual distribution and dependence, where its own did not."""
        shift = self._shift(cells)
        before = distances.shift(self._distribution, replace(self._newest, tolerance=0))
        has_helped = 2 * shift <= before or not self._keeps_its_dependence(self._cells)
        return has_helped and shift <= self._allowed_shift and self._keeps_its_dependence(cells)

    def _keeps_its_dependence(self, cells: Array) -> bool:
        """Return whether these values of the column depend on the sound columns as usual, as far as can be told."""
        rows = self.batch.cells.copy(order="K")
        rows[:, self.column] = cells
        others = [each for each in self.bad if each != self.column]
        retention = self.batch.retention(rows, others).get(self.column)
        return retention is None or retention.share > KEPT_RETENTION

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
        """Return the cells that have a value which the column has too much of: none, an unseen one, or a default."""
        batch = self._distribution
        known = self.batch.nearest(self.column)
        shares: dict[float, tuple[float, float]] = {}  # of each such value, in the batch and as a rule
        if self.finding.fault in ("blank", "missing") or distances.missing_values(batch, known):
            shares[MISSING_CODE if batch.is_category else np.nan] = (batch.missing, known.missing)
        filled_values: list[float] = [UNSEEN_CODE] if self.finding.fault == "recoded" else []
        if self.finding.fault == "stuck" or distances.new_spike(batch, known):
            filled_values.append(distances.highest_spike(batch, known))
        for value in filled_values:
            usual = known.share_of(value) * (1 - known.missing) if known.filled_rows else 0.0
            shares[value] = (float(batch.share_of(value)) * (1 - batch.missing), float(usual))

        # If a share f of the rows is faulty, then share = f + (1 - f) * usual.
        share, usual = np.sum(list(shares.values()), axis=0).tolist()
        sound_share = max(0.0, 1 - share) / max(1 - usual, 1e-12)
        genuine_share = 0.0 if self.finding.domains else sound_share * usual / max(share, 1e-12)
        return FaultyCells(values=tuple(map(float, shares)), genuine_share=min(genuine_share, MAX_GENUINE_SHARE))

    def _outside_share(self) -> float:
        """Return the share of the rows that have left the range of the nearest known batch."""
        return distances.out_of_range(self._distribution, self.batch.nearest(self.column))

    def _sound_range(self) -> FaultyCells | None:
        """Return the cells that lie outside the usual range, if doing without those alone covers the batch."""
        if self._distribution.is_category or not self._newest.filled_rows:
            return None
        outliers = FaultyCells(sound_range=distances.usual_range(self.batch.nearest(self.column)))
        is_outside = outliers(self._cells)
        if not (self._outside_share() or self.finding.domains) or is_outside.mean() > MAX_OUTLIER_SHARE:
            return None
        return outliers if self._shift(self._cells[~is_outside]) <= self._allowed_shift else None

    def _imputed(self, cells: Array, faulty: FaultyCells) -> Array:
        """Return the column with a random draw in place of each faulty cell."""
        rows = np.arange(len(cells))
        donors = rows % self._imputer.donors.shape[1]
        drawn = self._imputer.draw(self._bin_proba, hashed_uniform(rows, 0, DRAW_STREAM), donors)
        return np.where(faulty(cells), drawn, cells)

    def _avoiding(self, repair: Repair, faulty: FaultyCells, cells: Array) -> Repair:
        """Return a repair that also does without the `faulty` ones among these cells."""
        predictors = np.array([self.positions[each] for each in self._predictors], int)
        avoidance = Avoidance(faulty, self._imputer, predictors, self._distribution.is_category)
        return replace(repair, avoidance=avoidance, avoided_share=float(faulty(cells).mean()))
