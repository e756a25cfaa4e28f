"""A saved classifier meets a later batch: estimating its error there, and fitting its adapters afresh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dshift.adaptation.classifier import NO_ADAPTER, NO_DOMAIN, Classifier, TargetDomains, subset_of_rows
from dshift.adaptation.error_estimate import ErrorEstimate, mean_over_domains
from dshift.adaptation.fitting import SAMPLE_ROWS, AdaptedDomain, adapt
from dshift.adaptation.supervised import LabeledRows
from dshift.arrays import Array, indices_by_key, normalise_rows
from dshift.candidates.candidate import RowsFor
from dshift.methods.cbpe import excess_error
from dshift.methods.moment_matching import MIN_DOMAIN_ROWS
from dshift.methods.shift_diagnosis import LABEL_SHIFT
from dshift.methods.sinkhorn_scaling import sinkhorn_class_weights
from dshift.policy import DEFAULT_POLICY, Policy

MAX_ESTIMATED_DOMAINS = 10  # of a batch's, the largest
ESTIMATE_ROWS = 2000  # of each of those
MAX_SAMPLED_CELLS = 2**19  # rows times classes


def adaptable_domains(keys: Array | None, rows: int) -> list[tuple[int, Array]]:
    """Return the key and the row indices of each domain that is large enough to adapt to, largest first.

    With no `keys`, or no such domain, all the rows are one domain.
    """
    everything = [(NO_DOMAIN, np.arange(rows))]
    if keys is None:
        return everything
    groups = sorted(indices_by_key(keys), key=len, reverse=True)
    large = [group for group in groups if len(group) >= MIN_DOMAIN_ROWS or len(groups) == 1]
    return [(int(keys[group[0]]), group) for group in large] or everything


def realign_classifier(
    model: Classifier,
    rows_for: RowsFor,
    keys: Array | None,
    total_rows: int,
    labeled_for: Callable[[int, Array], LabeledRows | None],
    policy: Policy = DEFAULT_POLICY,
) -> Classifier:
    """Return the classifier with adapters that are fitted afresh to each domain of a batch.

    Args:
        model: The classifier.
        rows_for: A random sample of the batch.
        keys: The hash of each sampled row's domain, if the batch names those.
        total_rows: The size of the whole batch.
        labeled_for: Takes a domain's key and its row indices, and returns any labelled rows that speak for it.
        policy: The tuned constants.
    """
    encoded = model.geometry.encoded(rows_for)
    if model.pool:
        model = replace(model, pool=model.pool.realigned(model.geometry.source.alignment(encoded)))
    samples = {key: indices[:SAMPLE_ROWS] for key, indices in adaptable_domains(keys, len(encoded))}
    adapters = tuple(
        adapt(model, subset_of_rows(rows_for, indices), total_rows, labeled_for(key, indices), policy).adapter
        for key, indices in samples.items()
    )
    domains = TargetDomains.from_samples(
        list(samples), [encoded[indices] for indices in samples.values()], encoded.shape[1]
    )
    fresh = replace(model, domains=domains, adapters=adapters)
    if keys is None or NO_DOMAIN in model.domains.keys:
        return fresh
    if NO_DOMAIN in domains.keys:  # no domain of the batch is large enough
        return model if np.isin(keys, model.domains.keys).any() else fresh

    # A known domain with too few rows in this batch keeps its adapter.
    kept = np.flatnonzero(~np.isin(model.domains.keys, domains.keys))
    kept_adapters = tuple(model.adapters[index] for index in kept)
    return replace(model, domains=domains.joined(model.domains, kept), adapters=adapters + kept_adapters)


class BatchEstimate(NamedTuple):
    """What to expect of a batch's predictions.

    Attributes:
        error: The error of the classes that are likeliest by `corrected_proba`.
        corrected_proba: The sample's probabilities at the batch's own class prior, if there has only been label shift.
    """

    error: ErrorEstimate
    corrected_proba: Array


def estimate_batch(
    model: Classifier,
    rows_for: RowsFor,
    keys: Array | None,
    proba: Array,
    total_rows: int,
    unchanged: bool,
    policy: Policy = DEFAULT_POLICY,
) -> BatchEstimate:
    """Estimate the model's error on an unlabelled batch, domain by domain.

    A stale adapter is confident and wrong, so its own confidence is no guide. Its predictions are judged by the
    probabilities of an adapter that is fitted to this very batch.

    Args:
        model: The classifier.
        rows_for: A random sample of the batch.
        keys: The hash of each sampled row's domain, if the batch names those.
        proba: The model's probabilities for the first rows of the sample.
        total_rows: The size of the whole batch.
        unchanged: Whether the batch looks like the target, so that the target's labels still speak for it.
        policy: The tuned constants.
    """
    routes = model.domains.route(model.geometry, rows_for, keys)
    domain_keys = routes if keys is None and len(model.adapters) > 1 else keys
    errors = []
    sizes = []
    label_shifted = list[AdaptedDomain]()
    for _, indices in adaptable_domains(domain_keys, len(routes))[:MAX_ESTIMATED_DOMAINS]:
        sampled = indices[:ESTIMATE_ROWS]
        sample = subset_of_rows(rows_for, sampled)
        prediction = model.predict(sample, None if keys is None else keys[sampled])
        measured = model.adapter_at(routes[indices[0]]).measured
        if unchanged and measured:
            error, expected_then = measured
            excess = 1 - prediction.confidence.mean() - expected_then
        else:
            fresh = adapt(model, sample, total_rows, None, policy)
            error = fresh.error
            excess = excess_error(fresh.proba, prediction.codes)
            if fresh.diagnosis.kind == LABEL_SHIFT:
                label_shifted.append(fresh)
        errors.append(error.shifted(float(excess)))
        sizes.append(len(indices))

    if 2 * len(label_shifted) <= len(errors):
        return BatchEstimate(mean_over_domains(errors, sizes), proba)

    prior = np.vstack([fresh.proba for fresh in label_shifted]).mean(axis=0, dtype=np.float64)
    corrected_proba = normalise_rows(proba * sinkhorn_class_weights(proba + 1e-12, prior))
    error = mean_over_domains([fresh.error for fresh in label_shifted], [len(fresh.proba) for fresh in label_shifted])
    return BatchEstimate(error, corrected_proba)


def unadapted_share(model: Classifier, rows_for: RowsFor, keys: Array | None, labeled_keys: Sequence[int]) -> float:
    """Return the share of some rows whose domain has neither an adapter nor labels, if the model adapts to any."""
    if not any(adapter.adapts for adapter in model.adapters):
        return 0.0
    is_unadapted = model.domains.route(model.geometry, rows_for, keys) == NO_ADAPTER
    if keys is not None:
        is_unadapted &= ~np.isin(keys, [*labeled_keys, *(model.pool.domains if model.pool else ())])
    return float(is_unadapted.mean())


def predicted_row_count(classes: int) -> int:
    """Return how many of the first rows of a batch's sample are predicted, to estimate its metrics."""
    return max(500, min(2 * SAMPLE_ROWS, MAX_SAMPLED_CELLS // classes))
