"""The reducer of an update: it pools the candidates by their prequential risk on the newest labels.

Each candidate predicts the new rows before it learns from them. Those predictions are kept beside the model, by the
rows' ids, and are always judged by the ledger's latest labels. A candidate that is refitted inherits its earlier
self's predictions, so a weight is that of a way of learning, and not of one fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from dshift.adaptation.error_estimate import ErrorEstimate, from_newest_labels
from dshift.adaptation.pool import MapPool, RefittedMap
from dshift.arrays import Array, hashed_uniform
from dshift.data.features.rows import partition_spans
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation
from dshift.errors import InputError
from dshift.lifecycle.updates.late_labels import LateLabels
from dshift.lifecycle.updates.marks import class_hashes
from dshift.lifecycle.updates.refitting import SAMPLING_STREAM, Forecast, LateRows, MapKind, RefitTasks, map_kinds
from dshift.methods.log_linear_pooling import DISCOUNT, FULL_BATCH_LABELS, fit_log_linear_pool
from dshift.methods.metrics import brier_scores
from dshift.monitor.reference import Usual
from dshift.policy import DEFAULT_POLICY
from dshift.results.updates import PooledCandidate
from dshift.runtime.executor import Executor

FORECASTS_FILE = "forecasts.npz"
FORECASTS_FORMAT = 1
MAX_JUDGED_ROWS = 5000  # of each batch
MAX_JUDGED_CELLS = 2**17  # of each batch: rows times classes
MAX_TRAINING_ROWS = 250_000
MAX_TRAINING_CELLS = 2**22
MIN_RECENT_DISCOUNT = DISCOUNT**2.5  # so that three full batches are recent
MIN_RECENT_ROWS = 20
REFIT_GROWTH = 1.1  # of the rows, before a map of all of them is fitted again
THRESHOLD_ROWS = 4000
SELECTED_NAME = "selected ensemble"


class Forecasts(NamedTuple):
    """The candidates' prequential predictions.

    Attributes:
        ids: The ids of the rows.
        proba: The probabilities, as `Forecast` has them.
        supported: Whether each row was supported.
    """

    ids: Array
    proba: Array
    supported: Array

    @classmethod
    def load(cls, folder: Location) -> "Forecasts | None":
        """Read those that are kept beside a model, if there are any."""
        file = folder / FORECASTS_FILE
        if not file.exists():
            return None
        content = records.load(file)
        if content["format"] > FORECASTS_FORMAT:
            raise InputError(f"{file} has format {content['format']}, which this dshift cannot read. Upgrade dshift.")
        return cls(content["ids"], content["proba"], content["supported"])

    def save(self, folder: Location) -> None:
        """Keep them beside a model."""
        records.save(folder / FORECASTS_FILE, {"format": FORECASTS_FORMAT} | self._asdict())

    def take(self, rows: Array) -> "Forecasts":
        """Return the rows that a mask or some indices select."""
        return Forecasts(self.ids[rows], self.proba[:, :, rows], self.supported[rows])

    def followed_by(self, later: "Forecasts") -> "Forecasts":
        """Return these, and then some later ones. A row that is in both keeps the later prediction."""
        own = self.take(~np.isin(self.ids, later.ids))
        proba = np.concatenate([own.proba, later.proba], axis=2)
        return Forecasts(np.concatenate([own.ids, later.ids]), proba, np.concatenate([own.supported, later.supported]))


class Pooled(NamedTuple):
    """An updated model, with the evidence for it.

    Attributes:
        model: The model.
        forecasts: What the next update needs.
        candidates: Each candidate's weight and risk.
        newest: The pool's predictions of the newest rows that were judged.
        newest_rows: Those rows, as a mask of the late labels.
        error: The error of the likeliest class on those rows.
    """

    model: FittedModel
    forecasts: Forecasts
    candidates: list[PooledCandidate]
    newest: LabeledPredictions
    newest_rows: Array
    error: ErrorEstimate


@dataclass(frozen=True)
class Pooling:
    """One update of the pool around a selected ensemble.

    Attributes:
        executor: Runs the tasks.
        tasks: Those tasks.
        model: The model that has the ensemble, and any pool so far.
        labels: The late labels.
        sources: The source's tables, without the labels that have been corrected.
        may_be_recent: Whether each late row came since any concept drift that made a new selection necessary.
        work: A folder for the sampled rows.
    """

    executor: Executor
    tasks: RefitTasks
    model: FittedModel
    labels: LateLabels
    sources: Sequence[Table]
    may_be_recent: Array
    work: Location

    def extend(self, earlier: Forecasts) -> Pooled:
        """Add the standing candidates' predictions of the new rows to their earlier ones, pool them, and refit."""
        assert self.model.classifier.pool
        standing = self.model.classifier.pool.maps
        forecasts = earlier.followed_by(self._forecast(standing))
        is_due = [
            kind.is_recent or self._total_rows >= REFIT_GROWTH * own.rows
            for kind, own in zip(self._kinds, standing, strict=True)
        ]
        refitted = iter(self._fit([kind for kind, due in zip(self._kinds, is_due, strict=True) if due]))
        maps = [next(refitted) if due else own for own, due in zip(standing, is_due, strict=True)]
        return self._reduce(maps, forecasts, self.model.classifier.pool, shown=None)

    def start(self, held_out: Array) -> Pooled:
        """Start a pool, whose maps have predicted nothing yet. So they first learn without the `held_out` rows."""
        shown = self._forecast(self._fit(self._kinds, without=held_out))
        return self._reduce(self._fit(self._kinds), shown.take(held_out[self._judged]), None, shown)

    def newest_quarter(self) -> Array:
        """Return the rows to hold out when the pool starts."""
        return self.labels.newest_quarter(self._judged)

    @property
    def has_new_categories(self) -> bool:
        """Whether an important column of the recent rows has many values that the model has no code for."""
        return self._description[1]

    # Choosing and reading the rows.

    @cached_property
    def _kinds(self) -> list[MapKind]:
        """The maps that join the ensemble."""
        return map_kinds(self.model, self.tasks.settings)

    @cached_property
    def _draws(self) -> Array:
        """A uniform draw for each late row. Every sample takes the lowest, so that they overlap and few are read."""
        return hashed_uniform(self.labels.rows.marks.ids, 0, SAMPLING_STREAM)

    @cached_property
    def _judged(self) -> Array:
        """A sample of the new rows of each batch that is recent enough to count."""
        labels = self.labels
        counts = labels.discounted_weights(labels.is_unseen & self.may_be_recent)[1] > 0
        room = max(FULL_BATCH_LABELS, min(MAX_JUDGED_ROWS, MAX_JUDGED_CELLS // len(self.model.classes)))
        return counts & (self._draws * np.bincount(labels.batches, counts)[labels.batches] < room)

    @cached_property
    def _total_rows(self) -> int:
        """How many labelled rows the source and the ledger have."""
        return sum(table.rows for table in self.sources) + len(self._draws)

    @cached_property
    def _training_room(self) -> int:
        """How many rows a map learns from at most."""
        return min(MAX_TRAINING_ROWS, max(2000, MAX_TRAINING_CELLS // self.model.schema.batch_width))

    @cached_property
    def _recent_rows(self) -> Array:
        """A sample of the newest batches."""
        labels = self.labels
        is_recent = labels.discounted_weights(labels.is_fair & self.may_be_recent)[1] >= MIN_RECENT_DISCOUNT
        room = self._training_room if self._kinds else MAX_JUDGED_ROWS
        return is_recent & (self._draws * is_recent.sum() < room)

    @cached_property
    def _all_rows(self) -> Array:
        """The late rows in a sample of all the labelled rows."""
        is_drawn = self._draws * self._total_rows < self._training_room
        return self.labels.is_fair & (self.labels.weights > 0) & is_drawn & bool(self._kinds)

    @cached_property
    def _late_files(self) -> list[Location]:
        """The files of every late row that is judged or learned from, in their order."""
        rows = self.labels.rows
        wanted = rows.by_table(self._judged | self._recent_rows | self._all_rows)
        offsets = np.cumsum([0, *(table.rows for table in rows.tables)]).tolist()
        calls = {}
        for table, flags, offset in zip(rows.tables, wanted, offsets, strict=False):
            for start, stop in partition_spans(table.rows, self.model.schema.batch_width):
                positions = start + np.flatnonzero(flags[start:stop])
                if len(positions):
                    file = self.work / f"late-{offset + start}.npz"
                    calls[file] = partial(self.tasks.read_late, table, positions, offset, file)
        self.executor.map("Reading the late rows", calls)
        return list(calls)

    @cached_property
    def _source_files(self) -> list[Location]:
        """The files of the source's rows in the sample of all the labelled rows."""
        rate = self._training_room / self._total_rows
        offset = len(self._draws)
        calls = {}
        for table in self.sources:
            for span in partition_spans(table.rows, self.model.schema.batch_width):
                file = self.work / f"source-{offset + span[0]}.npz"
                calls[file] = partial(self.tasks.read_source, table, span, rate, offset, file)
            offset += table.rows
        self.executor.map("Sampling the source", calls)
        return list(calls)

    def _late_rows(self, chosen: Array) -> LateRows:
        """Return the rows of a mask, as the tasks take them."""
        return LateRows(np.flatnonzero(chosen), self.labels.batches[chosen], self.labels.weights[chosen])

    # The tasks.

    def _fit(self, kinds: Sequence[MapKind], without: Array | None = None) -> list[RefittedMap]:
        """Fit a map of each kind. A recent one learns from all rows if too few are recent."""
        is_kept = np.ones(len(self._draws), bool) if without is None else ~without
        recent = self._recent_rows & is_kept
        calls = {}
        for kind in kinds:
            fit = partial(self.tasks.fit, kind, self._late_files)
            if kind.is_recent and recent.sum() >= MIN_RECENT_ROWS:
                calls[kind] = partial(fit, [], self._late_rows(recent), int(recent.sum()))
            else:
                calls[kind] = partial(
                    fit, self._source_files, self._late_rows(self._all_rows & is_kept), self._total_rows
                )
        return self.executor.map("Refitting", calls) if calls else []

    def _forecast(self, maps: Sequence[RefittedMap]) -> Forecasts:
        """Have the selected ensemble and these maps predict the judged rows."""
        call = partial(self.tasks.forecast, maps, self._late_files, self._late_rows(self._judged))
        forecast: Forecast = self.executor.run_one("Predicting the new rows", call)
        return Forecasts(self.labels.rows.marks.ids[self._judged], forecast.proba, forecast.supported)

    @cached_property
    def _description(self) -> tuple[Usual, bool]:
        """What `RefitTasks.describe` says of the recent rows."""
        chosen = self._recent_rows & (self._draws * self._recent_rows.sum() < 2 * MAX_JUDGED_ROWS)
        call = partial(self.tasks.describe, self._late_files, self._late_rows(chosen if chosen.any() else self._judged))
        return self.executor.run_one("Describing the recent rows", call)

    # The reducer.

    def _reduce(
        self, maps: Sequence[RefittedMap], forecasts: Forecasts, earlier: MapPool | None, shown: Forecasts | None
    ) -> Pooled:
        """Fit the pool to some forecasts, and return the model that has it.

        Args:
            maps: The candidates beside the selected ensemble.
            forecasts: Their prequential predictions.
            earlier: The pool so far, whose weights are the prior. Without one, the selected ensemble has all of it.
            shown: The predictions to set thresholds on, if the forecasts are too few.
        """
        labels = self.labels
        indices = self._indices_of(forecasts.ids)
        is_forecast = np.zeros(len(labels.weights), bool)
        is_forecast[indices[indices >= 0]] = True
        all_weights, discounts = labels.discounted_weights(is_forecast)
        counts = (indices >= 0) & (all_weights[indices] > 0)
        order = np.flatnonzero(counts)[np.argsort(indices[counts])]
        forecasts = forecasts.take(order)
        indices = indices[order]
        weights = all_weights[indices]
        codes = pd.Index(class_hashes(self.model.classes.values)).get_indexer(labels.rows.marks.labels[indices])

        pool = None
        if self.model.classifier.can_adapt:  # a plain k-NN vote stays as the first paper defines it
            priors = (
                [earlier.stack.weights, earlier.realigned_stack.weights] if earlier else [np.eye(len(maps) + 1)[0]] * 2
            )
            stacks = [
                fit_log_linear_pool(proba, codes, weights, prior)
                for proba, prior in zip(forecasts.proba, priors, strict=True)
            ]
            pool = MapPool(tuple(maps), *stacks)

        def pooled_proba(some: Forecasts) -> Array:
            """Return the pool's probabilities of some forecast rows."""
            return pool.stack(some.proba[0]) if pool else some.proba[0, 0].astype(np.float64)

        # The model's error is that of the newest batch, or of as many as it takes to have enough labels.
        newest_rows = discounts > DISCOUNT**0.99
        is_newest = newest_rows[indices]
        proba = pooled_proba(forecasts)[is_newest]
        groups = None if labels.groups is None else labels.groups[newest_rows]
        error = from_newest_labels(proba.argmax(axis=1) != codes[is_newest], labels.weights[newest_rows], groups)

        sample = shown or forecasts
        sample_weights = labels.weights[self._judged] if shown else weights
        thresholds = self._threshold_sample(pooled_proba(sample), sample.supported, sample_weights, error)
        model = replace(
            self.model,
            classifier=replace(self.model.classifier, pool=pool),
            reference=replace(self.model.reference, target=self._description[0]),
            threshold_sample=thresholds,
        )
        newest = LabeledPredictions(
            proba,
            model.decision()(proba),
            forecasts.supported[is_newest],
            codes[is_newest],
            labels.weights[newest_rows],
        )
        names = [SELECTED_NAME, *(refitted.name for refitted in maps)]
        candidates = [
            PooledCandidate(
                name=name, weight=float(weight), risk=float(np.average(brier_scores(own, codes), weights=weights))
            )
            for name, weight, own in zip(names, pool.stack.weights if pool else [1], forecasts.proba[0], strict=True)
        ]
        return Pooled(model, forecasts, candidates, newest, newest_rows, error)

    def _indices_of(self, ids: Array) -> Array:
        """Return the index of the late row that has each id's latest label, or -1 if it has none that counts."""
        counted = np.flatnonzero((self.labels.weights > 0) & np.isin(self.labels.rows.marks.ids, ids))
        return np.append(counted, -1)[pd.Index(self.labels.rows.marks.ids[counted]).get_indexer(ids)]

    def _threshold_sample(
        self, proba: Array, supported: Array, weights: Array, error: ErrorEstimate
    ) -> ThresholdSample:
        """Return the sample that thresholds are set on, drawn from some weighted rows by systematic resampling."""
        size = min(THRESHOLD_ROWS, len(weights))
        drawn = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(size) + 0.5) / size)
        inflation = error_inflation(error, proba[drawn], DEFAULT_POLICY.decisions)
        earlier = self.model.threshold_sample
        assert earlier
        return ThresholdSample(
            proba[drawn].astype(np.float32), inflation, earlier.prior_spread, earlier.rule, supported=supported[drawn]
        )
