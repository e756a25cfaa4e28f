"""Fitting an adapter to one domain of the target, by the strategy that the trials and any labels favour."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dshift.adapting import estimate
from dshift.adapting.adapter import Adapter
from dshift.adapting.classifier import Classifier
from dshift.adapting.corrections import Uncorrected, fit_corrections
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.geometry import widest_axes
from dshift.adapting.refitting import REFITTED
from dshift.adapting.strategies import LEAVE_ALONE, STRATEGIES, Adaptation
from dshift.adapting.trials import TEMPERATURES, signature_of
from dshift.adapting.validation import close_to_best
from dshift.arrays import Array
from dshift.maps.alignment import LEAST_ROWS
from dshift.maps.candidate import RowsFor
from dshift.maps.recipe import NARROW_COLUMNS
from dshift.selection.pooling import LARGE_ROWS
from dshift.selection.target_error import TargetError, from_labels

SAMPLE_ROWS = 4000  # of a target's domain
TRIALS_WORTH = 50  # in labels
CLOSE_ON_LABELS = 0.005
SHIFTED = 0.1  # how far a target's mean must have moved, in the source's spread, for linear maps to be refitted
STRANDED = 0.4  # the share of a target that aligning must bring back among the source
Labeled = tuple[RowsFor, Array]


@dataclass(frozen=True)
class Adapted:
    adapter: Adapter
    gains: Array  # that the trials promise for each strategy
    error: TargetError
    proba: Array  # of the sample
    label_mistakes: Array  # on each labelled row, of an adapter that was chosen and fitted without its fold


def adapt(model: Classifier, rows_for: RowsFor, total_rows: int, labeled: Labeled | None = None) -> Adapted:
    """`rows_for` is a sample of a domain that has `total_rows` in all."""
    sample = _sample_of(model, rows_for)
    signature = signature_of(sample, sample.encoded, model.geometry, model.prior)
    merits = _merits(model, sample, signature, total_rows)
    if _is_stranded(model, sample):
        merits[[strategy.scaling != "aligned" for strategy in STRATEGIES]] = -np.inf
    elif _wants_refit(model, sample, signature, total_rows):
        assert model.refitter
        sample.adapter = replace(sample.adapter, refit=model.refitter.fit(rows_for), refit_share=model.refitter.share)
    mistakes = np.zeros(0, bool)
    if labeled is None:
        adapter, error = _by_trials(model, sample, signature, merits, total_rows)
    else:
        adapter, mistakes = _by_labels(model, sample, merits, model.rows(labeled[0], sample.adapter), labeled[1])
        error = from_labels(mistakes)
    sample.adapter = adapter
    proba = sample.corrected(adapter) if model.can_adapt else model.space.predict(sample)[0]
    if labeled is not None:
        adapter = replace(adapter, measured=(error, _doubt(proba)))
    gains = model.validation.gains(model.validation.relevance(signature))
    return Adapted(_trimmed(model.space.fitted(adapter, sample)), gains, error, proba.astype(np.float32), mistakes)


def _doubt(proba: Array) -> float:
    return 1 - float(proba.max(axis=1).mean())


def _sample_of(model: Classifier, rows_for: RowsFor) -> DomainRows:
    """Under an adapter that holds what every strategy shares: the alignments, and the target's own axes."""
    layers = model.geometry.layers(rows_for)
    axes, alignments = widest_axes(layers), model.committees[-1].alignments(rows_for)
    blank = Adapter.left_alone(len(model.prior))
    places = axes(layers).astype(np.float32)
    return model.rows(rows_for, replace(blank, alignments=alignments, axes=axes, sample_places=places))


def _is_small(sample: DomainRows) -> bool:
    rows, classes = sample.alone.shape
    return rows < 50 + 15 * classes


def _merits(model: Classifier, sample: DomainRows, signature: Array, total_rows: int) -> Array:
    merits = model.validation.merits(signature, total_rows, _is_small(sample))
    if len(sample.encoded) < LEAST_ROWS:
        merits[np.arange(len(STRATEGIES)) != LEAVE_ALONE] = -np.inf
    return merits


def _has_collapsed(sample: DomainRows, prior: Array) -> bool:
    """Whether a common class is all but absent unless the rows are aligned."""
    alone, aligned = sample.alone.argmax(axis=1), sample.aligned.argmax(axis=1)
    absent = np.bincount(alone, minlength=len(prior)) < len(alone) * prior / 5
    return bool(absent[aligned].mean() > 0.3)


