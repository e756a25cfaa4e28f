"""`--explain`: the cells and the words that moved each row's prediction most, found by occlusion.

A cell's effect is how much higher the log odds of the row's prediction are than with usual values in that cell's place.
A word's is how much higher they are than without that word. `methods/occlusion.py` has the arithmetic. Only a few cells
of each row are tried, so the cost does not grow with the table's width, and words are sought by group testing.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dshift.adaptation.classifier import Classifier, Prediction
from dshift.arrays import Array
from dshift.data.features.feature import Feature
from dshift.data.features.schema import Schema
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.learners.examples import MISSING_CODE
from dshift.methods.occlusion import categorical_baselines, numeric_baselines, occlusion_effects

MIN_TRIED_CELLS = 8  # of each row
SPARE_TRIED_CELLS = 3  # beyond the number of reasons that were asked for
MIN_EFFECT = 0.05  # in log odds, for a reason to be given
MIN_RELATIVE_EFFECT = 0.1  # the same, as a share of the row's largest effect

# A row's cells are tried in the order of their columns' importance, times how unusual their values are.
MAX_UNUSUALNESS = 4  # in standard deviations
MISSING_UNUSUALNESS = 2  # a missing number counts as so far from the mean. So, at most, does a rare category
IMPORTANCE_FLOOR = 0.02  # so that a very unusual cell of an unimportant column is tried too

WORD_GROUPS = 8  # into which a text's words are split, in each round of the search among them
KEPT_WORD_GROUPS = 2  # for the next round
UNSPACED = "\u3040-\u9fff"  # scripts in which two characters stand for a word
WORD = re.compile(f"[{UNSPACED}]{{1,2}}|[^\\W{UNSPACED}]+(?:['’][^\\W{UNSPACED}]+)?")
MAX_QUOTED_CHARACTERS = 80

WordGroups = list[list[str]]


class Reason(NamedTuple):
    """One cell or word that moved a prediction, in words, with its effect on the prediction's log odds."""

    words: str
    effect: float


class _OcclusionPlan(NamedTuple):
    """What to put in the place of each cell of some rows, and which cells to try first.

    Attributes:
        baselines: Of shape (2, rows, columns): the two sets of usual values.
        weights: Of shape (2, rows, features): the share of a feature's usual values that each baseline stands for.
        priorities: Of shape (rows, features): how likely each cell is to matter.
    """

    baselines: Array
    weights: Array
    priorities: Array


