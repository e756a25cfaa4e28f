"""How `select` takes in the columns of `--scores` and `--decisions`, and refuses those that are not what they claim."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, nonzero_deviation
from dshift.candidates.candidate import Candidate, RowsFor
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.data.features.checked import checked_features, checked_values
from dshift.data.features.feature import Feature
from dshift.data.features.labels import UNLABELED, Classes
from dshift.data.features.modality import Modality, TaskRunner
from dshift.data.features.rows import RowBlock, ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files.location import Location
from dshift.data.tables.normalization import canonical_value
from dshift.data.tables.sampling import sample_columns
from dshift.data.tables.table import Table
from dshift.errors import InputError, quoted_list
from dshift.learners.column_trees import LabeledCells
from dshift.methods.resubstitution import looks_resubstituted
from dshift.modalities.scores.candidate import monitored_candidate
from dshift.modalities.scores.model import SCORE_TOLERANCE, MonitoredModel, has_wrong_sum, is_outside_unit_interval
from dshift.settings import Settings

TESTED_ROWS = 10_000
TESTED_CELLS = 2**20
MIN_TESTED_ROWS = 1000
FLAG_SPELLINGS = ("0", "1")  # the canonical ones of false and true
PROBABILITY_ADVICE = "Give probabilities from 0 to 1, as `predict_proba` does, and not logits, margins or percentages."
IN_SAMPLE_NOTICE = (
    "The scores look as if they were made on the monitored model's own training rows: on the source it is right far "
    "more often than its probabilities or the other columns allow. So dshift does not learn from them, and takes its "
    "own error as that model's baseline. Give a source that came after its training rows, or out-of-fold scores."
)
SWAPPED_NOTICE = (
    "The scores are lower for the rows of their own class than for the others. Check that --scores gives each column "
    "to the right class: those of `predict_proba` are in the order of `classes_`."
)
SWAPPED_Z = 3.0


class ScoresModality(Modality):
    """The columns that hold the monitored model's answers.

    Args:
        source: The source table.
        others: The run's other tables, which must have the columns too.
        settings: The run's settings, which name the columns.
        taken: The source's columns that have another use.
        model: The monitored model, if an update hands it on. Its classes then stay as they were.

    Attributes:
        model: The monitored model, once `fit` knows the classes.
    """

    def __init__(
        self,
        source: Table,
        others: Sequence[Table],
        settings: Settings,
        taken: Collection[str | None],
        model: MonitoredModel | None,
    ) -> None:
        assert settings.scores
        self.model = model
        self._source_name = source.name
        self._is_handed_on = model is not None
        self._classes: Classes | None = None  # the run's, once they are known
        self._scores = {label: source.require(name, "given to --scores") for label, name in settings.scores.items()}
        self._decisions = settings.decisions and source.require(settings.decisions, "given to --decisions")
        columns = [*self._scores.values(), *filter(None, [self._decisions])]
        super().__init__(columns, notices=())
        for name in columns:
            if name in taken or name in source.embeddings or columns.count(name) > 1:
                raise InputError(
                    f"{name!r} is given to --scores or --decisions, and is a 2-D array or has another use. Name a "
                    "plain column, once."
                )
            for table in others:
                table.require(name, "which has the monitored model's answers: add it")

        cells = sample_columns(source, columns)
        self._score_features = [_score_feature(source, name, cells[name]) for name in self._scores.values()]
        self._decision_counts = Counter[Any]()
        if self._decisions:
            self._decision_counts.update(source.exact_values(cells[self._decisions]).drop_null().to_pylist())

    def pooled_features(self) -> list[str]:
        """Return the scores. The decisions are no input, since they would be dshift's own once the user switches."""
        return [] if self.model and self.model.is_in_sample else list(self._scores.values())

    def planned_features(self) -> list[Feature]:
        """Return the scores, as numbers."""
        return self._score_features

    def fit(
        self, tasks: TaskRunner, tables: Mapping[str, ShuffledTable], class_sizes: Sequence[int], work: Location
    ) -> tuple[list[Feature], dict[str, Any]]:
        """Match the scores and the decisions to the source's classes."""
        classes = tables["source"].classes
        assert classes
        self._classes = classes
        self.model = self.model or self._model_for(classes)
        if not self._decisions:
            return self._score_features, {}
        spellings = self._decision_spellings(self.model)
        decisions = Feature(self._decisions, "category", (1 / len(spellings),) * len(spellings), categories=spellings)
        return [*self._score_features, decisions], {}

    def _model_for(self, source_classes: Classes) -> MonitoredModel:
        """Return the monitored model, or raise an InputError if its scores do not suit the source's classes."""
        labels = list(self._scores)
        source_codes = source_classes.codes_for(labels)
        unknown = [label for label, code in zip(labels, source_codes, strict=True) if code == UNLABELED]
        unscored = [value for code, value in enumerate(source_classes.values) if code not in source_codes]
        classes = source_classes.extended(labels)
        codes = classes.codes_for(labels)
        if (unknown and unscored) or UNLABELED in codes:
            raise InputError(
                f"--scores names {quoted_list(unknown)}, and the classes are {quoted_list(source_classes.values)}. "
                "Spell them alike. If the monitored model lacks a class, give that a column of zeros."
            )
        if len(set(codes)) < len(codes):
            raise InputError(f"--scores names one class twice, among {quoted_list(labels)}. Name each once.")
        if len(codes) == 1 and len(classes) > 2:
            raise InputError(
                f"--scores names one class of {len(classes)}. Name a column for {quoted_list(unscored)} too."
            )
        return MonitoredModel(classes, tuple(self._scores.values()), tuple(codes), self._decisions or None)

    def _decision_spellings(self, model: MonitoredModel) -> tuple[str, ...]:
        """Return how the decisions spell each class: by its name, or as a flag that is true for the scored class."""
        counts = self._decision_counts
        unknown = [value for value in counts if model.classes.codes_for([value]) == [UNLABELED]]
        no_flags = [value for value in counts if canonical_value(value) not in FLAG_SPELLINGS]
        flags_fit_better = sum(counts[value] for value in no_flags) < sum(counts[value] for value in unknown)
        are_flags = flags_fit_better and len(model.score_codes) == 1
        if (strays := no_flags if are_flags else unknown) and not self._is_handed_on:
            raise self._decisions_error(model, f"has {quoted_list(strays, 3)}")
        if are_flags:
            return FLAG_SPELLINGS if model.score_codes[0] else FLAG_SPELLINGS[::-1]
        return tuple(map(str, model.classes.values))

    def _decisions_error(self, model: MonitoredModel, what: str) -> InputError:
        """Return the error for decisions that are no classes."""
        return InputError(
            f"{self._source_name}: --decisions {self._decisions!r} {what}, and the classes are "
            f"{quoted_list(model.classes.values)}. Give the class that was chosen; or with one column of scores, "
            "true where its class was."
        )

    def unusable_features(
        self, schema: Schema, pool: tuple[str, ...], source: RowBlock, target: RowBlock
    ) -> tuple[list[str], list[str]]:
        """Refuse answers that are invalid, and set the scores aside if they were made on the model's training rows."""
        assert self.model
        compact = schema.compacted()
        rows_for = partial(compact.take_inputs, source.numbers, source.texts)
        self._refuse_invalid_answers(self.model, rows_for, source.positions)
        assert self._classes
        answers = self.model.answers_in(self._classes, rows_for)
        is_given = answers.is_given
        notices = []
        if _point_away_from_labels(answers.proba[is_given], source.labels[is_given]):
            notices.append(SWAPPED_NOTICE)
        if not is_given.all():
            notices.append(
                f"The monitored model has no answer for {1 - is_given.mean():.1%} of the source's rows, and is "
                "measured on the others."
            )
        others = [name for name in pool if name not in self.columns]
        if self.model.is_in_sample or (others and self._are_in_sample(compact, others, source.take(is_given))):
            return list(self.model.score_columns), [IN_SAMPLE_NOTICE, *notices]
        return [], notices

    def _refuse_invalid_answers(self, model: MonitoredModel, rows_for: RowsFor, positions: Array) -> None:
        """Raise an InputError if the source's scores are no probabilities, or its decisions are no classes."""
        if self._is_handed_on:  # late rows may have a few faults that no batch was broken by
            return
        scores = rows_for(model.score_columns)
        for row, column in np.argwhere(is_outside_unit_interval(scores))[:1]:
            raise InputError(
                f"{self._source_name}: --scores {model.score_columns[column]!r} is {scores[row, column]:.6g} in row "
                f"{positions[row] + 1:,}. {PROBABILITY_ADVICE}"
            )
        for row in np.flatnonzero(has_wrong_sum(scores))[:1]:
            raise InputError(
                f"{self._source_name}: the --scores add up to {scores[row].sum():.3g} in row {positions[row] + 1:,}, "
                "and probabilities add up to 1. Name a column for every class, and divide them by their sum."
            )
        if model.decision_column:
            for row in np.flatnonzero(rows_for([model.decision_column])[:, 0] == UNSEEN_CODE)[:1]:
                raise self._decisions_error(model, f"has another value in row {positions[row] + 1:,}")
        if not model.answers(rows_for).is_given.any():
            raise InputError(
                f"{self._source_name}: no labelled row has all of {quoted_list(self.columns)}. Fill them in."
            )

    def _are_in_sample(self, schema: Schema, others: Sequence[str], source: RowBlock) -> bool:
        """Test the scores against their own confidence, and against boosted trees that learn from other columns."""
        assert self.model and self._classes
        source = source.take(slice(max(MIN_TESTED_ROWS, min(TESTED_ROWS, TESTED_CELLS // len(others)))))
        rows_for = partial(schema.take_inputs, source.numbers, source.texts)
        names, code_counts = checked_features(schema.subset(others))
        cells = checked_values(schema, names, rows_for, len(source))
        examples = LabeledCells(cells, code_counts, source.labels, np.ones(len(source)), len(self._classes))
        proba = self.model.answers_in(self._classes, rows_for).proba
        return looks_resubstituted(proba, source.labels, lambda: examples.cross_fit(np.arange(len(source)))[0])

    def candidates(self, schema: Schema, pool: tuple[str, ...]) -> list[Candidate]:
        """Return the monitored model as a candidate, once the classes are known and unless its scores are unusable."""
        if not (self.model and self._classes and set(self.model.score_columns) & set(pool)):
            return []
        return [monitored_candidate(self.model, self._classes, schema)]

    def model_given(self, notices: Collection[str]) -> MonitoredModel:
        """Return the monitored model as the run is to store it, given the notices of the source's split."""
        assert self.model
        return replace(self.model, is_in_sample=IN_SAMPLE_NOTICE in notices)


def _point_away_from_labels(proba: Array, labels: Array) -> bool:
    """Test whether the true class gets less probability than under shuffled labels, by a one-sided z-test."""
    if not len(labels):
        return False
    excess = proba[np.arange(len(labels)), labels] - proba.mean(axis=0)[labels]
    return bool(excess.mean() < -SWAPPED_Z * excess.std() / np.sqrt(len(labels)) - SCORE_TOLERANCE)


def _score_feature(source: Table, name: str, cells: pa.Array) -> Feature:
    """Return the feature of one score, by a sample of its cells. Raise an InputError if most are no probabilities.

    A few such cells may be in rows that are not the source's own: late ones of an update, or later ones of a backtest.
    """
    numbers, is_unreadable = source.notation.parse_numbers(cells)
    is_invalid = is_unreadable | is_outside_unit_interval(numbers)
    given = numbers[~np.isnan(numbers) & ~is_invalid].astype(np.float64)
    if is_invalid.sum() > len(given):
        example = cells[int(is_invalid.argmax())].as_py()
        raise InputError(f"{source.name}: --scores {name!r} has {example!r}. {PROBABILITY_ADVICE}")
    if not len(given):
        return Feature(name, "number", mean=(0.5,))
    return Feature(name, "number", mean=(float(given.mean()),), deviation=float(nonzero_deviation(given.std())))