def _is_stranded(model: Classifier, sample: DomainRows) -> bool:
    """Whether the rows lie beyond the source, all to one side, and aligning brings them back among it. What the model
    says of them as they are is then worth nothing. A target that truly has few classes lies within the source.

    Where there are real domains, they decide. In a wide table, nearness says too little.
    """
    rows, columns = sample.encoded.shape
    if (
        model.validation.has_domains
        or rows < LEAST_ROWS
        or columns > NARROW_COLUMNS
        or not _has_collapsed(sample, model.prior)
    ):
        return False
    aligned = model.geometry.source.alignment(sample.encoded)(sample.encoded)
    return model.space.coverage(sample.encoded) < model.space.coverage(aligned) - STRANDED


def _wants_refit(model: Classifier, sample: DomainRows, signature: Array, total_rows: int) -> bool:
    if not (model.refitter and model.space.suits(REFITTED)) or len(sample.encoded) < LEAST_ROWS:
        return False
    worth_its_time = model.refitter.share > 0.05 + 0.35 * min(1.0, total_rows / LARGE_ROWS)
    return bool(
        worth_its_time
        and signature[1] > SHIFTED
        and not model.validation.may_lack_classes(signature, _is_small(sample))
    )


def _by_trials(
    model: Classifier, sample: DomainRows, signature: Array, merits: Array, total_rows: int
) -> tuple[Adapter, TargetError]:
    validation = model.validation
    numbers, weights = validation.choice(merits, total_rows)
    best, adaptations = int(numbers[0]), tuple(Adaptation.fit(int(number), sample, model.prior) for number in numbers)
    temperature = validation.best_temperature(validation.relevance(signature), best) if model.can_adapt else 0
    adapter = replace(sample.adapter, adaptations=adaptations, weights=weights, temperature=TEMPERATURES[temperature])
    doubt = _doubt(sample.adapted(replace(adapter, refit_share=0.0)))  # the trials know nothing of a refit
    return adapter, estimate.from_confidence(validation, signature, best, temperature, doubt, len(sample.encoded))


def _by_labels(
    model: Classifier, sample: DomainRows, merits: Array, labeled: DomainRows, labels: Array
) -> tuple[Adapter, Array]:
    """Also the mistakes under cross-validation."""
    if not model.can_adapt:
        return sample.adapter, model.space.predict(labeled)[0].argmax(axis=1) != labels
    choose = _chooser(sample, merits, labeled, labels, model.prior)

    def uncorrected(known: Array) -> tuple[Uncorrected, Uncorrected]:
        adapter = choose(known)
        return labeled.uncorrected(adapter), sample.uncorrected(adapter)

    corrections, cross_validated = fit_corrections(uncorrected, labels)
    adapter = replace(choose(np.arange(len(labels))), corrections=corrections)
    return adapter, cross_validated.argmax(axis=1) != labels


def _chooser(
    sample: DomainRows, merits: Array, labeled: DomainRows, labels: Array, prior: Array
) -> Callable[[Array], Adapter]:
    """From some of the labelled rows to the adapter that they favour, along with the trials.

    The strategies are judged once their mean mistake is taken out, since a correction will do that much.
    """
    numbers, blank = np.flatnonzero(np.isfinite(merits)), sample.adapter
    adaptations = [Adaptation.fit(int(number), sample, prior) for number in numbers]
    answers = np.array([adaptation(labeled) for adaptation in adaptations])
    truth = np.eye(len(prior))[labels]

    def briers(proba: Array, known: Array) -> Array:
        mistakes = truth[known] - proba[:, known]
        others = (mistakes.sum(axis=1, keepdims=True) - mistakes) / (len(known) + 10)
        return ((mistakes - others) ** 2).sum(axis=(1, 2)) / 2

    def choose(known: Array) -> Adapter:
        scores = (TRIALS_WORTH * merits[numbers] - briers(answers, known)) / (TRIALS_WORTH + len(known))
        best, weights = close_to_best(scores, CLOSE_ON_LABELS)
        adapter = replace(blank, adaptations=tuple(adaptations[place] for place in best), weights=weights)
        if not blank.refit:
            return adapter
        # The refit's share is the mean of a few, each as likely as it fits the labels.
        shares = np.array([0, blank.refit_share, 1])
        chosen = np.tensordot(weights, answers[best], 1)
        losses = briers(chosen + shares[:, None, None] * (labeled.refitted - chosen), known)
        likelihoods = np.exp(2 * (losses.min() - losses))
        return replace(adapter, refit_share=float(shares @ likelihoods / likelihoods.sum()))

    return choose


def _trimmed(adapter: Adapter) -> Adapter:
    """Without the target's sample, unless something will look a row's neighbours up in it."""
    if adapter.corrections or adapter.novelty or any(part.strategy.structure for part in adapter.adaptations):
        return adapter
    return replace(adapter, axes=None, sample_places=None)
