"""The pure functions that decide, on statistics that are written out here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics

from dshift.adapting import estimate
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.strategies import LEAVE_ALONE, STRATEGIES, Strategy
from dshift.adapting.structure import prior_factors
from dshift.adapting.trials import TEMPERATURES, Trial
from dshift.adapting.validation import RESOLUTION, Validation
from dshift.arrays import log_softmax
from dshift.selection import verdict
from dshift.selection.held_out import HeldOutRows
from dshift.selection.pooling import Applicant, members_of
from dshift.selection.quality import quality_of
from dshift.selection.split import Split, first_rows, originals_of
from dshift.selection.target_error import TargetError

ALIGNED = STRATEGIES.index(Strategy("aligned", None, None))
HERE, THERE = np.zeros(len(RESOLUTION)), 10 * RESOLUTION


def trial(gain, signature=HERE, kind="whole", error=0.3, doubt=0.3):
    errors = np.full(len(STRATEGIES), np.nan)
    errors[[LEAVE_ALONE, ALIGNED]] = error, error - gain
    by_temperature = np.tile(errors[:, None], len(TEMPERATURES))
    return Trial(kind, "", 1000, signature, errors, by_temperature, np.full_like(by_temperature, doubt))


def chosen(trials, signature=HERE, has_domains=True):
    validation = Validation(tuple(trials), has_domains)
    return validation.choice(validation.merits(signature, 1000), 1000)[0][0]


@pytest.mark.parametrize(
    ("gains", "strategy"),
    [([0.05] * 3, ALIGNED), ([0] * 3, LEAVE_ALONE), ([0.001] * 3, LEAVE_ALONE), ([0.1, -0.08], LEAVE_ALONE)],
    ids=["a clear gain", "a tie", "a gain within the price", "a loss outweighs a like gain"],
)
def test_a_step_must_earn_its_place(gains, strategy):
    assert chosen(map(trial, gains)) == strategy


def test_the_pseudo_targets_that_resemble_the_target_decide():
    trials = [trial(0.2, HERE, "drift"), trial(-0.5, THERE, "classes"), trial(0, THERE / 2)]
    assert chosen(trials, HERE, False) == ALIGNED and chosen(trials, THERE, False) == LEAVE_ALONE


def test_real_domains_outweigh_made_up_shifts_and_random_rows_do_for_a_target_that_has_not_moved():
    trials, moved = [trial(-0.02), *[trial(0.1, kind="drift")] * 10], RESOLUTION / 2
    assert chosen(trials, moved) == LEAVE_ALONE and chosen(trials, moved, has_domains=False) == ALIGNED
    assert chosen(trials, HERE, has_domains=False) == LEAVE_ALONE


def test_the_estimate_is_corrected_by_the_misses_and_its_range_holds_nine_in_ten():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        *misses, own = rng.normal(0.1, 0.05, 7)
        validation = Validation(tuple(trial(0, error=0.2 + miss, doubt=0.2) for miss in misses), True)
        found = estimate.from_confidence(validation, HERE, LEAVE_ALONE, 0, doubt=0.3, rows=5000)
        held.append((found.low <= 0.3 + own <= found.high, found.estimate))
    assert 0.85 < np.mean(held, axis=0)[0] < 0.96 and np.mean(held, axis=0)[1] == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize(
    ("informative", "basis", "width", "has_target", "adapted", "apart", "name"),
    [
        (False, "domains", 0.1, True, True, 0, "no-candidate-fits"),
        (True, "domains", 0.1, False, False, 0, "decided-by-source"),
        (True, "domains", 0.5, False, False, 0, "needs-unlabeled"),
        (True, "assumption", 0.1, False, False, 0, "needs-unlabeled"),
        (True, "domains", 0.1, True, True, 0.5, "decided-by-unlabeled"),
        (True, "domains", 0.5, True, True, 0, "needs-labels"),
        (True, "assumption", 0.2, True, False, 0.5, "needs-labels"),
    ],
)
def test_verdicts(informative, basis, width, has_target, adapted, apart, name):
    error, nothing = TargetError(0.2, 0.15, 0.15 + width, basis, ""), np.zeros(0, int)
    grounds = verdict.Grounds(informative, error, has_target, nothing, nothing, adapted=adapted, disagreement=apart)
    assert verdict.judge(grounds)[0] == name


def test_a_map_that_is_useless_or_dear_and_redundant_is_left_out():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=4000)
    signals = [labels + rng.normal(size=4000) * noise for noise in (0.7, 0.9, 50)]
    evidence = np.array([log_softmax(np.column_stack([1 - own, own])) for own in (*signals, signals[1])]) + np.log(2)
    applicants = [Applicant(cost, False) for cost in (1e-6, 1e-6, 1e-6, 1e-4)]
    zeros, even = np.zeros(4000, int), np.log([0.5, 0.5])
    held = HeldOutRows(zeros, zeros, labels, np.ones(4000), zeros, zeros, even[None], even)
    members = [members_of(evidence, held, applicants, *limits) for limits in ((9, 1000), (9, 10**6), (1, 1000))]
    assert members == [[0, 1, 3], [0, 1], [0]]


def test_class_shares_are_found_without_labels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000) + np.where(rng.random(20_000) < 0.9, 1, -1)
    shares, even = np.exp(log_softmax(np.column_stack([-x, x]))), np.array([0.5, 0.5])
    np.testing.assert_allclose(prior_factors(shares, even, True) ** 2 * even, [0.1, 0.9], atol=0.02)
    held = shares * prior_factors(shares, even, False)
    np.testing.assert_allclose((held / held.sum(axis=1, keepdims=True)).mean(axis=0), even, atol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_quality_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    shares, labels, weights = rng.dirichlet([1] * 3, 200).round(1), rng.integers(3, size=200), rng.random(200)
    found, guesses = quality_of(shares, labels, weights), shares.argmax(axis=1)
    assert found.recalls == pytest.approx(metrics.recall_score(labels, guesses, average=None, sample_weight=weights))
    assert found.precisions == pytest.approx(
        metrics.precision_score(labels, guesses, average=None, sample_weight=weights)
    )
    assert found.aucs == pytest.approx(
        [metrics.roc_auc_score(labels == c, shares[:, c], sample_weight=weights) for c in range(3)]
    )


@pytest.mark.parametrize("seed", range(10))
def test_no_split_fits_on_a_scored_row_its_repeat_its_domain_or_its_future(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(150, 3))[rng.integers(150, size=400)]
    labels, groups, originals = (
        rng.integers(3, size=400),
        rng.integers(rng.integers(2, 9), size=400),
        originals_of(rows),
    )
    for split in (
        Split.by_row(labels, originals),
        Split.by_domain(groups, originals),
        Split.by_period(groups, originals),
    ):
        assert split.pairs()
        for fitted, scored in split.pairs():
            assert len(fitted) and not set(map(tuple, rows[fitted])) & set(map(tuple, rows[scored]))
            assert split.kind != "domains" or not set(groups[fitted]) & set(groups[scored])
            assert split.kind != "periods" or groups[fitted].max() < groups[scored].min()


def test_rows_that_are_equal_by_chance_are_no_repeats():
    coarse = np.random.default_rng(0).integers(20, size=(1000, 2)).astype(float)
    assert (originals_of(coarse) == np.arange(1000)).all()


def test_a_sample_keeps_a_rare_class_at_its_true_weight():
    labels = np.r_[np.zeros(9990, int), np.ones(10, int)]
    rows, weights = first_rows(np.arange(10_000), 500, labels, np.ones(10_000))
    assert labels[rows].sum() == 10 and np.average(labels[rows], weights=weights) == pytest.approx(0.001, rel=0.01)


def test_threads_label_their_own_rows_at_once():
    both_inside = threading.Barrier(2, timeout=20)
    committee = SimpleNamespace(proba=lambda _: both_inside.wait())
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: DomainRows(None, None, committee, committee, None).alone, range(2))
        assert sorted(answers) == [0, 1]