@dataclass(frozen=True)
class Explainer:
    """Explains the predictions of some rows by occlusion.

    Attributes:
        model: The model that predicted them.
        classifier: Its classifier, ready to predict.
        table: The table that the rows are of.
        numbers: The rows as the schema read them, of shape (rows, columns).
        texts: Their texts, by feature.
        quoted_cells: Their cells as the table has them, in each of `quoted_columns`.
        given_domain_keys: The keys of their domains, if the table says which those are.
        prediction: What is to be explained.
    """

    model: FittedModel
    classifier: Classifier
    table: Table
    numbers: Array
    texts: dict[str, Array]
    quoted_cells: Mapping[str, pa.Array]
    given_domain_keys: Array | None
    prediction: Prediction

    def reasons(self, count: int) -> list[list[Reason]]:
        """Return at most `count` reasons for each row: first those for its prediction, and then those against it."""
        reasons_by_row = self._cell_reasons(max(MIN_TRIED_CELLS, count + SPARE_TRIED_CELLS))
        text_columns = [feature.column for feature in self.model.schema.features if _reads_text(feature)]
        for column in dict.fromkeys(text_columns):
            for reasons, word_reasons in zip(reasons_by_row, self._word_reasons(column), strict=True):
                reasons += word_reasons
        return [_strongest_first(reasons)[:count] for reasons in reasons_by_row]

    @cached_property
    def _domain_keys(self) -> Array | None:
        """The keys of the rows' domains. They are settled once, since an occluded row must stay in its domain."""
        if self.given_domain_keys is not None or len(self.classifier.adapters) <= 1:
            return self.given_domain_keys
        domains = self.classifier.domains
        rows_for = partial(self.model.schema.take_inputs, self.numbers, self.texts)
        return domains.keys[domains.route(self.classifier.geometry, rows_for, None)]

    def _effects(self, rows: Array, numbers: Array, texts: dict[str, Array]) -> Array:
        """Return how far the log odds of these rows' predictions fall, once they are changed to these values."""
        keys = None if self._domain_keys is None else self._domain_keys[rows]
        proba = self.model.predict(numbers, texts, keys).proba
        occluded_confidence = proba[np.arange(len(rows)), self.prediction.codes[rows]]
        return occlusion_effects(self.prediction.confidence[rows], occluded_confidence)

    def _cell_reasons(self, max_tried: int) -> list[list[Reason]]:
        """Occlude each row's most promising cells in turn, and return those that had an effect."""
        features = self.model.schema.features
        rows = np.arange(len(self.numbers))
        plan = self._occlusion_plan()
        feature_of_column = np.repeat(np.arange(len(features)), [feature.width for feature in features])
        tried_count = min(max_tried, sum(not _reads_text(feature) for feature in features))
        tried = np.argsort(-plan.priorities, axis=1, kind="stable")[:, :tried_count]
        reasons_by_row: list[list[Reason]] = [[] for _ in rows]
        for feature_of_row in tried.T:
            is_occluded = feature_of_column == feature_of_row[:, None]
            effects = np.zeros(len(rows))
            for baseline, weights in zip(plan.baselines, plan.weights, strict=True):
                occluded = np.where(is_occluded, baseline, self.numbers)
                effects += weights[rows, feature_of_row] * self._effects(rows, occluded, self.texts)
            for row in np.flatnonzero(np.abs(effects) >= MIN_EFFECT).tolist():
                words = self._describe_cell(features[feature_of_row[row]], row)
                reasons_by_row[row].append(Reason(words, float(effects[row])))
        return reasons_by_row

    def _occlusion_plan(self) -> _OcclusionPlan:
        """Return each cell's baselines and priority, by the model's target if it had one, and else by its source.

        A feature that is neither a number nor a code, such as an embedding, is always tried, against its mean. Text is
        never tried here.
        """
        schema = self.model.schema
        reference = self.model.reference
        row_count = len(self.numbers)
        summary = reference.tables[0 if self.model.repairs else -1].summary  # a bad column's values are no baseline
        reference_indices = {name: index for index, name in enumerate(reference.names)}
        default_priorities = [-np.inf if _reads_text(feature) else np.inf for feature in schema.features]
        plan = _OcclusionPlan(
            baselines=np.tile(schema.mean, (2, row_count, 1)),
            weights=np.full((2, row_count, len(schema.features)), 0.5),
            priorities=np.tile(default_priorities, (row_count, 1)),
        )
        for feature_index, feature in enumerate(schema.features):
            if feature.kind not in ("number", "code"):
                continue
            index = reference_indices[feature.name]
            column = schema.column_indices[feature.name][0]
            cells = self.numbers[:, column]
            if feature.kind == "code":
                # The first two codes are for missing and unseen values.
                uniform = np.append([0, 0], np.full(len(feature.categories), 1 / len(feature.categories)))
                baselines = categorical_baselines(cells.astype(int), summary.shares.get(index, uniform))
                unusualness = MISSING_UNUSUALNESS * baselines.weights.sum(axis=0)
            else:
                mean = summary.mean[index]
                deviation = summary.spread[index]
                baselines = numeric_baselines(mean, deviation, summary.typical[index], summary.varied[index])
                z_scores = np.abs(cells - mean) / (np.nan_to_num(deviation) or 1)
                unusualness = np.nan_to_num(z_scores, nan=MISSING_UNUSUALNESS)
            importance = reference.reliance[index] + IMPORTANCE_FLOOR
            plan.baselines[:, :, column] = baselines.values
            plan.weights[:, :, feature_index] = baselines.weights
            plan.priorities[:, feature_index] = (1 + np.minimum(unusualness, MAX_UNUSUALNESS)) * importance
        return plan

    @cached_property
    def _quoted_values(self) -> dict[str, list[object]]:
        """The quoted cells as Python values."""
        return {column: cells.to_pylist() for column, cells in self.quoted_cells.items()}

    def _describe_cell(self, feature: Feature, row: int) -> str:
        """Return the words for one row's value of a feature, as nearly as possible as the user's table has it."""
        if feature.kind == "embedding":
            return feature.column
        value = self.numbers[row, self.model.schema.column_indices[feature.name][0]]
        if np.isnan(value) or (feature.kind == "code" and value == MISSING_CODE):
            return f"{feature.name} is blank"
        if len(feature.inputs) == 1 and feature.column in self._quoted_values:
            cell = str(self._quoted_values[feature.column][row]).strip()
            if len(cell) > MAX_QUOTED_CHARACTERS:
                cell = cell[:MAX_QUOTED_CHARACTERS] + "…"
            return f"{feature.name} = {cell}"
        if feature.derived:
            return f"{feature.name} = {value:.6g}"
        is_float32 = self.table.types.get(self.table.find(feature.name) or "") == pa.float32()
        number = np.float32(value) if is_float32 else float(value)
        return f"{feature.name} = {str(number).removesuffix('.0')}"

    def _word_reasons(self, column: str) -> list[list[Reason]]:
        """Return the words of each row's text that had most effect, found by group testing.

        Groups of a text's words are left out in turn. Those that mattered most are split again, down to single words.
        """
        cells = self._quoted_values.get(column, [""] * len(self.numbers))
        texts = [str(cell or "") for cell in cells]
        candidates = {row: words for row, words in enumerate(map(_distinct_words, texts)) if words}
        reasons_by_row: list[list[Reason]] = [[] for _ in texts]
        while candidates:
            groups_by_row = {row: _split_into_groups(words) for row, words in candidates.items()}
            effects_by_row = self._group_effects(column, texts, groups_by_row)
            candidates = {}
            for row, groups in groups_by_row.items():
                effects = effects_by_row[row]
                if all(len(group) == 1 for group in groups):
                    pairs = zip(groups, effects, strict=True)
                    reasons_by_row[row] = [Reason(f'{column} has "{word}"', effect) for (word,), effect in pairs]
                else:
                    candidates[row] = []
                    for index in sorted(np.argsort(effects, kind="stable")[-KEPT_WORD_GROUPS:]):
                        candidates[row] += groups[index]
        return reasons_by_row

    def _group_effects(
        self, column: str, texts: list[str], groups_by_row: dict[int, WordGroups]
    ) -> dict[int, list[float]]:
        """Return the effect of leaving each group of words out of its row's text. All rows take each turn together."""
        effects_by_row: dict[int, list[float]] = {row: [] for row in groups_by_row}
        features = [feature for feature in self._uncached_text_features if feature.column == column]
        for turn in range(max(map(len, groups_by_row.values()))):
            rows = np.array([row for row, groups in groups_by_row.items() if turn < len(groups)])
            shortened = [_without_words(texts[row], groups_by_row[row][turn]) for row in rows]
            occluded_numbers = self.numbers[rows]
            occluded_texts = {name: text[rows] for name, text in self.texts.items()}
            for feature in features:
                if feature.derived:
                    indices = self.model.schema.column_indices[feature.name]
                    occluded_numbers[:, indices] = feature.derived.values_for_texts(self.table, pa.array(shortened))
                else:
                    occluded_texts[feature.name] = np.array(shortened, object)
            effects = self._effects(rows, occluded_numbers, occluded_texts)
            for row, effect in zip(rows.tolist(), effects.tolist(), strict=True):
                effects_by_row[row].append(effect)
        return effects_by_row

    @cached_property
    def _uncached_text_features(self) -> list[Feature]:
        """The features that read text, with no cache, since texts that nobody wrote have no place in the user's."""
        return [feature for feature in self.model.schema.with_cache(None).features if _reads_text(feature)]


