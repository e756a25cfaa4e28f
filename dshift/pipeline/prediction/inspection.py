"""The faults of a sample's columns, and their repairs. A later batch and a run's target are inspected alike."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dshift import registry
from dshift.adaptation.track_record import EarlierBatch
from dshift.arrays import Array, cached_property
from dshift.data.features.checked import CHECKED_STATISTICS, checked_values
from dshift.data.features.feature import Feature
from dshift.data.features.rows import RowBlock
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.monitor import batches
from dshift.monitor.columns import ColumnCheck
from dshift.monitor.comparison import Comparison
from dshift.monitor.distances import excess
from dshift.monitor.findings import Finding, status_of, worst_first
from dshift.monitor.held_repairs import still_applying
from dshift.monitor.precedents import BatchRecord, Precedent
from dshift.monitor.reference import Reference, TableProfile
from dshift.monitor.repair_choice import choose_repairs
from dshift.monitor.repairs import Repair, Repairs
from dshift.pipeline.prediction.batch import large_domains
from dshift.settings import fingerprint_of

USUAL_UNFAMILIAR_SHARE = 0.05  # of a sound batch's texts, at most, that have few of the source's words
MAX_CHECKED_TEXTS = 2000
RECORD_FORMAT = 2  # in 1, a batch's columns are envelopes, and it has no sketch of its rows


@dataclass(frozen=True)
class Inspection:
    """Inspects a sample of a batch against one model.

    Attributes:
        schema: The model's schema, which read the sample.
        reference: What the model keeps of its source and its target.
        block: The sample.
        has_target_labels: Whether labels have measured the model on its target, which then counts as sound.
        domain_names: The name of each of the sample's domains, by its key.
        missing: The columns that the table lacks, which were read as missing values.
        exempt: The columns whose faults are passed over.
        earlier: The job's earlier batches, oldest first.
    """

    schema: Schema
    reference: Reference
    block: RowBlock
    has_target_labels: bool = False
    domain_names: Mapping[int, str] = field(default_factory=dict)
    missing: Collection[str] = ()
    exempt: Collection[str] = ()
    earlier: Sequence[EarlierBatch] = ()

    @cached_property
    def features(self) -> list[Feature]:
        """The checked features."""
        return [self.schema.by_name[name] for name in self.reference.names]

    @cached_property
    def cells(self) -> Array:
        """The sample as one number for each row and checked feature."""
        rows_for = partial(self.schema.take_inputs, self.block.numbers, self.block.texts)
        return checked_values(self.schema, self.reference.names, rows_for, len(self.block))

    @cached_property
    def precedents(self) -> list[Precedent]:
        """The earlier batches, in this model's columns."""
        precedents = []
        for batch in self.earlier:
            record = records.from_bytes(batch.content, "A batch's summary in the history")["precedent"]
            precedents.append(
                Precedent(
                    record=record.for_columns(self._encoding_keys),
                    date=batch.date,
                    is_of_today=batch.is_of_today,
                    is_sound=batch.is_sound,
                    is_labeled=batch.is_labeled,
                    repaired=frozenset(each.name for each in self.features if each.column in batch.repaired),
                )
            )
        return precedents

    @cached_property
    def comparison(self) -> Comparison:
        """The sample beside the known batches."""
        return Comparison(self.cells, self.reference, self.precedents)

    @cached_property
    def findings(self) -> list[Finding]:
        """The finding of each feature that has one, worst first. Each names the user's column."""
        rows_by_domain = {}
        keys = self.block.domains
        if keys is not None and len(self.domain_names) > 1:
            rows_by_domain = {self.domain_names[keys[rows[0]]]: rows for rows in large_domains(self.block)}
        categories = [feature.categories for feature in self.features]
        check = ColumnCheck(self.comparison, categories, rows_by_domain, self.has_target_labels)
        findings = []
        for finding in check.findings():
            findings.append(_as_column_finding(finding, self.schema.by_name[finding.name], self.missing))
        if not self.has_target_labels:
            findings += self._unfamiliar_text_findings()
        return worst_first([finding for finding in findings if finding.name not in self.exempt])

    def repairs(self, held: Repairs) -> Repairs:
        """Return the repairs for this batch: those that a model has `held` so far if they still apply, and new ones."""
        kept = Repairs(tuple(self._still_applying(held).values()))
        return choose_repairs(self.comparison, self.findings, self._positions, kept)

    def findings_under(self, repairs: Repairs, are_its_own: bool = False) -> list[Finding]:
        """Return the findings as they bear on the predictions of a model that has these repairs.

        What a repair still applies to does no more harm. A repair that undoes a fault which has gone does instead.
        Repairs that `are_its_own` were chosen for this very batch, and so all apply.
        """
        if not repairs:
            return self.findings
        columns = {self.reference.names.index(repair.feature): repair for repair in repairs.columns}
        kept = columns if are_its_own else self._still_applying(repairs)
        findings = []
        for finding in self.findings:
            findings.append(
                replace(finding, needs_repair=False, extrapolates=False) if finding.column in kept else finding
            )
        for column, repair in columns.items():
            if column not in kept and not any(finding.column == column for finding in findings if finding.needs_repair):
                name = self.features[column].column
                what = f"`{name}` no longer has the fault that this model repairs"
                harm = float(self.reference.reliance[column])
                findings.append(Finding(name, "drifted", "reverted", what, harm, needs_repair=repair.undo is not None))
        return worst_first(findings)

    def profile(self) -> TableProfile:
        """Profile the sample and its domains, as a model's target."""
        return self.reference.profiler.profile_table(
            self.cells, [self.cells[rows] for rows in large_domains(self.block)]
        )

    def stored_record(self, row_hashes: Array) -> bytes:
        """Return what a history keeps of the batch, given the hashes of a sample of its rows."""
        profile = self.reference.profiler.profile_batch(self.cells)
        keys = tuple(self._encoding_keys[column] for column in profile.columns)
        sketch = batches.row_sketch(row_hashes)
        overlap = batches.largest_overlap(sketch, self.precedents)
        record = BatchRecord(
            keys, profile, sketch, overlap.new_share if overlap else None, batches.repeated_share(row_hashes)
        )
        return records.to_bytes({"format": RECORD_FORMAT, "precedent": record})

    @cached_property
    def _encoding_keys(self) -> list[str]:
        """For each feature, a hash that two models share only if they give its values the same codes."""
        return [fingerprint_of(feature.name, feature.kind, feature.categories) for feature in self.features]

    @cached_property
    def _positions(self) -> dict[int, int]:
        """The position in the model's matrix of each feature that is one number or one category, by its index."""
        return {
            column: int(self.schema.column_indices[feature.name][0])
            for column, feature in enumerate(self.features)
            if feature.kind in ("number", "code")
        }

    def _still_applying(self, repairs: Repairs) -> dict[int, Repair]:
        """Return the repairs that suit this batch too, by the index of their feature."""
        return still_applying(repairs, self.comparison, self._positions) if repairs else {}

    def _unfamiliar_text_findings(self) -> list[Finding]:
        """Return a finding for each column of text in which too many rows are mostly out of the source's vocabulary."""
        findings = []
        for name, (word_hashes, min_known_share) in self.reference.words.items():
            texts = self.block.texts[name][:MAX_CHECKED_TEXTS]
            unfamiliar_share = registry.ngrams.is_unfamiliar(texts, word_hashes, min_known_share).mean()
            if faulty_share := float(excess(unfamiliar_share, USUAL_UNFAMILIAR_SHARE, len(texts))):
                harm = faulty_share * float(self.reference.reliance[self.reference.names.index(name)])
                what = f"`{name}` has few of the source's words in {unfamiliar_share:.0%} of rows"
                status = status_of(harm)
                findings.append(Finding(name, status, "recoded", what, harm, needs_repair=status == "broken"))
        return findings


def _as_column_finding(finding: Finding, feature: Feature, missing: Collection[str]) -> Finding:
    """Reword a feature's finding to name the user's column, and of a text or a picture, the number that was checked."""
    missing_inputs = [name for name in feature.inputs if name in missing]
    if missing_inputs:
        name = missing_inputs[0]
        return replace(finding, name=name, fault="missing", what=f"`{name}` is missing", domains=())
    what = finding.what
    if feature.kind in CHECKED_STATISTICS:
        subject = f"`{feature.column}`"
        if finding.fault != "blank":
            subject += f"'s {CHECKED_STATISTICS[feature.kind]}"
        what = subject + what.removeprefix(f"`{feature.name}`")
    return replace(finding, name=feature.column, what=what)
