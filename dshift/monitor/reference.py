"""What a model keeps to check batches against: its source's and its target's distributions, and some source rows."""

import calendar
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dshift.arrays import Array, cached_property, indices_by_key
from dshift.methods.pairwise_dependence import DependenceTest, Retention
from dshift.monitor.distributions import BatchProfile, Distribution, filled_cells, quantiles_of
from dshift.stored import stored

CLIPPED = 0.025  # of a number's cells at each end, before its mean and spread are taken
SHUFFLED_COLUMNS = 48
# Of the most important columns, so many are profiled in every known batch, and so many are in the sample of the source.
TRACKED_COLUMNS = 128
SAMPLED_COLUMNS = 24
MAX_DOMAIN_DISTRIBUTIONS = 1500  # that are kept of one table, at some 2 kB each
SAMPLED_ROWS = 4000
CALENDAR_WORDS = {
    name.casefold()
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
    for name in names
}
CALENDAR_NAME = re.compile(r"(?<![a-z])(day|(dayof|iso)?(week|month|year)(day)?|dow|[wmy]day|quarter|season)(?![a-z])")
RATE_NAME = re.compile(r"(?<![a-z])(per|last|past)(?![a-z])")  # as in hours_per_week
MONTHS = np.arange(1, 13)
MAX_UNEVENNESS = 3  # how many times its even share of the rows one month or one day may have


def spread_of(ordered: Array) -> tuple[float, float]:
    """Return the winsorised mean and standard deviation of sorted values.

    A column that varies only in its tails is not winsorised.
    """
    low, high = quantiles_of(ordered, np.array([CLIPPED, 1 - CLIPPED]))
    clipped = np.clip(ordered, low, high) if low < high else ordered
    return float(clipped.mean()), float(clipped.std())


@stored("column-summary")
@dataclass(frozen=True)
class Summary:
    """A summary holds descriptive statistics of every column of a table.

    Each array has an entry for each column, which is NaN where the statistic is not known.
    """

    rows: int
    blank: Array  # the share of cells
    varied: Array  # the share of filled cells that differ from the commonest value
    typical: Array  # that value
    mean: Array
    spread: Array
    shares: dict[int, Array]  # of each code among the filled cells, for the columns that are categories

    @classmethod
    def of(cls, cells: Array, code_counts: Array) -> "Summary":
        """Summarise `cells`, of shape (rows, columns).

        `code_counts` has the number of category codes of each column, and zero for a numeric one.
        """
        blank, varied, typical, mean, spread = np.full((5, cells.shape[1]), np.nan)
        shares = {}
        for i, column in enumerate(cells.T):
            filled = filled_cells(column, bool(code_counts[i]))
            blank[i] = 1 - len(filled) / len(column)
            if not len(filled):
                continue
            values, counts = np.unique(filled, return_counts=True)
            varied[i] = 1 - counts.max() / len(filled)
            typical[i] = values[counts.argmax()]
            if code_counts[i]:
                shares[i] = np.bincount(filled.astype(int), minlength=code_counts[i]) / len(filled)
            else:
                mean[i], spread[i] = spread_of(filled)
        return cls(len(cells), blank, varied, typical, mean, spread, shares)


@stored("table-profile")
@dataclass(frozen=True)
class TableProfile:
    """What is kept of a source or a target.

    Attributes:
        summary: The statistics of each column.
        whole: The distribution of each column in all the rows.
        domains: The distributions of the tracked columns in each domain or period, if it has several.
    """

    summary: Summary
    whole: BatchProfile
    domains: tuple[BatchProfile, ...] = ()


