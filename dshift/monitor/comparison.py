"""A batch beside the known batches: which those are for each column, and whether it is of the same population."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, cached_property
from dshift.methods.distribution_matching import resample_to_match
from dshift.methods.novelty_detection import KnownBatches
from dshift.methods.pairwise_dependence import Retention
from dshift.monitor import distances
from dshift.monitor.distributions import BatchProfile, Distribution
from dshift.monitor.findings import LARGE_HARM
from dshift.monitor.precedents import LASTING, Precedent
from dshift.monitor.reference import Reference

MIN_KNOWN_BATCHES = 4  # that show how large a sound batch's steps can be
MIN_STEP = 0.1  # in Kolmogorov–Smirnov or total variation distance
MIN_SHIFT = 0.02  # the same, for a column to count as moved where there are no steps to go by
MAX_MOVED_SHARE = 0.15  # of the other columns, for the population to count as the same
KEPT_RETENTION = 0.4  # a column with no more of its dependence has lost that
Counted = Callable[[Precedent], bool]


def is_usual(precedent: Precedent) -> bool:
    """Return whether an earlier batch belongs to the reference for novelty detection."""
    return precedent.is_sound


def is_measured(precedent: Precedent) -> bool:
    """Return whether an earlier batch belongs to the reference, and has labels that measured the model on it."""
    return precedent.is_sound and precedent.is_labeled


@dataclass(frozen=True)
class Comparison:
    """Compares one batch with the source, the target, their domains, and a job's earlier batches.

    Attributes:
        cells: A random sample of the batch, of shape (rows, columns), in the order of `reference.names`.
        reference: What the model keeps to check batches against.
        precedents: The job's earlier batches, oldest first.
    """

    cells: Array
    reference: Reference
    precedents: Sequence[Precedent] = ()

    @cached_property
    def distributions(self) -> list[Distribution]:
        """Each column's distribution in the batch."""
        counts = self.reference.profiler.code_counts
        return [Distribution.of(column, bool(codes)) for column, codes in zip(self.cells.T, counts, strict=True)]

    def known_profiles(self, column: int, is_counted: Counted) -> KnownBatches[BatchProfile]:
        """Return the model's profiles, and those of the counted precedents in which this column was not repaired."""
        name = self.reference.names[column]
        tables = self.reference.tables
        later = [each.record.profile for each in self.precedents if is_counted(each) and name not in each.repaired]
        return KnownBatches([table.whole for table in tables], [table.domains for table in tables], later)

    def known(self, column: int, is_counted: Counted = is_usual) -> KnownBatches[Distribution]:
        """Return a column's distribution in each known batch."""
        return self.known_profiles(column, is_counted).mapped(lambda profile: profile.distributions.get(column))

    def is_latest(self, precedent: Precedent) -> bool:
        """Return whether an earlier batch is among the last few sound ones, which show how the feed is now."""
        sound = [each for each in self.precedents if each.is_sound]
        return any(precedent is each for each in sound[-LASTING:])

    def newest(self, column: int) -> KnownBatches[Distribution]:
        """Return a column's distribution in the model's target, and in the latest sound batches."""
        target = self.reference.tables[-1]
        later = self.known_profiles(column, self.is_latest).later
        known = KnownBatches([target.whole], [target.domains], later)
        return known.mapped(lambda profile: profile.distributions.get(column))

    def nearest(self, column: int) -> Distribution:
        """Return a column's distribution in the known batch that is most like this one."""
        with_values = [known for known in self.known(column) if known.filled_rows]
        source = self.reference.source.whole.distributions[column]
        return min(with_values, key=lambda known: distances.shift(self.distributions[column], known), default=source)

    def retention(self, cells: Array, ignored: Collection[int] = ()) -> dict[int, Retention]:
        """Return the share of its pairwise dependence on the others that each column of these cells has kept.

        Seasonal columns are left out, since a batch has too few dates for them to be any evidence.
        """
        return self.reference.profiler.retention(cells, {*ignored, *self.reference.seasonal})

    @cached_property
    def has_moved(self) -> dict[int, bool]:
        """For each tracked column that is not seasonal, whether it has moved further than it usually does."""
        moved = {}
        for column in self.reference.profiler.tracked.tolist():
            if column not in self.reference.seasonal:
                known = self.known(column)
                floor = MIN_STEP if len(known) >= MIN_KNOWN_BATCHES else MIN_SHIFT
                moved[column] = known.novelty(self.distributions[column], distances.shift, floor) > 0
        return moved

    def have_changed_alone(self, columns: Collection[int]) -> bool:
        """Return whether the batch is of the usual population, going by all its columns but these."""
        moved = [has_moved for column, has_moved in self.has_moved.items() if column not in columns]
        return sum(moved) <= MAX_MOVED_SHARE * len(moved)

    def are_unexplained(self, columns: Collection[int]) -> bool:
        """Return whether these columns have changed alone, and label shift does not explain that either."""
        if not self.have_changed_alone(columns):
            return False
        return not any(self.is_moved_by_label_shift(column) for column in columns)

    def is_slice(self, column: int) -> bool:
        """Return whether a column is constant, and the others have moved as they would if it had selected the rows."""
        if len(self.distributions[column].values) != 1 or self.have_changed_alone([column]):
            return False
        retention = self.retention(self.cells).get(column)
        return retention is not None and retention.share > KEPT_RETENTION

    def retention_under_label_shift(self, column: int) -> float:
        """Return how much of its dependence a column would have kept if only the class prior had changed."""
        cells = self._label_shifted
        retention = None if cells is None else self.retention(cells).get(column)
        return retention.share if retention else 1.0

    def are_others_near(self, column: int) -> bool:
        """Return whether the other columns lie near a known batch, however far apart such batches are."""
        others = [other for other in self.has_moved if other != column]
        far = [distances.shift(self.distributions[other], self.nearest(other)) > MIN_STEP for other in others]
        return sum(far) <= MAX_MOVED_SHARE * len(far)

    @cached_property
    def _label_shifted(self) -> Array | None:
        """The model's source rows at the class prior that best explains the batch, in the shape of `cells`.

        Where one column alone tells the classes apart, label shift moves just that one, as a fault would. There are
        none if that prior would move some column that has not moved. Columns outside the model's sample are zero.
        """
        profiler = self.reference.profiler
        compared = [column for column in profiler.sampled if column not in self.reference.seasonal]
        if profiler.sample is None or profiler.labels is None or not compared:
            return None
        source = profiler.source_rows(compared)
        rows = resample_to_match(source, profiler.labels, self.cells[:, compared], profiler.code_counts[compared])
        shifted = np.zeros((len(rows), self.cells.shape[1]), order="F")
        shifted[:, profiler.sampled] = profiler.sample[rows]
        gaps = [self._shifts_from(shifted, column) for column in compared]
        return None if any(after > before + MIN_SHIFT for before, after in gaps) else shifted

    def is_moved_by_label_shift(self, column: int) -> bool:
        """Return whether another class prior explains most of a column's shift."""
        if self._label_shifted is None or column not in self.reference.profiler.sampled:
            return False
        before, after = self._shifts_from(self._label_shifted, column)
        return before > MIN_SHIFT and distances.MATCH_FACTOR * after < before

    def _shifts_from(self, shifted: Array, column: int) -> tuple[float, float]:
        """Return a column's distance from the source, and from these label-shifted rows."""
        batch = self.distributions[column]
        source = self.reference.source.whole.distributions[column]
        return distances.shift(batch, source), distances.shift(
            batch, Distribution.of(shifted[:, column], batch.is_category)
        )

    def is_off_centre(self, skipped: Collection[int] = ()) -> bool:
        """Return whether an important number's median lies outside the quartiles of every labelled batch."""
        for column in np.flatnonzero(self.reference.reliance >= LARGE_HARM).tolist():
            batch = self.distributions[column]
            if batch.is_category or not batch.filled_rows or column in (*self.reference.seasonal, *skipped):
                continue
            measured = [known for known in self.known(column, is_measured) if known.filled_rows]
            quartiles = [known.quantile(np.array([0.25, 0.75])) for known in measured]
            if quartiles and not np.min(quartiles) <= batch.quantile(0.5) <= np.max(quartiles):
                return True
        return False