def quoted_columns(schema: Schema, table: Table) -> dict[str, str]:
    """Return the table's own name for each column whose cells a reason may quote.

    A column of plain numbers is left out, since its values are among the features already.
    """
    names = {}
    for feature in schema.features:
        has_own_cell = feature.kind != "embedding" and len(feature.inputs) == 1
        if not (_reads_text(feature) or has_own_cell):
            continue
        name = table.find(feature.column)
        if name and not (feature.kind == "number" and _holds_plain_numbers(table, name)):
            names[feature.column] = name
    return names


def _holds_plain_numbers(table: Table, name: str) -> bool:
    """Return whether a column holds numbers, and not booleans or anything else that is only read as one."""
    return table.holds_numbers(name) and not pa.types.is_boolean(table.types[name])


def _reads_text(feature: Feature) -> bool:
    """Return whether a feature is a text, or is derived from one."""
    return feature.kind == "text" or bool(feature.derived and feature.derived.reads_text)


def _strongest_first(reasons: list[Reason]) -> list[Reason]:
    """Return the reasons that are strong enough to give: those for the prediction, and then those against it."""
    largest = max((abs(reason.effect) for reason in reasons), default=0)
    threshold = max(MIN_EFFECT, MIN_RELATIVE_EFFECT * largest)
    strong = [reason for reason in reasons if abs(reason.effect) >= threshold]
    return sorted(strong, key=lambda reason: (reason.effect < 0, -abs(reason.effect)))


def _distinct_words(text: str) -> list[str]:
    """Return each word of a text once, whatever its case: as it is first spelled, in the order of its last use."""
    spellings = {word.casefold(): word for word in reversed(WORD.findall(text))}
    return list(reversed(spellings.values()))


def _split_into_groups(words: list[str]) -> WordGroups:
    """Split the words into at most WORD_GROUPS runs of consecutive words."""
    size = math.ceil(len(words) / WORD_GROUPS)
    return [words[start : start + size] for start in range(0, len(words), size)]


def _without_words(text: str, words: list[str]) -> str:
    """Return the text without any use of these words, whatever its case."""
    left_out = {word.casefold() for word in words}
    return WORD.sub(lambda match: "" if match[0].casefold() in left_out else match[0], text)