@stored("batch-profiler")
@dataclass(frozen=True)
class Profiler:
    """Profiles batches in one model's checked columns.

    Attributes:
        code_counts: How many codes each column can hold, or zero if it is numeric.
        tracked: The indices of the most important columns, in order of importance.
        sample: Random source rows in the first few of those. A model from before format 6 has none.
        labels: The classes of those rows.
    """

    code_counts: Array
    tracked: Array
    sample: Array | None = None
    labels: Array | None = None

    @classmethod
    def for_columns(cls, code_counts: Array, importances: Array) -> "Profiler":
        """Return the profiler that tracks the most important columns, and has no sample yet."""
        return cls(code_counts, np.argsort(-importances, kind="stable")[:TRACKED_COLUMNS])

    def with_sample(self, source: Array, labels: Array) -> "Profiler":
        """Return the profiler with the first of these source rows, which are in a random order, as its sample."""
        sample = source[:SAMPLED_ROWS, self.tracked[:SAMPLED_COLUMNS]]
        return replace(self, sample=sample, labels=labels[: len(sample)])

    def source_rows(self, columns: Sequence[int]) -> Array:
        """Return the sample in some of the `sampled` columns."""
        assert self.sample is not None
        return self.sample[:, [self.sampled.index(column) for column in columns]]

    @property
    def sampled(self) -> list[int]:
        """The index of each column of `sample`."""
        return [] if self.sample is None else self.tracked[: self.sample.shape[1]].tolist()

    @cached_property
    def _dependence_test(self) -> DependenceTest | None:
        """The test of the sampled columns' dependence, which is quicker to fit than to store."""
        if self.sample is None or len(self.sampled) < 2:
            return None
        return DependenceTest.fit(self.sample, self.code_counts[self.sampled])

    def retention(self, cells: Array, ignored: Collection[int] = ()) -> dict[int, Retention]:
        """Return how much dependence each column has kept on all but the `ignored`, where that can be measured."""
        if self._dependence_test is None:
            return {}
        sampled = self.sampled
        positions = [position for position, column in enumerate(sampled) if column in ignored]
        measured = self._dependence_test.retention(cells[:, sampled], positions)
        return {column: each for column, each in zip(sampled, measured, strict=True) if each}

    def profile_batch(self, cells: Array, columns: Iterable[int] | None = None) -> BatchProfile:
        """Profile some rows, of shape (rows, checked columns), in these columns or else in the tracked ones."""
        distributions = {
            column: Distribution.of(cells[:, column], bool(self.code_counts[column]))
            for column in (self.tracked.tolist() if columns is None else columns)
        }
        retention = {column: each.share for column, each in self.retention(cells).items()}
        return BatchProfile.pack(len(cells), distributions, retention)

    def profile_table(self, cells: Array, domains: Sequence[Array]) -> TableProfile:
        """Profile a table, given some of its rows and some rows of each of its domains."""
        columns = self.tracked[: MAX_DOMAIN_DISTRIBUTIONS // max(len(domains), 1)].tolist()
        of_domains = tuple(self.profile_batch(domain, columns) for domain in domains) if len(domains) > 1 else ()
        whole = self.profile_batch(cells, range(cells.shape[1]))
        distributions = dict(whole.distributions)
        for column in columns if of_domains else ():
            if self.code_counts[column]:
                new_share = _largest_own_share([profile.distributions[column] for profile in of_domains])
                distributions[column] = replace(distributions[column], rare_share=new_share)
        whole = BatchProfile.pack(whole.rows, distributions, whole.retention)
        return TableProfile(Summary.of(cells, self.code_counts), whole, of_domains)


def _largest_own_share(domains: Sequence[Distribution]) -> float:
    """Return the largest share of a domain's rows whose category no other has, as a new domain's would be unseen."""
    codes, holders = np.unique(np.concatenate([domain.values for domain in domains]), return_counts=True)
    return max(float(domain.shares[np.isin(domain.values, codes[holders == 1])].sum()) for domain in domains)


@stored("monitoring-reference")
@dataclass(frozen=True)
class Reference:
    """All that a model keeps about its source and its target in order to check batches.

    Attributes:
        names: The checked features.
        profiler: What profiles a batch in those.
        source: The source's profile.
        target: The target's, if there was one. An updated model's target is its newest batches.
        reliance: Each feature's permutation importance, as a share of the largest.
        calendar: The features that follow the order of the rows, or are for another reason free to move.
        repeats: The largest share of repeated rows in a domain, the domains' usual size, and the rows looked at.
        domains: The share of each domain that a batch is expected to hold.
        words: For each text that is read by its words alone, their hashes and the least share of them that is usual.
    """

    names: tuple[str, ...]
    profiler: Profiler
    source: TableProfile
    target: TableProfile | None
    reliance: Array
    calendar: tuple[str, ...] = ()
    repeats: tuple[float, int, int] | None = None
    domains: dict[str, float] = field(default_factory=dict)
    words: dict[str, tuple[Array, float]] = field(default_factory=dict)

    @property
    def tables(self) -> list[TableProfile]:
        """The source's profile, and then the target's if there is one."""
        return [self.source, *filter(None, [self.target])]

    @cached_property
    def seasonal(self) -> frozenset[int]:
        """The indices of the columns in which a sound batch may have any values, or only one."""
        distributions = self.source.whole.distributions
        return frozenset(
            column
            for column, name in enumerate(self.names)
            if name in self.calendar or _is_part_of_a_date(name, distributions[column])
        )


def _is_part_of_a_date(name: str, column: Distribution) -> bool:
    """Return whether a column has evenly used whole values, and either such a name as `week` or the values 1 to 12."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    is_months = not column.is_category and np.array_equal(column.values, MONTHS)
    is_named = CALENDAR_NAME.search(words) and not RATE_NAME.search(words)
    if not (column.filled_rows and (is_months or is_named)):
        return False
    return bool(np.all(column.values % 1 == 0) and column.shares.max() * len(column.values) <= MAX_UNEVENNESS)


def follows_the_calendar(column: Array, categories: Sequence[str]) -> bool:
    """Return whether a column names months or weekdays, or stays constant for long runs of rows.

    The column's values must be in time order.
    """
    if categories and set(categories) <= CALENDAR_WORDS:
        return True
    shares = np.unique(column := np.nan_to_num(column), return_counts=True)[1] / len(column)
    return bool(np.mean(column[1:] != column[:-1]) < (1 - shares @ shares) / 10)


def worth_shuffling(cells: Array, labels: Array) -> Array:
    """Return the indices of the columns whose permutation importance is worth measuring.

    In a wide table, these are the columns whose standardised means differ most between classes.
    """
    cells = np.nan_to_num(cells)
    centred = (cells - cells.mean(axis=0)) / (cells.std(axis=0) + 1e-12)
    between = sum(len(rows) * centred[rows].mean(axis=0) ** 2 for rows in indices_by_key(labels))
    return np.sort(np.argsort(-between, kind="stable")[:SHUFFLED_COLUMNS])
