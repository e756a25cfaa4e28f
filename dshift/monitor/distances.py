"""The distances from a batch's column to the same column in a known batch.

Each is a share of the batch's rows, and is zero where sampling noise could explain it. `shift` sees any change. Each of
the others sees only one kind, so that a column which moves widely in one way is still watched closely in the others.
"""

import numpy as np

from dshift.arrays import Array
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.monitor.distributions import Distribution

ODDS = 3  # the factor by which another population may raise the odds of a value
TAIL = 0.005  # of a column's cells lie beyond each end of its range
FAR_RANGES = 3  # beyond that range, a value is an extreme outlier
NEARLY_ALL = 0.9
RARE_VALUE = 0.01  # of the cells
DOMINANT_VALUE = 0.98  # of the cells. A batch that has only such a value is hardly another
SCALE_FACTOR = 8  # by which a column's spread must change, for it to be in other units
MIN_EXPECTED_ROWS = 8  # that should have had another value, for a constant column to be no chance
MIN_SPREAD_ROWS = 20
MIN_PERMUTED_CODES = 4  # the frequencies of fewer could change places by chance
MIN_EXCHANGED_CODES = 3  # since one category may well overtake another
MIN_EXCHANGED_SHARE = 0.03
MATCH_FACTOR = 4  # by which undoing a change must bring a column nearer, for that change to be the explanation


def excess(share: Array | float, usual: Array | float, rows: int) -> Array:
    """Return the least share of rows that must be faulty for `share` of them to show a symptom.

    This is a mixture proportion. It is zero unless the symptom's odds have grown more than `ODDS` times, by a binomial
    limit of three standard errors.

    Args:
        share: The share of the batch's rows that show the symptom.
        usual: The share that is usual.
        rows: The number of rows over which `share` was measured.
    """
    limit = ODDS * usual / (ODDS * usual + 1 - usual)
    is_significant = share > limit + 3 * np.sqrt(limit * (1 - limit) / rows) + 2 / rows
    return np.where(is_significant, (share - usual) / np.maximum(1 - usual, 1e-12), 0.0)


def shift(batch: Distribution, known: Distribution) -> float:
    """Return the Kolmogorov–Smirnov distance of a number, or the total variation distance of a category, less noise."""
    if not (batch.filled_rows and known.filled_rows):
        return 0.0
    values = np.union1d(batch.values, known.values)
    noise = np.sqrt(1 / batch.filled_rows + 1 / known.filled_rows)
    shares = batch.share_of(values)
    known_shares = known.share_of(values)
    if batch.is_category:
        distance = np.abs(shares - known_shares).sum() / 2
        pooled = np.average([shares, known_shares], axis=0, weights=[batch.filled_rows, known.filled_rows])
        allowance = noise * (1 + np.sqrt(pooled / (2 * np.pi)).sum())  # the sum is the mean under no change
    else:
        gaps = batch.cdf(values) - known.cdf(values)
        distance = max(np.abs(gaps).max(), np.abs(gaps - shares + known_shares).max())
        allowance = 1.36 * noise  # the test's critical value at 5%
    return max(0.0, float(distance - allowance) - batch.tolerance - known.tolerance)


