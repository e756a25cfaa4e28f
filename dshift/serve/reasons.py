"""`--explain`: the features that moved each row's prediction most, as its columns' names and values."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dshift.adapt.classifier import Classifier, Prediction
from dshift.arrays import Array
from dshift.candidates.encoders import BLANK
from dshift.features.schema import Feature
from dshift.store.models import FittedModel

LEAST_TRIED = 8


def strongest(
    suspicion: Array, proba_without: Callable[[Array], Array], proba: Array, codes: Array, count: int
) -> Array:
    """For each row, the places of `count` features, strongest first.

    Each row's few most suspect features are put back to their usual values, one at a time, and are ranked by how far
    that lowers the log odds of its prediction. So the cost does not grow with the table's width. `suspicion` is
    (rows, features), and `proba_without` takes one feature's place for each row.
    """
    rows = np.arange(len(codes))

    def log_odds(chances: Array) -> Array:
        return np.log(chances[rows, codes] + 1e-9) - np.log1p(1e-9 - chances[rows, codes])

    tried = np.argsort(-suspicion, axis=1, kind="stable")[:, : max(LEAST_TRIED, count + 3)]
    falls = np.column_stack([log_odds(proba) - log_odds(proba_without(places)) for places in tried.T])
    return np.take_along_axis(tried, np.argsort(-falls, axis=1, kind="stable")[:, :count], 1)


def reasons_of(
    model: FittedModel,
    classifier: Classifier,
    numbers: Array,
    texts: dict[str, Array],
    keys: Array | None,
    prediction: Prediction,
    count: int,
) -> list[list[str | None]]:
    """`count` columns of reasons, which are None past the number of features."""
    schema, features = model.schema, model.schema.features
    usual, suspicion = _usual_and_suspicion(model, numbers)
    if keys is None and len(classifier.adapters) > 1:  # a changed row must stay in its domain
        places = classifier.domains.places(classifier.geometry, partial(schema.take, numbers, texts), None)
        keys = classifier.domains.keys[places]
    owners = np.repeat(np.arange(len(features)), [feature.width for feature in features])

    def proba_without(places: Array) -> Array:
        changed = np.where(owners == places[:, None], usual, numbers)
        blanked = {f.name: np.where(places == i, "", texts[f.name]) for i, f in enumerate(features) if f.kind == "text"}
        return classifier.predict(partial(schema.take, changed, blanked), keys).proba

    best = strongest(suspicion, proba_without, prediction.proba, prediction.codes, count)
    cells = [schema.take(numbers, texts, [feature.name])[:, 0] for feature in features]
    reasons: list[list[str | None]] = [
        [_in_words(features[place], cells[place][row]) for row, place in enumerate(places)]
        for places in best.T.tolist()
    ]
    return reasons + [[None] * len(numbers)] * (count - len(reasons))


def _usual_and_suspicion(model: FittedModel, numbers: Array) -> tuple[Array, Array]:
    """The usual row; and for each row and feature, how unusual it is times how much the model leans on it."""
    schema, reference = model.schema, model.reference
    summary, usual = reference.usuals[-1].summary, schema.mean.copy()
    suspicion = np.full((len(numbers), len(schema.features)), np.inf)  # a text or an embedding is always tried
    order = {name: i for i, name in enumerate(reference.names)}
    for place, feature in enumerate(schema.features):
        if feature.kind not in ("number", "code"):
            continue
        i, column = order[feature.name], schema.places[feature.name][0]
        if feature.kind == "code":
            usual[column] = np.nan_to_num(summary.typical[i])
            oddness = 2.0 * (numbers[:, column] != usual[column])
        else:
            usual[column] = summary.typical[i] if summary.varied[i] < 0.5 else summary.mean[i]
            gaps = np.abs(numbers[:, column] - usual[column]) / (np.nan_to_num(summary.spread[i]) or 1)
            oddness = np.nan_to_num(gaps, nan=2)
        suspicion[:, place] = np.minimum(oddness, 4) * (reference.reliance[i] + 0.05)
    return usual, suspicion


def _in_words(feature: Feature, value: float | str) -> str:
    if feature.kind == "embedding":
        return feature.column
    if isinstance(value, str):
        return f"{feature.name} = {value[:40]}{'…' * (len(value) > 40)}" if value else f"{feature.name} is blank"
    if np.isnan(value) or (feature.kind == "code" and value == BLANK):
        return f"{feature.name} is blank"
    if feature.kind == "code":
        return f"{feature.name} = {('', 'a new value', *feature.categories)[int(value)]}"
    return f"{feature.name} = {value:.6g}" if abs(value) < 1e4 else f"{feature.name} = {round(float(value), 2):.15g}"
