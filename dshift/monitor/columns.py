"""The check of a batch's columns: what is unprecedented in each, and whether another population could explain that.

There is one test, `KnownBatches.novelty`, which is run on each of a few distances. What it finds breaks the batch if no
population explains it, and is otherwise drift. Another population moves many columns, and keeps them consistent with
each other. A fault moves one column, and leaves the rest as they were.
"""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, cached_property
from dshift.errors import quoted_list
from dshift.methods.novelty_detection import KnownBatches
from dshift.monitor import distances
from dshift.monitor.distributions import BatchProfile, Distribution
from dshift.monitor.faults import Fault, FaultNamer, lost_dependence
from dshift.monitor.findings import BREAKS, DRIFTS, LOSSES, Finding, status_of, worst_first
from dshift.monitor.precedents import Precedent
from dshift.monitor.reference import Reference

MIN_KNOWN_BATCHES = 4  # that show how large a sound batch's steps can be
MIN_SHARE = 0.05  # of the rows, that a fault must touch
MIN_STEP = 0.1  # in Kolmogorov–Smirnov or total variation distance
MIN_SHIFT = 0.02  # the same, for another column to count as moved where there are no steps to go by
MAX_MOVED_SHARE = 0.15  # of the other columns, for the population to count as the same
LARGE_HARM = 0.15  # that it takes for a change which drift could also make
HARM_AMID_DRIFT = 0.2  # that it takes for values that no population has, if the population has changed too
HARM_IN_TARGET = 0.5  # that it takes if the model's own target had lost the column too
MOST_OF_A_DOMAIN = 0.75  # a fault in one domain alone must touch this share of it, since there are many to test
MIN_LOST_DEPENDENCE = 0.6
BROKEN_RETENTION = 0.2  # of its dependence, at most, for a column to be broken
BROKEN_STANDARD_ERRORS = 8  # twice those of a measured retention, since rows that come in groups are worth fewer
MAX_UNRELATED_COLUMNS = 3
MIN_SWAP_DISTANCE = 0.3


class Evidence(enum.Enum):
    """What an unprecedented symptom needs besides, in order to be a fault of the feed and not another population."""

    NOTHING = "No population has such values."
    STILL_OR_HISTORY = "Either the other columns are as they were, or many batches have never had it."
    STILL = "The other columns are as they were."
    STILL_AND_HISTORY = "The other columns are as they were, and many batches show how far this one can move."


class Symptom(NamedTuple):
    """A distance to test, the words for what it finds, and what else that needs to break a batch."""

    distance: Callable[[Distribution, Distribution], float]
    describe: Callable[[FaultNamer], Fault]
    needs: Evidence
    floor: float = MIN_SHARE


# Among symptoms that are about as widespread, the first names the fault.
SYMPTOMS = (
    Symptom(distances.missing_values, FaultNamer.blank, Evidence.NOTHING),
    Symptom(distances.unseen_categories, FaultNamer.recoded, Evidence.NOTHING),
    Symptom(distances.new_spike, FaultNamer.stuck, Evidence.NOTHING),
    Symptom(distances.constant, FaultNamer.stuck, Evidence.STILL_OR_HISTORY),
    Symptom(distances.negated, FaultNamer.negated, Evidence.STILL_OR_HISTORY, floor=1 / 2),
    Symptom(distances.rescaled, FaultNamer.moved, Evidence.NOTHING),
    Symptom(distances.extreme_outliers, FaultNamer.moved, Evidence.NOTHING),
    Symptom(distances.collapsed, FaultNamer.moved, Evidence.STILL_OR_HISTORY),
    Symptom(distances.renumbered, FaultNamer.renumbered, Evidence.STILL, floor=MIN_STEP),
    Symptom(distances.spike, FaultNamer.stuck, Evidence.STILL_AND_HISTORY),
    Symptom(distances.out_of_range, FaultNamer.moved, Evidence.STILL_AND_HISTORY, floor=MIN_STEP),
    Symptom(distances.shift, FaultNamer.moved, Evidence.STILL_AND_HISTORY, floor=MIN_STEP),
)
SEASONAL_DISTANCES = (distances.missing_values,)  # that apply to a column which follows the calendar


class _Verdict(NamedTuple):
    """A symptom that a column has, the share of the rows that show it, and the status that it earns."""

    symptom: Symptom
    share: float
    status: str


