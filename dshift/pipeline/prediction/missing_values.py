"""Missing columns and missing values at prediction time, each weighed by its column's permutation importance.

A table that lacks a column is read as if all of that column's values were missing. A row that lacks most of what the
model needs is still predicted, but is marked as unsupported.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dshift import registry
from dshift.arrays import Array
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.data.tables.views import PaddedTable
from dshift.learners.examples import MISSING_CODE
from dshift.monitor.findings import BREAKS

# In a column that is missing in more of the source's rows than this, a missing value is a value like any other.
RARELY_MISSING_SHARE = 0.05
MAX_LOST_IMPORTANCE = 0.5  # of the model's total, for a row to be supported


def pad_missing_columns(model: FittedModel, table: Table) -> Table:
    """Return the table with a column of missing values for each column that the model reads and the table lacks.

    Where that would hide a mistake, the table is returned as it is, to be refused when it is read.
    """
    schema = model.schema
    missing = [] if table.partial_overlap else [name for name in schema.columns if not table.find(name)]
    if not missing:
        return table
    is_another_table = missing == schema.columns
    is_read_by_position = schema.unnamed_widths and table.unnamed_width
    if is_another_table or is_read_by_position:
        return table
    # The check could not report the lack of a column of which the model keeps no record.
    checked = set(model.reference.names)
    if any(feature.name not in checked and set(feature.inputs) & set(missing) for feature in schema.features):
        return table
    embedding_widths = {
        feature.name: feature.width
        for feature in schema.features
        if feature.kind == "embedding" and not feature.derived
    }
    return PaddedTable(table, {name: embedding_widths.get(name) for name in missing})


def refuse_missing_columns(model: FittedModel, table: Table, missing: tuple[str, ...]) -> None:
    """Raise an InputError if any of the columns that the table lacks is so important that its loss breaks a batch.

    This is for answers that come with no status, and so could not say that the batch is broken. A model may lack a
    column whose missing values it repairs.
    """
    reference = model.reference
    avoided = {repair.feature for repair in model.repairs.columns if repair.fault in ("blank", "missing")}
    filled_shares = 1 - np.nan_to_num(reference.source.summary.blank)
    for name, harm in zip(reference.names, reference.reliance * filled_shares, strict=True):
        if harm >= BREAKS and name not in avoided:
            for column in set(model.schema.by_name[name].inputs).intersection(missing):
                table.require(column, "the model leans on it: add it")


class _TextImportance(NamedTuple):
    """A text feature's share of the model's importance, and whether the source's rows nearly all have that text."""

    share: float
    is_rarely_missing: bool


class MissingValueCheck:
    """Tells whether rows have the values that a model needs. Without those, it predicts from the class prior alone."""

    def __init__(self, model: FittedModel) -> None:
        schema = model.schema
        reference = model.reference
        features = [schema.by_name[name] for name in reference.names]
        is_rarely_missing = np.nan_to_num(reference.source.summary.blank) < RARELY_MISSING_SHARE
        importance = reference.reliance / (reference.reliance.sum() or 1)

        # These have an entry for each feature that is read as numbers. Its first column shows whether it is missing.
        numeric = [index for index, feature in enumerate(features) if feature.width]
        self._first_columns = np.array([schema.column_indices[features[index].name][0] for index in numeric], int)
        self._importance = importance[numeric]
        self._importance_if_missing = (importance * is_rarely_missing)[numeric]
        self._code_indices = np.flatnonzero([features[index].kind == "code" for index in numeric])

        self._text_importance = {
            feature.name: _TextImportance(importance[index], is_rarely_missing[index])
            for index, feature in enumerate(features)
            if feature.kind == "text"
        }
        self._vocabularies = reference.words
        self._sees_every_feature = len(features) == len(schema.features)

    def has_enough(self, numbers: Array, texts: Mapping[str, Array]) -> Array:
        """Return whether each row has enough of its values to be supported.

        It has not if all of them are missing. Nor has it if over half of the model's importance lies on values that
        are missing, of a category that the source lacks, or of words that it lacks.

        Args:
            numbers: The rows as the model's schema read them, of shape (rows, columns).
            texts: Their texts, by feature.
        """
        is_missing = np.isnan(numbers)[:, self._first_columns]
        codes = numbers[:, self._first_columns[self._code_indices]]
        is_missing[:, self._code_indices] = codes == MISSING_CODE
        is_empty = is_missing.all(axis=1)
        lost_importance = (codes == UNSEEN_CODE) @ self._importance[self._code_indices]
        if is_missing.any():
            lost_importance = lost_importance + is_missing @ self._importance_if_missing

        for name, importance in self._text_importance.items():
            has_no_text = texts[name] == ""
            is_empty &= has_no_text
            is_lost = has_no_text & importance.is_rarely_missing
            if name in self._vocabularies:
                is_lost = is_lost | registry.ngrams.is_unfamiliar(texts[name], *self._vocabularies[name])
            lost_importance = lost_importance + importance.share * is_lost
        return (lost_importance <= MAX_LOST_IMPORTANCE) & ~(is_empty & self._sees_every_feature)