def missing_values(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows that have lost their value."""
    return float(excess(batch.missing, _upper_bound(known.missing, known.rows), batch.rows))


def unseen_categories(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows whose category has become one that the source lacks."""
    if not (batch.is_category and _have_values(batch, known)):
        return 0.0
    usual = _upper_bound(np.maximum(known.share_of(UNSEEN_CODE), known.rare_share), known.filled_rows)
    return float(excess(batch.share_of(UNSEEN_CODE), usual, batch.filled_rows)) * (1 - batch.missing)


def spike_heights(batch: Distribution, known: Distribution) -> Array:
    """Return by how much each of the batch's values is more frequent than another population could make it."""
    usual = known.share_of(batch.values)
    if batch.is_category:
        usual[batch.values == UNSEEN_CODE] = 1  # that is no one value
    else:
        usual = np.maximum(usual, known.rare_share)
    usual = _upper_bound(usual, known.filled_rows)
    return excess(batch.shares, usual, batch.filled_rows) * (1 - usual)


def highest_spike(batch: Distribution, known: Distribution) -> float:
    """Return the value that has gained most, which for a constant column is its only one."""
    return float(batch.values[spike_heights(batch, known).argmax()])


def spike(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows that one value has taken over, as a default does.

    Rows that come in groups make spikes at several values, so the other spikes count against the highest.
    """
    if not _have_values(batch, known):
        return 0.0
    heights = spike_heights(batch, known)
    return max(0.0, float(2 * heights.max() - heights.sum())) * (1 - batch.missing)


def new_spike(batch: Distribution, known: Distribution) -> float:
    """Return the same as `spike`, but only of a number that used to be rare."""
    share = 0.0 if batch.is_category else spike(batch, known)
    return share if share and known.share_of(highest_spike(batch, known)) < RARE_VALUE else 0.0


def constant(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows that have a value, if they all have the same one and did not use to."""
    if len(batch.values) != 1 or not known.filled_rows or (batch.is_category and batch.values[0] == UNSEEN_CODE):
        return 0.0
    usual = max(float(known.share_of(batch.values[0])), 0.0 if known.is_category else known.rare_share)
    is_new = usual < DOMINANT_VALUE and batch.filled_rows * (1 - usual) >= MIN_EXPECTED_ROWS
    return 1 - batch.missing if is_new else 0.0


def usual_range(known: Distribution, margin: float = 0) -> tuple[float, float]:
    """Return the ends of a number's range without its tails, each moved out by `margin` times that range."""
    reach = margin * known.range_between(TAIL)
    return float(known.quantile(TAIL)) - reach, float(known.quantile(1 - TAIL)) + reach


def out_of_range(batch: Distribution, known: Distribution, margin: float = 0) -> float:
    """Return the share of the rows that have left the usual range, by more than `margin` times its width."""
    if batch.is_category or not _have_values(batch, known):
        return 0.0
    low, high = usual_range(known, margin)
    outside = batch.cdf(low) - batch.share_of(low) + 1 - batch.cdf(high)
    return float(excess(outside, _upper_bound(2 * TAIL, known.filled_rows), batch.filled_rows)) * (1 - batch.missing)


def extreme_outliers(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows that lie several ranges beyond the usual range."""
    return out_of_range(batch, known, FAR_RANGES)


def collapsed(batch: Distribution, known: Distribution) -> float:
    """Return 1 if a number still varies, but many times less than it used to, and otherwise 0."""
    if not _have_spreads(batch, known):
        return 0.0
    width = batch.range_between(0.01)
    # The second test spares a column whose width came from a long tail.
    return float(SCALE_FACTOR * width < known.range_between(0.01) and 2 * width < known.range_between(0.1))


def other_scale(batch: Distribution, known: Distribution) -> float:
    """Return 1 if a number's interdecile range is many times larger or smaller than it used to be, and otherwise 0."""
    factor = _scale_factor(batch, known)
    return float(not 1 / SCALE_FACTOR < factor < SCALE_FACTOR)


def other_sign(batch: Distribution, known: Distribution) -> float:
    """Return the share of the rows that have a sign which a number never used to have."""
    if batch.is_category or not _have_values(batch, known):
        return 0.0
    low, high = usual_range(known)
    negative = batch.cdf(0) - batch.share_of(0) if low >= 0 else 0.0
    positive = 1 - batch.cdf(0) if high <= 0 else 0.0
    return float(excess(negative + positive, _upper_bound(TAIL, known.filled_rows), batch.filled_rows))


# These say whether a batch's column looks like a known one after some fault.


def is_rescaled(batch: Distribution, known: Distribution) -> bool:
    """Return whether a number has the known distribution but for a factor, as in other units."""
    return MATCH_FACTOR * shift(batch.scaled(_scale_factor(batch, known)), known) < shift(batch, known)


def is_negated(batch: Distribution, known: Distribution) -> bool:
    """Return whether a number has the known distribution but for its sign."""
    return MATCH_FACTOR * shift(batch.scaled(-1), known) < shift(batch, known)


def is_renumbered(batch: Distribution, known: Distribution) -> bool:
    """Return whether a category has the known codes and the known frequencies, but paired in another way."""
    count = min(len(batch.values), len(known.values))
    if not batch.is_category or count < MIN_PERMUTED_CODES:
        return False
    if not np.array_equal(batch.values[batch.shares > RARE_VALUE], known.values[known.shares > RARE_VALUE]):
        return False
    if np.sum(np.abs(batch.shares - known.share_of(batch.values)) > MIN_EXCHANGED_SHARE) < MIN_EXCHANGED_CODES:
        return False
    by_rank = np.abs(np.sort(batch.shares)[-count:] - np.sort(known.shares)[-count:]).sum() / 2
    return bool(MATCH_FACTOR * by_rank < shift(batch, known))


def has_extreme_outliers(batch: Distribution, known: Distribution) -> bool:
    """Return whether some of a number's values lie far beyond its range, as a sentinel such as -999 does."""
    return extreme_outliers(batch, known) > 0


def is_detached(batch: Distribution, known: Distribution) -> bool:
    """Return whether a minority of a number's rows have left its range, or nearly all have.

    Anything between is a column that has moved as a whole. Its tail grows far faster than its `shift`, which is then
    the fairer measure.
    """
    return not 1 / 2 <= out_of_range(batch, known) <= NEARLY_ALL


def _scale_factor(batch: Distribution, known: Distribution) -> float:
    """Return the factor that would give a number its known interdecile range, or 1 if there is none."""
    if not (_have_spreads(batch, known) and batch.range_between(0.1) and known.range_between(0.1)):
        return 1.0
    return known.range_between(0.1) / batch.range_between(0.1)


def _upper_bound(share: Array | float, rows: int) -> Array:
    """Add one row to a share, so that a symptom which a few known rows lacked is not taken to be impossible."""
    return np.minimum(share + 1 / rows, 1.0)


def _have_values(batch: Distribution, known: Distribution) -> bool:
    """Return whether both columns have some value that is not missing."""
    return bool(batch.filled_rows and known.filled_rows)


def _have_spreads(batch: Distribution, known: Distribution) -> bool:
    """Return whether both columns are numbers whose spreads can be compared."""
    has_rows = min(batch.filled_rows, known.filled_rows) >= MIN_SPREAD_ROWS
    return has_rows and not batch.is_category and len(batch.values) > 2