@dataclass(frozen=True)
class ColumnCheck:
    """Checks the columns of one batch.

    Attributes:
        cells: A random sample of the batch, of shape (rows, columns), in the order of `reference.names`.
        reference: What the model keeps to check batches against.
        categories: The categories of each column. A numeric column has none.
        precedents: The job's earlier batches, oldest first.
        domains: The row indices of each domain of the batch, if it has several.
        has_target_labels: Whether labels have measured the model on its target.
    """

    cells: Array
    reference: Reference
    categories: Sequence[Sequence[str]]
    precedents: Sequence[Precedent] = ()
    domains: Mapping[str, Array] = field(default_factory=dict)
    has_target_labels: bool = False

    @cached_property
    def distributions(self) -> list[Distribution]:
        """Each column's distribution in the batch."""
        counts = self.reference.profiler.code_counts
        return [Distribution.of(column, bool(codes)) for column, codes in zip(self.cells.T, counts, strict=True)]

    def findings(self) -> list[Finding]:
        """Return at most one finding for each column, worst first."""
        found = self._findings_of_columns()
        if self.reference.target and not self.has_target_labels:
            found |= self._losses_in_target(found)
        # A lasting change that labels have accepted breaks no batch. But if they were of repaired rows, so must these be.
        if any(precedent.repaired for precedent in self.precedents):
            accepted = [replace(precedent, repaired=frozenset()) for precedent in self.precedents]
            still_found = replace(self, precedents=accepted)._findings_of_columns()
            for column, finding in found.items():
                if finding.needs_repair and not (column in still_found and still_found[column].needs_repair):
                    found[column] = replace(finding, status="drifted")
        return worst_first(list(found.values()))

    def known(
        self, column: int, is_counted: Callable[[Precedent], bool] = lambda _: True
    ) -> KnownBatches[Distribution]:
        """Return a column's distribution in each known batch, of which the history's must be sound and counted."""
        known = self._known_profiles(column, lambda precedent: precedent.is_sound and is_counted(precedent))
        return known.mapped(lambda profile: profile.distributions.get(column))

    def nearest(self, column: int) -> Distribution:
        """Return a column's distribution in the known batch that is most like this one."""
        with_values = [known for known in self.known(column) if known.filled_rows]
        source = self.reference.source.whole.distributions[column]
        return min(with_values, key=lambda known: distances.shift(self.distributions[column], known), default=source)

    def is_off_centre(self, skipped: Collection[int] = ()) -> bool:
        """Return whether the median of an important number, not `skipped`, is outside every labelled batch's quartiles."""
        for column in np.flatnonzero(self.reference.reliance >= LARGE_HARM).tolist():
            batch = self.distributions[column]
            if batch.is_category or not batch.filled_rows or column in (*self.reference.seasonal, *skipped):
                continue
            quartiles = [known.quantile(np.array([0.25, 0.75])) for known in self._labeled(column) if known.filled_rows]
            if quartiles and not np.min(quartiles) <= batch.quantile(0.5) <= np.max(quartiles):
                return True
        return False

    # The known batches.

    def _known_profiles(self, column: int, is_counted: Callable[[Precedent], bool]) -> KnownBatches[BatchProfile]:
        """Return the model's profiles, and those of the counted precedents that were predicted by this very column."""
        name = self.reference.names[column]
        tables = self.reference.tables
        later = [each.record.profile for each in self.precedents if is_counted(each) and name not in each.repaired]
        return KnownBatches([table.whole for table in tables], [table.domains for table in tables], later)

    def _labeled(self, column: int) -> KnownBatches[Distribution]:
        """Return a column's distribution in the batches that the model was made for, or has been measured on."""
        return self.known(column, lambda precedent: precedent.is_labeled)

    def _usual(self, column: int) -> KnownBatches[Distribution]:
        """Return a column's distribution in the sound batches, and in any whose change comes back every week."""
        known = self._known_profiles(column, lambda precedent: precedent.is_sound or precedent.is_recurring)
        return known.mapped(lambda profile: profile.distributions.get(column))

    @cached_property
    def _has_moved(self) -> dict[int, bool]:
        """For each tracked column that is not seasonal, whether it has moved further than it usually does."""
        moved = {}
        for column in self.reference.profiler.tracked.tolist():
            if column not in self.reference.seasonal:
                known = self.known(column)
                floor = MIN_STEP if len(known) >= MIN_KNOWN_BATCHES else MIN_SHIFT
                moved[column] = known.novelty(self.distributions[column], distances.shift, floor) > 0
        return moved

    def _others_are_still(self, columns: Collection[int]) -> bool:
        """Return whether the batch is of the usual population, going by all its columns but these."""
        moved = [has_moved for column, has_moved in self._has_moved.items() if column not in columns]
        return sum(moved) <= MAX_MOVED_SHARE * len(moved)

    # Each column alone.

    def _findings_of_columns(self) -> dict[int, Finding]:
        """Return the finding of each column that has one, by its index."""
        found = {}
        for column in range(len(self.reference.names)):
            if finding := self._column_finding(column):
                found[column] = finding
        found |= self._swaps(found)
        broken = [column for column, finding in found.items() if finding.status == "broken"]
        return found | self._lost_dependence(broken)

    def _column_finding(self, column: int) -> Finding | None:
        """Return a column's fault in the whole batch or in some domains; or else its drift."""
        verdict = self._worst_symptom(column)
        if in_domains := self._finding_in_domains(column, verdict):
            return in_domains
        if verdict and (verdict.status != "ok" or verdict.share > 1 / 2):
            namer = self._namer(column, self.cells[:, column], self.distributions[column])
            return self._finding(column, verdict.symptom.describe(namer), verdict.share, verdict.status)
        return None

    def _worst_symptom(self, column: int) -> _Verdict | None:
        """Return the symptom of the worst status, and among those the first that is about the most widespread."""
        importance = self.reference.reliance[column]
        # Of a column that the model hardly uses, only a gross fault is worth a note.
        symptoms = [
            symptom
            for symptom in self._symptoms(column)
            if importance >= DRIFTS or symptom.needs in (Evidence.NOTHING, Evidence.STILL_OR_HISTORY)
        ]
        verdicts = self._faults(column, symptoms) or self._drifts(column, symptoms)
        if any(verdict.status == "drifted" for verdict in verdicts):
            verdicts = [verdict for verdict in verdicts if verdict.status == "drifted"]
        most = max((verdict.share for verdict in verdicts), default=0.0)
        return next((verdict for verdict in verdicts if verdict.share >= 0.8 * most), None)

    def _symptoms(self, column: int) -> list[Symptom]:
        """Return the symptoms to test a column for."""
        is_seasonal = column in self.reference.seasonal
        return [symptom for symptom in SYMPTOMS if not is_seasonal or symptom.distance in SEASONAL_DISTANCES]

    def _faults(self, column: int, symptoms: Sequence[Symptom]) -> list[_Verdict]:
        """Return the symptoms that break the batch: they are unprecedented, harmful, and of no other population."""
        importance = self.reference.reliance[column]
        if importance < BREAKS:
            return []
        sound = self.known(column)
        usual = self._usual(column)
        verdicts = []
        for symptom in symptoms:
            known = sound if symptom.needs is Evidence.NOTHING else usual
            share = known.novelty(self.distributions[column], symptom.distance, symptom.floor)
            if share * importance >= BREAKS and share * importance >= self._harm_to_break(column, symptom, len(known)):
                verdicts.append(_Verdict(symptom, share, "broken"))
        return verdicts

    def _harm_to_break(self, column: int, symptom: Symptom, known_count: int) -> float:
        """Return the harm at which an unprecedented symptom breaks the batch. It is infinite if it may be drift."""
        is_still = self._others_are_still([column])
        has_history = known_count >= MIN_KNOWN_BATCHES
        if symptom.needs is Evidence.NOTHING:
            return BREAKS if is_still else HARM_AMID_DRIFT
        has_evidence = {
            Evidence.STILL_OR_HISTORY: is_still or has_history,
            Evidence.STILL: is_still,
            Evidence.STILL_AND_HISTORY: is_still and has_history,
        }
        return LARGE_HARM if has_evidence[symptom.needs] else np.inf

    def _drifts(self, column: int, symptoms: Sequence[Symptom]) -> list[_Verdict]:
        """Return the symptoms that the model has neither been made for, nor been measured on."""
        known = self._labeled(column)
        verdicts = []
        for symptom in symptoms:
            share = known.novelty(self.distributions[column], symptom.distance, symptom.floor)
            harm = share * self.reference.reliance[column]
            is_gross = symptom.needs is not Evidence.STILL_AND_HISTORY
            if harm >= (DRIFTS if is_gross else LARGE_HARM):
                verdicts.append(_Verdict(symptom, share, "drifted"))
            elif share and is_gross:
                verdicts.append(_Verdict(symptom, share, "ok"))
        return verdicts

    def _finding_in_domains(self, column: int, in_whole: _Verdict | None) -> Finding | None:
        """Return a gross fault that only a few of the batch's domains have, and have in most of their rows."""
        importance = self.reference.reliance[column]
        if not self.domains or importance < BREAKS:
            return None
        known = self.known(column)
        symptoms = [symptom for symptom in self._symptoms(column) if symptom.needs is Evidence.NOTHING]
        faulty = {}
        for name, rows in self.domains.items():
            batch = Distribution.of(self.cells[rows, column], bool(self.categories[column]))
            for symptom in symptoms:
                if share := known.novelty(batch, symptom.distance, MOST_OF_A_DOMAIN):
                    faulty[name] = (symptom, share, batch)
                    break
        # What most domains have is either the whole batch's fault, or the way that domains are.
        most = len(self.domains) - 1 if in_whole and in_whole.status == "broken" else len(self.domains) / 2
        if not 0 < len(faulty) <= most:
            return None
        name, (symptom, share, batch) = next(iter(faulty.items()))
        fault = symptom.describe(self._namer(column, self.cells[self.domains[name], column], batch))
        finding = self._finding(column, fault, share, status_of(share * importance))
        return replace(finding, what=f"{finding.what} in {quoted_list(faulty, 5)}", domains=list(faulty))

    def _losses_in_target(self, found: Mapping[int, Finding]) -> dict[int, Finding]:
        """Return the columns that the model's target had lost too. A target explains drift, but not a loss."""
        against_source = replace(self, reference=replace(self.reference, target=None), domains={})
        losses = {}
        for column in np.flatnonzero(self.reference.reliance >= BREAKS).tolist():
            if column in found and found[column].status == "broken":
                continue
            finding = against_source._column_finding(column)
            if finding and finding.status == "broken" and finding.fault in LOSSES:
                status = status_of(finding.harm or 0.0, HARM_IN_TARGET)
                losses[column] = replace(finding, status=status, needs_repair=status == "broken")
        return losses

    # The columns together.

    def _swaps(self, found: Mapping[int, Finding]) -> dict[int, Finding]:
        """Return the findings of any two numbers that have each moved to where the other was, while the rest have not."""
        if not any(finding.status != "ok" for finding in found.values()):
            return {}
        usual = self.reference.tables[-1].whole.distributions
        moved = [column for column, has_moved in self._has_moved.items() if has_moved and not self.categories[column]]
        own = {column: distances.shift(self.distributions[column], usual[column]) for column in moved}
        moved = [column for column in moved if own[column] > MIN_SWAP_DISTANCE]

        def fits(column: int, other: int) -> bool:
            return distances.MATCH_FACTOR * distances.shift(self.distributions[column], usual[other]) < own[column]

        swaps = {}
        for column in moved:
            for other in moved:
                if (
                    other != column
                    and self._others_are_still([column, other])
                    and fits(column, other)
                    and fits(other, column)
                ):
                    fault = Fault("swapped", f"looks swapped with `{self.reference.names[other]}`")
                    finding = self._finding(column, fault, 1.0, status_of(self.reference.reliance[column]))
                    swaps[column] = replace(finding, partner=other)
        return swaps

    def _lost_dependence(self, broken: Sequence[int]) -> dict[int, Finding]:
        """Return the findings of the columns that no longer depend on the others, leaving the `broken` ones aside.

        Such a column takes away some of each partner's dependence too. So the one that has lost most is blamed first,
        and the rest are measured again without it.
        """
        found = {}
        ignored = list(broken)
        for _ in range(MAX_UNRELATED_COLUMNS):
            retention = self.reference.profiler.retention(self.cells, ignored)
            lost = {
                column: measured.expected * (1 - measured.share)
                for column, measured in retention.items()
                if column not in (*ignored, *self.reference.seasonal) and self._is_unrelated(column, measured.share)
            }
            if not lost:
                break
            column = max(lost, key=lost.__getitem__)
            ignored.append(column)
            share, _, standard_errors = retention[column]
            is_clear = share < BROKEN_RETENTION and standard_errors > BROKEN_STANDARD_ERRORS
            breaks = LARGE_HARM if is_clear and self._others_are_still([column]) else np.inf
            fault = lost_dependence(share)
            if self._has_moved[column]:  # which then says more of the cause
                words = self._namer(column, self.cells[:, column], self.distributions[column]).moved()
                fault = Fault(words.kind, f"{words.words}, and the columns that depend on it have not followed")
            found[column] = self._finding(column, fault, 1.0, status_of(self.reference.reliance[column], breaks))
        return found

    def _is_unrelated(self, column: int, retention: float) -> bool:
        """Return whether so small a retention of a column's dependence is unprecedented."""
        profiles = self._known_profiles(column, lambda precedent: precedent.is_sound or precedent.is_recurring)
        known = profiles.mapped(lambda profile: profile.retention.get(column))
        if retention > 1 - MIN_LOST_DEPENDENCE:
            return False
        return not known or known.novelty(retention, lambda batch, usual: usual - batch, 1 / 3) > 0

    def _namer(self, column: int, cells: Array, batch: Distribution) -> FaultNamer:
        """Return what describes these cells of a column."""
        return FaultNamer(
            cells, batch, self.nearest(column), self.categories[column], self.reference.source.summary, column
        )

    def _finding(self, column: int, fault: Fault, share: float, status: str) -> Finding:
        """Return the finding of a fault that touches this share of a column's rows."""
        name = self.reference.names[column]
        importance = float(self.reference.reliance[column])
        outside = min(distances.out_of_range(self.distributions[column], known) for known in self._labeled(column))
        return Finding(
            name=name,
            status=status,
            fault=fault.kind,
            what=f"`{name}` {fault.words}",
            harm=share * importance,
            column=column,
            extrapolates=fault.kind not in LOSSES and outside * importance >= LARGE_HARM,
            needs_repair=status == "broken",
        )
