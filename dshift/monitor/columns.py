"""The check of a batch's columns: what is unprecedented in each, and whether another population could explain that.

There is one test, `KnownBatches.novelty`, which is run on each of a few distances. What it finds breaks the batch if no
population explains it, and is otherwise drift. Another population moves many columns, and keeps them consistent with
each other. A fault moves one column, and leaves the rest as they were.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.errors import quoted_list
from dshift.methods.novelty_detection import MARGIN
from dshift.monitor import distances
from dshift.monitor.comparison import (
    MIN_KNOWN_BATCHES,
    MIN_STEP,
    Comparison,
    is_measured,
)
from dshift.monitor.dependence import DependenceCheck
from dshift.monitor.distributions import Distribution
from dshift.monitor.faults import Fault, FaultNamer, column_finding
from dshift.monitor.findings import BREAKS, DRIFTS, LOSSES, Finding, status_of, worst_first
from dshift.monitor.symptoms import NEGATED, RESCALED, SEASONAL_SYMPTOMS, SYMPTOMS, Evidence, Symptom

HARM_AMID_DRIFT = 0.2  # that it takes to break a batch whose population has changed too
HARM_IN_TARGET = 0.5  # that it takes if the model's own target had lost the column too
MOST_OF_A_DOMAIN = 0.75  # a fault in one domain alone must touch this share of it, since there are many to test
MIN_SWAP_DISTANCE = 0.3


class _Verdict(NamedTuple):
    """A symptom that a column has, the share of the rows that show it, and the status that it earns."""

    symptom: Symptom
    share: float
    status: str


@dataclass(frozen=True)
class ColumnCheck:
    """Finds the faults and the drift of one batch's columns.

    Attributes:
        batch: The batch beside the known ones.
        categories: The categories of each column. A numeric column has none.
        domains: The row indices of each domain of the batch, if it has several.
        has_target_labels: Whether labels have measured the model on its target.
    """

    batch: Comparison
    categories: Sequence[Sequence[str]]
    domains: Mapping[str, Array] = field(default_factory=dict)
    has_target_labels: bool = False

    def findings(self) -> list[Finding]:
        """Return at most one finding for each column, worst first."""
        found = self._findings_by_column()
        if self.batch.reference.target and not self.has_target_labels:
            found |= self._losses_in_target(found)
        return worst_first(list(self._with_accepted_repairs(found).values()))

    def _findings_by_column(self) -> dict[int, Finding]:
        """Return the finding of each column that has one, by its index."""
        found = {}
        for column in range(len(self.categories)):
            if finding := self._column_finding(column):
                found[column] = finding
        found |= self._swaps(found)
        return found | DependenceCheck(self.batch, self._namer).findings(found)

    def _losses_in_target(self, found: Mapping[int, Finding]) -> dict[int, Finding]:
        """Return the columns that the model's target had lost too. A target explains drift, but not a loss."""
        source_alone = replace(self.batch.reference, target=None)
        against_source = replace(self, batch=replace(self.batch, reference=source_alone), domains={})
        losses = {}
        for column in np.flatnonzero(source_alone.reliance >= BREAKS).tolist():
            finding = None if column in found and found[column].needs_repair else against_source._column_finding(column)
            if finding and finding.needs_repair and finding.fault in LOSSES and not finding.may_be_drift:
                status = status_of(finding.harm or 0.0, HARM_IN_TARGET)
                losses[column] = replace(finding, status=status, needs_repair=status == "broken")
        return losses

    def _with_accepted_repairs(self, found: dict[int, Finding]) -> dict[int, Finding]:
        """Make drift of a lasting fault whose repair labels have shown to work. It still needs that repair."""
        precedents = self.batch.precedents
        if not any(precedent.repaired for precedent in precedents):
            return found
        accepted = [replace(precedent, repaired=frozenset()) for precedent in precedents]
        still_found = replace(self, batch=replace(self.batch, precedents=accepted))._findings_by_column()
        still_broken = {column for column, finding in still_found.items() if finding.needs_repair}
        for column, finding in found.items():
            was_repaired = any(finding.name in each.repaired for each in precedents if each.is_sound)
            if finding.needs_repair and was_repaired and column not in still_broken:
                found[column] = replace(finding, status="drifted")
        return found

    # Each column alone.

    def _column_finding(self, column: int) -> Finding | None:
        """Return a column's fault in the whole batch or in some domains; or else its drift."""
        verdicts = self._faults(column) or self._drifts(column)
        verdicts = [verdict for verdict in verdicts if verdict.status != "ok"] or verdicts
        most = max((verdict.share for verdict in verdicts), default=0.0)
        verdict = next((verdict for verdict in verdicts if verdict.share >= 0.8 * most), None)
        if in_domains := self._finding_in_domains(column, is_broken=bool(verdict and verdict.status == "broken")):
            return in_domains
        if verdict is None:
            return None
        namer = self._namer(column)
        fault = verdict.symptom.describe(namer)
        shift = distances.shift(namer.batch, namer.known)
        if fault.kind == "stuck" and MARGIN * verdict.share < shift:  # a frequent value has moved with all the rest
            fault = namer.moved()
            verdict = verdict._replace(share=shift)
        elif fault.kind == "stuck" and verdict.status == "drifted" and not verdict.symptom.is_gross:
            fault = namer.more_frequent()
        finding = column_finding(self.batch, column, fault, verdict.share, verdict.status)
        if verdict.status == "drifted" and not verdict.symptom.is_gross and self.batch.is_moved_by_label_shift(column):
            finding = replace(finding, what=f"{finding.what}, as under label shift", is_label_shift=True)
        return replace(finding, may_be_drift=not any(each.symptom.is_gross for each in verdicts))

    def _symptoms(self, column: int) -> Sequence[Symptom]:
        """Return the symptoms to test a column for."""
        return SEASONAL_SYMPTOMS if column in self.batch.reference.seasonal else SYMPTOMS

    def _faults(self, column: int) -> list[_Verdict]:
        """Return the symptoms that break the batch: they are unprecedented, harmful, and of no other population."""
        importance = self.batch.reference.reliance[column]
        if importance < BREAKS or self.batch.is_slice(column):
            return []
        known = self.batch.known(column)
        verdicts = []
        for symptom in self._symptoms(column):
            # A model that has learned a new unit from labels no longer knows the old one.
            is_by_newest = self.has_target_labels and symptom in (NEGATED, RESCALED)
            share = symptom.share(
                self.batch.distributions[column], self.batch.newest(column) if is_by_newest else known
            )
            harm = share * importance
            if harm >= BREAKS and harm >= self._harm_to_break(column, symptom, len(known)):
                verdicts.append(_Verdict(symptom, share, "broken"))
        return verdicts

    def _harm_to_break(self, column: int, symptom: Symptom, known_count: int) -> float:
        """Return the harm at which an unprecedented symptom breaks the batch. It is infinite if it may be drift."""
        # A column that leaks the label, and is not filled in yet, would pass for label shift.
        is_alone = self.batch.have_changed_alone([column]) if symptom.is_gross else self.batch.are_unexplained([column])
        has_history = known_count >= MIN_KNOWN_BATCHES
        if symptom.needs is Evidence.NOTHING:
            return BREAKS if is_alone else HARM_AMID_DRIFT
        has_evidence = {
            Evidence.ALONE_OR_HISTORY: is_alone or has_history,
            Evidence.ALONE: is_alone,
            Evidence.ALONE_AND_HISTORY: is_alone and has_history,
        }
        return symptom.breaks if has_evidence[symptom.needs] else np.inf

    def _drifts(self, column: int) -> list[_Verdict]:
        """Return the symptoms that the model has neither been made for, nor been measured on.

        In a column that it hardly uses, only a gross one in most of the rows is worth a note, with the status "ok".
        """
        importance = self.batch.reference.reliance[column]
        known = self.batch.known(column, is_measured)
        verdicts = []
        for symptom in self._symptoms(column):
            least_harm = DRIFTS if symptom.is_gross else MIN_STEP
            if symptom.is_gross or importance >= least_harm:
                share = symptom.share(self.batch.distributions[column], known)
                if share * importance >= least_harm:
                    verdicts.append(_Verdict(symptom, share, "drifted"))
                elif symptom.is_gross and share > 1 / 2:
                    verdicts.append(_Verdict(symptom, share, "ok"))
        return verdicts

    def _finding_in_domains(self, column: int, is_broken: bool) -> Finding | None:
        """Return a gross fault in most of the rows of only some domains. `is_broken` is of the whole batch."""
        importance = self.batch.reference.reliance[column]
        if not self.domains or importance < BREAKS:
            return None
        known = self.batch.known(column)
        symptoms = [symptom for symptom in self._symptoms(column) if symptom.needs is Evidence.NOTHING]
        faulty = {}
        for name, rows in self.domains.items():
            domain = Distribution.of(self.batch.cells[rows, column], bool(self.categories[column]))
            for symptom in symptoms:
                if share := symptom._replace(floor=MOST_OF_A_DOMAIN).share(domain, known):
                    faulty[name] = _Verdict(symptom, share, status_of(share * importance))
                    break
        # What most domains have is either the whole batch's fault, or the way that domains are.
        if not 0 < len(faulty) <= (len(self.domains) - 1 if is_broken else len(self.domains) / 2):
            return None
        name, verdict = next(iter(faulty.items()))
        fault = verdict.symptom.describe(self._namer(column, self.domains[name]))
        finding = column_finding(self.batch, column, fault, verdict.share, verdict.status)
        return replace(finding, what=f"{finding.what} in {quoted_list(faulty, 5)}", domains=list(faulty))

    # Two columns together.

    def _swaps(self, found: Mapping[int, Finding]) -> dict[int, Finding]:
        """Return the findings of any two numbers that have each moved to where the other was, and have alone."""
        if all(finding.status == "ok" for finding in found.values()):
            return {}
        reference = self.batch.reference
        usual = reference.tables[-1].whole.distributions

        def distance(column: int, other: int) -> float:
            return distances.shift(self.batch.distributions[column], usual[other])

        def has_taken_place(column: int, other: int) -> bool:
            own = distance(column, column)
            return own > max(MIN_SWAP_DISTANCE, distances.MATCH_FACTOR * distance(column, other))

        moved = [
            column for column, has_moved in self.batch.has_moved.items() if has_moved and not self.categories[column]
        ]
        swaps = {}
        for pair in itertools.combinations(moved, 2):
            if self.batch.are_unexplained(pair) and has_taken_place(*pair) and has_taken_place(*pair[::-1]):
                for column, other in (pair, pair[::-1]):
                    fault = Fault("swapped", f"looks swapped with `{reference.names[other]}`")
                    finding = column_finding(self.batch, column, fault, 1.0, status_of(reference.reliance[column]))
                    swaps[column] = replace(
                        finding, partner=other, may_be_drift=found.get(column, finding).may_be_drift
                    )
        return swaps

    def _namer(self, column: int, rows: Array | slice = slice(None)) -> FaultNamer:
        """Return what describes a column in these rows."""
        summary = self.batch.reference.tables[-1 if self.has_target_labels else 0].summary
        return FaultNamer(
            self.batch.cells[rows, column], self.batch.nearest(column), self.categories[column], summary, column
        )
