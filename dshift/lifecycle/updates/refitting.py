"""The tasks of a nightly update: reading labelled rows, refitting the quick maps, and having each candidate predict.

A full `select` cross-validates many candidates, and is too slow for every night. So between selections, a few heads
are refitted once each, in the features and the scaling that the selected model already has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.adaptation.batches import realign_classifier
from dshift.adaptation.classifier import Classifier, subset_of_rows
from dshift.adaptation.pool import RefittedMap
from dshift.arrays import Array, hashed_uniform, indices_by_key
from dshift.candidates.candidate import RowsFor
from dshift.candidates.catalogue import MAX_TREE_CLASSES
from dshift.candidates.encoders import ScalingEncoder
from dshift.candidates.heads import FitOptions, LogisticHead
from dshift.data.features.feature import FIRST_CATEGORY_CODE
from dshift.data.features.labels import UNLABELED, domain_column, read_row_domains, read_row_weights
from dshift.data.features.rows import RowBlock
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Batch, Table
from dshift.learners import boosting
from dshift.learners.examples import Examples
from dshift.methods.moment_matching import MIN_DOMAIN_ROWS
from dshift.monitor.reference import TableProfile
from dshift.pipeline.prediction.inspection import Inspection
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.realign import target_labels_for
from dshift.settings import Settings

BOOSTING_ROUNDS = 200  # at most. They stop early
EARLY_STOPPING_PERIOD = 8  # one row in so many is in the early-stopping set
SAMPLING_STREAM = 40


class MapKind(NamedTuple):
    """How one of an update's candidates is fitted."""

    is_linear: bool
    is_recent: bool  # whether it learns only from the newest batches, and else from all rows
    is_aligned: bool = False

    @property
    def name(self) -> str:
        """Its name in a result."""
        learner = "logits" if self.is_linear else "trees"
        return f"{learner} ({'recent' if self.is_recent else 'all'} rows{', aligned' if self.is_aligned else ''})"


def map_kinds(model: FittedModel, settings: Settings) -> list[MapKind]:
    """Return the maps to refit beside a model's ensemble.

    There are none if the user chose the candidates, or if the model reads texts, pictures or several sets of features.
    """
    geometry = model.classifier.geometry
    features = model.schema.features
    is_automatic = settings.rule == "auto" and settings.has_auto_candidates and settings.max_ensemble_size > 1
    is_plain = not any(each.kind == "text" or (each.kind == "embedding" and each.derived) for each in features)
    unread = set(model.schema.by_name) - set(geometry.inputs) - set(model.monitored.columns if model.monitored else ())
    reads_all = isinstance(geometry.encoders[0], ScalingEncoder) and not unread
    if not (is_automatic and is_plain and reads_all):
        return []
    is_linear = len(model.classes) > MAX_TREE_CLASSES or any(each.kind == "embedding" for each in features)
    kinds = [MapKind(is_linear, is_recent=False), MapKind(is_linear, is_recent=True), MapKind(True, is_recent=True)]
    if settings.adapt != "never" and geometry.source.movable.any():
        kinds.append(MapKind(is_linear, is_recent=False, is_aligned=True))
    return list(dict.fromkeys(kinds))


def code_counts(schema: Schema) -> Array:
    """Return for each column of a compact schema's matrix how many codes it can hold, or zero if it is numeric."""
    counts = [
        FIRST_CATEGORY_CODE + len(feature.categories) if feature.kind == "code" else 0
        for feature in schema.features
        for _ in feature.mean
    ]
    return np.array(counts, int)


class LateRows(NamedTuple):
    """Some rows of the late labels: their sorted indices among all of those, their batches and their weights."""

    indices: Array
    batches: Array
    weights: Array


class Forecast(NamedTuple):
    """What the candidates predict for some labelled rows.

    Attributes:
        proba: Of shape (2, candidates, rows, classes): as the model stands, and realigned to each row's batch.
        supported: Whether each row lies near the selected model's source.
    """

    proba: Array
    supported: Array


class Description(NamedTuple):
    """What the newest batches hold.

    Attributes:
        profile: The distributions of their columns, against which later batches are checked.
        domains: The keys of their domains.
        has_new_categories: Whether an important column has many values that the model has no code for.
    """

    profile: TableProfile
    domains: tuple[int, ...]
    has_new_categories: bool


