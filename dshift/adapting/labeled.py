"""An adapter for a domain that has a few labels: they choose among the strategies, and then correct the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.classifier import Classifier
from dshift.adapting.corrections import Uncorrected, fit_corrections
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.strategies import Adaptation
from dshift.adapting.validation import close_to_best
from dshift.arrays import Array

PRIOR_WORTH = 50  # in labels: what all that is known without them counts for
HEAD_START = 0.02  # in Brier score, of the strategy that would be taken without labels
CLOSE = 0.005


def corrected_by(
    model: Classifier,
    sample: DomainRows,
    unlabeled: Adapter,
    others: Sequence[int],
    by_domains: bool,
    labeled: DomainRows,
    labels: Array,
) -> tuple[Adapter, Array]:
    """`unlabeled` is what would be done without labels, and `others` the strategies that may be taken in its place.

    Also returns the mistakes under cross-validation.
    """
    adaptations = {part.number: part for part in unlabeled.adaptations}
    adaptations |= {n: Adaptation.fit(n, sample, model.prior) for n in others if n not in adaptations}
    merits = HEAD_START * (np.array(list(adaptations)) == unlabeled.number)
    if by_domains:
        merits = np.nan_to_num(model.validation.gains[list(adaptations)])
    refit_shares = np.array([0, model.refitter.share, 1]) if model.refitter and sample.adapter.refit else None
    choose = _chooser(sample.adapter, list(adaptations.values()), merits, refit_shares, labeled, labels)

    def uncorrected(known: Array) -> tuple[Uncorrected, Uncorrected]:
        adapter = choose(known)
        return labeled.uncorrected(adapter), sample.uncorrected(adapter)

    corrections, cross_validated = fit_corrections(uncorrected, labels, model.sample)
    adapter = replace(choose(np.arange(len(labels))), corrections=corrections)
    return adapter, cross_validated.argmax(axis=1) != labels


def _chooser(
    blank: Adapter,
    adaptations: Sequence[Adaptation],
    merits: Array,
    refit_shares: Array | None,
    labeled: DomainRows,
    labels: Array,
) -> Callable[[Array], Adapter]:
    """From some of the labelled rows to the adapter that they favour, along with each strategy's merit.

    The strategies are judged once their mean mistake is taken out, since a correction will do that much.
    """
    answers = np.array([adaptation(labeled) for adaptation in adaptations])
    truth = np.eye(answers.shape[2])[labels]

    def briers(proba: Array, known: Array) -> Array:
        mistakes = truth[known] - proba[:, known]
        others = (mistakes.sum(axis=1, keepdims=True) - mistakes) / (len(known) + 10)
        return ((mistakes - others) ** 2).sum(axis=(1, 2)) / 2

    def choose(known: Array) -> Adapter:
        scores = (PRIOR_WORTH * merits - briers(answers, known)) / (PRIOR_WORTH + len(known))
        best, weights = close_to_best(scores, CLOSE)
        adapter = replace(blank, adaptations=tuple(adaptations[place] for place in best), weights=weights)
        if refit_shares is None:
            return adapter
        # The refit's share is the mean of a few, each as likely as it fits the labels.
        chosen = np.tensordot(weights, answers[best], 1)
        losses = briers(chosen + refit_shares[:, None, None] * (labeled.refitted - chosen), known)
        likelihoods = np.exp(2 * (losses.min() - losses))
        return replace(adapter, refit_share=float(refit_shares @ likelihoods / likelihoods.sum()))

    return choose
