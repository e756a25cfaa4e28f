"""Taking users' texts out of a model that is to be shared, without changing what it predicts.

A model keeps texts as they were written to look up a row's neighbours, to realign with its labelled target rows, and
to notice that a `python:` map has changed. Predicting needs none of those. Class names and categories always stay.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dshift.candidates.user import UserCall
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.store.models import FittedModel
from dshift.errors import InputError
from dshift.modalities.encoders.pretrained import TEXT, PretrainedEncoder, standard_probes

CONSENT_ADVICE = "If its texts may be shared, select again with examples=True."


def reads_text(schema: Schema) -> bool:
    """Return whether any feature is a free text, or is derived from one."""
    return any(
        feature.kind == "text" or (feature.derived and feature.derived.reads_text) for feature in schema.features
    )


def result_without_texts(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return a result without the rows that it shows, which earlier releases kept whether or not they were asked to."""
    return {**result, "views": {**result["views"], "neighbors": []}}


def model_without_texts(model: FittedModel) -> FittedModel:
    """Return a model that predicts the same, and in whose files is no text of the source or of the target.

    Raises:
        InputError: If it cannot predict without them.
    """
    text_features = {feature.name for feature in model.schema.features if feature.kind == "text"}
    if model.neighbors and model.neighbors.feature in text_features:
        model = replace(model, neighbors=None)
    # The labelled rows have every column of text that was tried, even if the model reads none.
    target_labels = {key: replace(rows, texts={}) for key, rows in model.target_labels.items() if not text_features}
    model = _with_standard_probes(replace(model, target_labels=target_labels))

    for part in records.walk_dataclasses(model):
        if any(_holds_text(getattr(part, field.name)) for field in dataclasses.fields(part)):
            name = f"python:{part.path}" if isinstance(part, UserCall) else type(part).__name__
            raise InputError(
                f"This model cannot be shared without the source's texts, on which {name} is fitted again whenever it "
                f"is loaded. Fit that yourself, and name the fitted object. {CONSENT_ADVICE}"
            )
    return model


def _holds_text(value: Any) -> bool:
    """Return whether a value is an array of texts other than the standard probes, or a collection that has one."""
    if isinstance(value, dict):
        return any(map(_holds_text, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    is_texts = isinstance(value, np.ndarray) and value.dtype == object
    return is_texts and not set(value.flat) <= set(_standard_texts())


def _standard_texts() -> list[str]:
    """Return the made-up texts on which any encoder may be checked."""
    return [probe.decode() for probe in standard_probes(TEXT)]


def _with_standard_probes(value: Any) -> Any:
    """Return a nested value in which each `python:` map of text is checked on made-up texts, and not the source's."""
    if isinstance(value, PretrainedEncoder) and len(value.probes):
        return _checked_on_standard_probes(value)
    if isinstance(value, UserCall):
        return _checked_on_standard_probes(value) if value.probe.dtype == object and not value.training else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return replace(value, **{name: _with_standard_probes(getattr(value, name)) for name in names})
    if isinstance(value, dict):
        return {key: _with_standard_probes(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_standard_probes, value))
    return value


def _checked_on_standard_probes(user_map: PretrainedEncoder | UserCall) -> PretrainedEncoder | UserCall:
    """Record a map's output on the standard probes, once its own probes have shown that it is unchanged."""
    try:
        user_map.verify()
        if isinstance(user_map, PretrainedEncoder):
            return replace(user_map, probes=np.zeros(0, object), probe_vectors=user_map.encode(standard_probes(TEXT)))
        probe = np.array(_standard_texts(), object)[:, None]
        return replace(user_map, probe=probe, expected=user_map(probe))
    except InputError as error:
        raise InputError(
            "This model checks a `python:` map on a few of the source's texts, and made-up ones could not take their "
            f"place: {str(error).rstrip('.')}. {CONSENT_ADVICE}"
        ) from error