@dataclass(frozen=True)
class RefitTasks:
    """The tasks, as methods. `model` is the one whose selected ensemble the maps are to join."""

    model: ModelOnStorage
    settings: Settings

    def read_late(self, table: Table, rows: Array, offset: int, file: Location) -> None:
        """Save the rows at these sorted positions of a table of late labels, which starts at the index `offset`."""
        blocks = self._read(table, (int(rows[0]), int(rows[-1]) + 1), partial(np.isin, test_elements=rows), offset)
        file.write(records.pack([replace(block, positions=block.positions + offset) for block in blocks]))

    def read_source(self, table: Table, span: tuple[int, int], rate: float, offset: int, file: Location) -> None:
        """Save a Bernoulli sample of a span of one of the source's tables."""
        blocks = self._read(table, span, lambda rows: hashed_uniform(rows, 0, SAMPLING_STREAM) < rate, offset)
        file.write(records.pack(blocks))

    def _read(
        self, table: Table, span: tuple[int, int], is_wanted: Callable[[Array], Array], offset: int
    ) -> list[RowBlock]:
        """Read the labelled rows whose positions are wanted. They are ranked at random."""
        predictor = self.model.predictor()
        model = predictor.model
        label = table.require(model.label, "the label")
        domain = domain_column(table, model.domain)
        weight = table.find(self.settings.weight) if self.settings.weight else None
        known_domains = set(model.classifier.domains.keys.tolist())

        def choose(batch: Batch) -> Array:
            """Return the indices of the batch's wanted rows that have labels."""
            labels = model.classes.encode(table.exact_values(batch.others[label]))
            return np.flatnonzero(is_wanted(batch.start + np.arange(len(batch))) & (labels != UNLABELED))

        blocks = []
        for encoded in model.schema.read(table, span, [label, *filter(None, [domain, weight])], choose):
            batch = encoded.batch
            chosen = choose(batch)
            positions = batch.start + chosen
            block = RowBlock(
                ranks=hashed_uniform(offset + positions, 1, SAMPLING_STREAM),
                positions=positions,
                numbers=encoded.numbers[chosen],
                texts={name: texts[chosen] for name, texts in encoded.texts.items()},
                labels=model.classes.encode(table.exact_values(batch.others[label]))[chosen],
                weights=read_row_weights(table, batch, weight, chosen) if weight else np.ones(len(chosen)),
                domains=read_row_domains(table, batch, domain, known_domains)[0][chosen] if domain else None,
            )
            blocks.append(block)
        return blocks

    def fit(
        self,
        kind: MapKind,
        late_files: Sequence[Location],
        source_files: Sequence[Location],
        rows: LateRows,
        count: int,
    ) -> RefittedMap:
        """Fit one map to some late rows and to the source's sample, which together stand for `count` rows."""
        model = self.model.predictor().model
        geometry = model.classifier.geometry
        late = _load(late_files, rows.indices)
        parts = [late, *([_load(source_files)] if source_files else [])]
        block = RowBlock.concat(parts)
        inputs = geometry.encoders[0](_rows_for(model, block)(geometry.inputs))

        alignment = None
        if kind.is_aligned:
            large = [own for own in indices_by_key(rows.batches) if len(own) >= MIN_DOMAIN_ROWS]
            newest = max(large, key=lambda own: rows.batches[own[0]], default=np.arange(len(block)))
            alignment = geometry.source.alignment(inputs.numbers[newest])
            geometry.source.align_each_domain(inputs.numbers[: len(late)], rows.batches)
            if source_files and parts[1].domains is not None:
                geometry.source.align_each_domain(inputs.numbers[len(late) :], parts[1].domains)

        assert block.weights is not None
        order = np.argsort(block.ranks)
        counts = code_counts(model.schema.subset(geometry.inputs))
        examples = Examples(
            inputs=inputs.take(order),
            labels=block.labels[order],
            weights=(block.weights[order] / block.weights.mean()).astype(np.float32),
            is_early_stopping=np.arange(len(block)) % EARLY_STOPPING_PERIOD == EARLY_STOPPING_PERIOD - 1,
            code_counts=counts[counts > 0],
            classes=len(model.classes),
        )
        if not kind.is_linear:
            return RefittedMap(
                kind.name, boosting.fit_trees(examples, BOOSTING_ROUNDS, self.settings.seed), count, alignment
            )
        options = FitOptions(effort=1.0, seed=self.settings.seed)
        enough = int(LogisticHead().max_rows(len(counts), options.effort))
        return RefittedMap(kind.name, LogisticHead().fit(examples.take(slice(enough)), options), count, alignment)

    def forecast(self, maps: Sequence[RefittedMap], files: Sequence[Location], rows: LateRows) -> Forecast:
        """Have the selected ensemble and these maps predict some late rows, whose labels they have not learned."""
        predictor = self.model.predictor()
        model = predictor.model
        selected = replace(predictor.classifier, pool=None)
        block = _load(files, rows.indices)
        rows_for = _rows_for(model, block)
        standing, supported = _candidate_proba(selected, maps, rows_for, block.domains)
        realigned = standing.copy()
        if not selected.can_adapt or self.settings.adapt == "never":
            return Forecast(np.array([standing, realigned]), supported)

        for own in indices_by_key(rows.batches):
            sample = block.take(own[_resampled(rows.weights[own])])
            if len(sample) < MIN_DOMAIN_ROWS:
                continue
            sample_for = _rows_for(model, sample)
            labeled_for = partial(target_labels_for, model, sample)
            adapted = realign_classifier(selected, sample_for, sample.domains, len(sample), labeled_for)
            aligned = maps
            if maps:
                alignment = selected.geometry.source.alignment(selected.geometry.encoded(sample_for))
                aligned = [refitted.aligned_by(alignment) for refitted in maps]
            keys = None if block.domains is None else block.domains[own]
            realigned[:, own] = _candidate_proba(adapted, aligned, subset_of_rows(rows_for, own), keys)[0]
        return Forecast(np.array([standing, realigned]), supported)

    def harm(self, files: Sequence[Location], rows: LateRows) -> float:
        """Return the total harm of the columns that are broken in these rows, or have left their range."""
        model = self.model.predictor().model
        block = replace(_load(files, rows.indices), domains=None).take(_resampled(rows.weights))
        findings = Inspection(model.schema, model.reference, block, has_target_labels=True).findings
        return sum(finding.harm or 0.0 for finding in findings if finding.needs_repair or finding.extrapolates)

    def describe(self, files: Sequence[Location], rows: LateRows) -> Description:
        """Summarise the columns and the domains of the newest batches."""
        model = self.model.predictor().model
        block = _load(files, rows.indices)
        domains = () if block.domains is None else tuple(np.unique(block.domains).tolist())
        block = replace(block, domains=rows.batches).take(_resampled(rows.weights))
        inspection = Inspection(model.schema, replace(model.reference, target=None), block, has_target_labels=True)
        findings = inspection.findings
        has_new_categories = any(finding.fault == "recoded" and finding.status != "ok" for finding in findings)
        return Description(inspection.profile(), domains, has_new_categories)


