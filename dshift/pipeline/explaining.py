"""`--explain`: each row's reasons, as its columns' names and values."""

from functools import partial

import numpy as np

from dshift.adapting.classifier import Classifier, Prediction
from dshift.arrays import Array
from dshift.deciding.reasons import strongest
from dshift.io.columns.schema import Feature
from dshift.io.storage.model_file import FittedModel
from dshift.maps.encoders import BLANK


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
