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
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation
from dshift.lifecycle.updates.forecasts import Forecasts
from dshift.lifecycle.updates.late_labels import LateLabels
from dshift.lifecycle.updates.marks import class_hashes
from dshift.lifecycle.updates.refitting import (
    SAMPLING_STREAM,
    Description,
    Forecast,
    LateRows,
    MapKind,
    RefitTasks,
    map_kinds,
)
from dshift.methods.log_linear_pooling import (
    FULL_BATCH_LABELS,
    SLOW_DISCOUNT,
    fit_log_linear_pool,
    match_calibration,
    refit_intercepts,
)
from dshift.methods.metrics import brier_scores
from dshift.policy import DEFAULT_POLICY
from dshift.results.updates import PooledCandidate
from dshift.runtime.executor import Executor

MAX_JUDGED_ROWS = 5000  # of each batch
MAX_JUDGED_CELLS = 2**15  # of each batch: rows times classes
MAX_TRAINING_ROWS = 250_000
MAX_TRAINING_CELLS = 2**22
MIN_RECENT_ROWS = 20
REFIT_GROWTH = 1.1  # of the rows, before a map of all of them is fitted again
THRESHOLD_ROWS = 4000
MIN_THRESHOLD_ROWS = 2000
SELECTED_NAME = "selected ensemble"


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
    """Fits the log-linear pool (stacking) of a selected ensemble and the refitted maps, for one update.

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

    def with_new_rows(self, earlier: Forecasts) -> Forecasts:
        """Return the standing candidates' earlier predictions, followed by those of the new rows."""
        assert self.model.classifier.pool
        return earlier.followed_by(self._forecast(self.model.classifier.pool.maps))

    def extend(self, forecasts: Forecasts) -> Pooled:
        """Refit each missing or stale map, and fit the log-linear pool's weights on these prequential predictions."""
        pool = self.model.classifier.pool
        maps = {own.name: own for own in pool.maps} if pool else {}
        due = [
            kind
            for kind in self._kinds
            if kind.is_recent or kind.name not in maps or self._total_rows >= REFIT_GROWTH * maps[kind.name].rows
        ]
        maps |= {own.name: own for own in self._fit(due)}
        in_order = [maps[kind.name] for kind in self._kinds]
        return self._reduce(in_order, forecasts.of_candidates(_names(in_order)), shown=None)

    def start(self, held_out: Array) -> Pooled:
        """Fit a first log-linear pool by holdout stacking on the `held_out` rows, and refit its maps on all rows."""
        shown = self._forecast(self._fit(self._kinds, without=held_out))
        return self._reduce(self._fit(self._kinds), shown.take(held_out[self._judged]), shown)

    def newest_quarter(self) -> Array:
        """Return the rows to hold out when the pool starts."""
        return self.labels.newest_quarter(self._judged)

    def harm_of_newest(self) -> float:
        """Return the total harm of the columns that are broken in the newest rows, or have left their range."""
        rows = self._late_rows(self.labels.newest_batches(self._judged))
        return self.executor.run_one("Checking the new rows", partial(self.tasks.harm, self._late_files, rows))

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
        counts = labels.discounted_weights(labels.is_unseen & self.may_be_recent, SLOW_DISCOUNT)[1] > 0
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
        """A sample of the batches within the short memory, which are three full ones."""
        labels = self.labels
        is_recent = labels.discounted_weights(labels.is_fair & self.may_be_recent)[1] > 0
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
                    file = self.work / f"late-{offset + start}"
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
                file = self.work / f"source-{offset + span[0]}"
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
        return Forecasts(_names(maps), self.labels.rows.marks.ids[self._judged], forecast.proba, forecast.supported)

    @cached_property
    def description(self) -> Description:
        """What the recent rows hold."""
        chosen = self._recent_rows & (self._draws * self._recent_rows.sum() < 2 * MAX_JUDGED_ROWS)
        call = partial(self.tasks.describe, self._late_files, self._late_rows(chosen if chosen.any() else self._judged))
        return self.executor.run_one("Describing the recent rows", call)

    # The reducer.

    def _reduce(self, maps: Sequence[RefittedMap], forecasts: Forecasts, shown: Forecasts | None) -> Pooled:
        """Fit the log-linear pool by exponentially discounted log loss, and return the model that has it.

        Args:
            maps: The candidates beside the selected ensemble.
            forecasts: Their prequential predictions.
            shown: If the pool is only starting, the predictions of all the new rows, to set thresholds on.
        """
        labels = self.labels
        forecasts, is_forecast = self._in_ledger_order(forecasts)
        weights = labels.discounted_weights(is_forecast)[0][is_forecast]
        slow_weights = labels.discounted_weights(is_forecast, SLOW_DISCOUNT)[0][is_forecast]
        codes = pd.Index(class_hashes(self.model.classes.values)).get_indexer(labels.rows.marks.labels[is_forecast])

        pool = None
        if self.model.classifier.can_adapt:  # a plain k-NN vote stays as the first paper defines it
            # Until they have predicted a whole batch, the maps get only the weight that they earn.
            prior = np.zeros(len(maps) + 1)
            prior[: 1 if shown else 2] = 1
            stacks = []
            for proba in forecasts.proba:
                stack = fit_log_linear_pool(proba, codes, slow_weights, prior / prior.sum())
                stacks.append(refit_intercepts(stack, proba, codes, weights))
            pool = MapPool(tuple(maps), stacks[0], stacks[1], self.description.domains)

        newest_rows = labels.newest_batches(is_forecast)
        newest = forecasts.take(newest_rows[is_forecast])
        newest_codes = codes[newest_rows[is_forecast]]
        newest_weights = labels.weights[newest_rows]
        proba = _pooled_proba(pool, newest)
        groups = None if labels.groups is None else labels.groups[newest_rows]
        error = from_newest_labels(proba.argmax(axis=1) != newest_codes, newest_weights, groups)

        sample, sample_weights = (shown, labels.weights[self._judged]) if shown else (forecasts, weights)
        model = replace(
            self.model,
            classifier=replace(self.model.classifier, pool=pool),
            reference=replace(self.model.reference, target=self.description.profile),
            threshold_sample=self._threshold_sample(pool, sample, sample_weights, error),
        )
        risks = [np.average(brier_scores(own, codes), weights=weights) for own in forecasts.proba[0]]
        candidates = [
            PooledCandidate(name=name, weight=float(weight), risk=float(risk))
            for name, weight, risk in zip(forecasts.names, pool.stack.weights if pool else [1], risks, strict=True)
        ]
        predictions = LabeledPredictions(proba, model.decision()(proba), newest.supported, newest_codes, newest_weights)
        return Pooled(model, forecasts, candidates, predictions, newest_rows, error)

    def _in_ledger_order(self, forecasts: Forecasts) -> tuple[Forecasts, Array]:
        """Return the forecasts that still count, in the order of their late rows, and a mask of those rows."""
        labels = self.labels
        places = pd.Index(forecasts.ids).get_indexer(labels.rows.marks.ids)
        is_forecast = labels.discounted_weights(places >= 0, SLOW_DISCOUNT)[0] > 0
        return forecasts.take(places[is_forecast]), is_forecast

    def _threshold_sample(
        self, pool: MapPool | None, forecasts: Forecasts, weights: Array, error: ErrorEstimate
    ) -> ThresholdSample:
        """Return the sample that thresholds are set on, drawn from some weighted rows by systematic resampling."""
        size = min(THRESHOLD_ROWS, int(np.count_nonzero(weights)))
        drawn = forecasts.take(np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(size) + 0.5) / size))
        proba = _pooled_proba(pool, drawn)
        earlier = self.model.threshold_sample
        assert earlier
        # A threshold for a rare class would jump about on a few rows, so the earlier sample makes up the number.
        spare = np.argsort(hashed_uniform(np.arange(len(earlier.proba)), 0, SAMPLING_STREAM))
        spare = spare[: max(0, MIN_THRESHOLD_ROWS - size)]
        spare_proba = earlier.proba[spare]
        if pool and len(spare):  # thresholds and the test for selection bias need the sample to be of this model
            before = _pooled_proba(self.model.classifier.pool, drawn)
            spare_proba = match_calibration(spare_proba, before, proba, pool.stack.smoothing)
        was_supported = np.ones(len(spare), bool) if earlier.supported is None else earlier.supported[spare]
        return ThresholdSample(
            proba=np.concatenate([proba, spare_proba], dtype=np.float32),
            inflation=error_inflation(error, proba, DEFAULT_POLICY.decisions),
            prior_spread=earlier.prior_spread,
            rule=earlier.rule,
            supported=np.concatenate([drawn.supported, was_supported]),
        )


def _pooled_proba(pool: MapPool | None, forecasts: Forecasts) -> Array:
    """Return a pool's probabilities of some forecast rows, or with no pool the selected ensemble's."""
    return pool.stack(forecasts.proba[0]) if pool else forecasts.proba[0, 0].astype(np.float64)


def _names(maps: Sequence[RefittedMap]) -> list[str]:
    """Return the names of the candidates: the selected ensemble, and these maps."""
    return [SELECTED_NAME, *(refitted.name for refitted in maps)]