def _load(files: Sequence[Location], indices: Array | None = None) -> RowBlock:
    """Load the saved rows in their order, or just the late ones that have these sorted indices."""
    block = RowBlock.concat([block for file in files for block in records.unpack(file.read(), str(file))])
    return block if indices is None else block.take(np.searchsorted(block.positions, indices))


def _rows_for(model: FittedModel, block: RowBlock) -> RowsFor:
    """Return the function that gives a block's rows in any of the model's features."""
    return partial(model.schema.take_inputs, block.numbers, block.texts)


def _resampled(weights: Array) -> Array:
    """Return the indices of an unweighted sample of some weighted rows, in a random order, by rejection sampling."""
    draws = hashed_uniform(np.arange(len(weights)), 2, SAMPLING_STREAM) * weights.max() / weights
    return np.argsort(draws)[: np.sum(draws < 1)]


def _candidate_proba(
    selected: Classifier, maps: Sequence[RefittedMap], rows_for: RowsFor, keys: Array | None
) -> tuple[Array, Array]:
    """Return each candidate's probabilities, of shape (candidates, rows, classes), and which rows are supported."""
    prediction = selected.predict(rows_for, keys)
    proba = [prediction.proba]
    if maps:
        inputs = selected.geometry.encoders[0](rows_for(selected.geometry.inputs))
        proba += [refitted(inputs) for refitted in maps]
    return np.array(proba, np.float32), prediction.supported
