"""A prediction interval from a forecaster's own past misses, by their exponentially weighted mean square.

It is Student's interval, whose degrees of freedom are the weights' effective sample size. A prior miss comes first, so
that a few lucky forecasts cannot make it narrow. It assumes that the next miss is like the recent ones. So an
outlier is winsorised once a few later misses have shown it to be one.
"""

import numpy as np

from dshift.arrays import Array
from dshift.methods.confidence_intervals import CONFIDENCE_LEVEL
from dshift.methods.effective_sample_size import kish_effective_size

DISCOUNT = 0.85  # what a miss counts for, against the next
PRIOR_DEGREES_OF_FREEDOM = 3
LATER_MISSES = 3
MAX_RATIO = 4  # of a miss to the root mean square of those later ones, or to the prior miss


def forecast_half_width(misses: Array, prior_miss: float) -> float:
    """Return the half-width of a 90% Student interval for the next miss.

    Args:
        misses: The differences between the truth and the forecast so far, oldest first.
        prior_miss: The size of miss to expect before there are any.

    Example:
        >>> [round(forecast_half_width(np.full(count, 0.01), prior_miss=0.03), 2) for count in (0, 30)]
        [0.06, 0.02]
    """
    from scipy.special import stdtrit

    squares = np.append(prior_miss, misses) ** 2
    for index in range(1, len(squares) - LATER_MISSES):
        later = squares[index + 1 : index + 1 + LATER_MISSES].mean()
        squares[index] = min(squares[index], MAX_RATIO**2 * max(later, prior_miss**2))
    weights = DISCOUNT ** np.arange(len(squares))[::-1]
    quantile = stdtrit(kish_effective_size(weights) + PRIOR_DEGREES_OF_FREEDOM, (1 + CONFIDENCE_LEVEL) / 2)
    return float(quantile * np.sqrt(np.average(squares, weights=weights)))
