"""The pure functions that decide, on statistics that are written out here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics

from dshift.adaptation import error_estimate
from dshift.adaptation.adapter import DomainRows
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.strategies import NO_ADAPTATION, STRATEGIES, find_strategy
from dshift.adaptation.trials import DomainValidation, Trial
from dshift.arrays import log_softmax
from dshift.methods.bbse import bbse_class_prior
from dshift.methods.cross_validation import Split
from dshift.methods.duplicate_detection import first_occurrences
from dshift.methods.metrics import brier_scores, held_out_metrics
from dshift.methods.sinkhorn_scaling import sinkhorn_class_weights
from dshift.methods.stacking import BaseModel, residual_gram, select_members, stacking_weights
from dshift.methods.stratified_sampling import stratified_prefix
from dshift.pipeline.selection import verdict
from dshift.policy import DEFAULT_POLICY as POLICY

ALIGNED = find_strategy("aligned")


def trial(gain, error=0.3, expected=0.3):
    errors = np.full(len(STRATEGIES), np.nan)
    errors[[NO_ADAPTATION, ALIGNED]] = error, error - gain
    return Trial("", 1000, 0.1, errors, errors, np.full_like(errors, expected))


@pytest.mark.parametrize(
    ("gains", "strategy"),
    [
        ([0.05] * 3, ALIGNED),
        ([0] * 3, NO_ADAPTATION),
        ([0.005] * 3, NO_ADAPTATION),
        ([0.3, -0.08], NO_ADAPTATION),
        ([0.3], NO_ADAPTATION),
    ],
    ids=["a clear gain", "a tie", "a gain within luck", "domains that disagree", "one domain"],
)
def test_adaptation_is_chosen_only_on_a_clear_gain_in_several_held_out_domains(gains, strategy):
    assert DomainValidation(tuple(map(trial, gains)), True).proven_strategies(POLICY.adaptation)[0].tolist() == [
        strategy
    ]


def test_held_out_domains_apply_only_to_a_target_with_no_more_class_skew():
    trials = trial(0.1), trial(0.1)
    assert DomainValidation(trials, True).applies_to(0.1, POLICY.adaptation)
    assert not DomainValidation(trials, True).applies_to(0.5, POLICY.adaptation)
    assert not DomainValidation(trials, False).applies_to(0.1, POLICY.adaptation)


def test_the_error_estimate_is_debiased_by_held_out_domains_and_covers_90_percent():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        *misses, own = rng.normal(0.05, 0.05, 17)
        validation = DomainValidation(tuple(trial(0, error=0.2 + miss, expected=0.2) for miss in misses), True)
        found = error_estimate.from_domains(
            validation, NO_ADAPTATION, expected=0.3, disagreement=0, rows=5000, policy=POLICY.error
        )
        held.append((found.low <= 0.3 + own <= found.high, found.estimate))
    assert 0.85 < np.mean(held, axis=0)[0] < 0.96 and np.mean(held, axis=0)[1] == pytest.approx(0.34, abs=0.005)


@pytest.mark.parametrize("sign", ["disagreement", "contested", "uncovered"])
def test_the_error_interval_widens_with_each_sign_of_shift(sign):
    still = {"expected": 0.3, "disagreement": 0, "policy": POLICY.error, "contested": 0, "uncovered": 0, "rows": 1000}
    still["has_domains"] = False
    before, after = error_estimate.from_confidence(**still), error_estimate.from_confidence(**still | {sign: 0.2})
    assert after.high - after.low > before.high - before.low


@pytest.mark.parametrize("labels", [0, 30])
@pytest.mark.parametrize(("learned", "name"), [(True, "needs"), (False, "decided")])
def test_a_wide_error_interval_leaves_only_the_learned_search_undecided(learned, name, labels):
    error, truth = ErrorEstimate(0.2, 0.1, 0.36, "labels" if labels else "assumption", ""), np.arange(labels) % 2
    inputs = verdict.VerdictInputs(True, error, True, truth, np.zeros(labels, bool), has_learned_maps=learned)
    assert verdict.judge(inputs, POLICY.verdict)[0].startswith(name)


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
def test_the_verdict_follows_from_the_evidence(informative, basis, width, has_target, adapted, apart, name):
    error, nothing = ErrorEstimate(0.2, 0.15, 0.15 + width, basis, ""), np.zeros(0, int)
    inputs = verdict.VerdictInputs(
        informative, error, has_target, nothing, nothing, is_adapted=adapted, disagreement=apart
    )
    assert verdict.judge(inputs, POLICY.verdict)[0] == name


def signals_and_labels():
    """Two maps that are as good as each other, one that is useless, and a copy of the second."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=4000)
    odds = [(2 * labels - 1 + rng.normal(size=4000) * noise) * 2 / noise**2 for noise in (1.2, 1.25, 50)]
    return np.array([np.exp(log_softmax(np.column_stack([0 * own, own]))) for own in (*odds, odds[1])]), labels


def test_ensemble_selection_drops_useless_members_and_costly_redundant_ones():
    proba, labels = signals_and_labels()
    gram = residual_gram(proba, labels, np.ones(4000)) / 0.25
    models = [BaseModel(str(i), 1, cost, False) for i, cost in enumerate((1e-6, 1e-6, 1e-6, 1e-4))]
    members = [
        select_members(gram, 0.25, models, max_members=size, source_rows=rows, table_rows=rows, policy=POLICY.ensemble)
        for size, rows in ((9, 1000), (9, 10**6), (1, 1000))
    ]
    assert members == [[0, 1, 3], [0, 1], [0]]


def test_stacking_weights_shrink_on_few_rows_and_minimise_the_brier_score_on_many():
    proba, labels = signals_and_labels()
    gram = residual_gram(proba[:3], labels, np.ones(4000))
    models = [BaseModel(str(i), 1, 0, False) for i in range(3)]
    small, large = (stacking_weights(gram / 0.25, models, rows, POLICY.ensemble) for rows in (1000, 10**7))
    grid = np.random.default_rng(0).dirichlet([0.5] * 3, 2000)
    losses = [brier_scores(np.tensordot(weights, proba[:3], 1), labels).mean() for weights in (large, *grid)]
    assert losses[0] == pytest.approx(large @ gram @ large) and losses[0] <= min(losses[1:]) + 1e-5
    assert small.min() > 0.1 and large[2] < 0.01


def test_bbse_recovers_the_class_prior_and_sinkhorn_scaling_matches_a_given_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000) + np.where(rng.random(20_000) < 0.9, 1, -1)
    shares, even = np.exp(log_softmax(np.column_stack([-x, x]))), np.array([0.5, 0.5])
    class_proba = np.array(
        [np.exp(log_softmax(np.outer(rng.normal(side, 1, 20_000), [-1, 1]))).mean(axis=0) for side in (-1, 1)]
    )
    np.testing.assert_allclose(bbse_class_prior(class_proba, shares, even), [0.1, 0.9], atol=0.02)
    held = shares * sinkhorn_class_weights(shares, even)
    np.testing.assert_allclose((held / held.sum(axis=1, keepdims=True)).mean(axis=0), even, atol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_recall_precision_and_auc_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    shares, labels, weights = rng.dirichlet([1] * 3, 200).round(1), rng.integers(3, size=200), rng.random(200)
    found, guesses = held_out_metrics(shares, labels, weights, shares.argmax(axis=1), 1.0), shares.argmax(axis=1)
    assert found.recalls == pytest.approx(metrics.recall_score(labels, guesses, average=None, sample_weight=weights))
    assert found.precisions == pytest.approx(
        metrics.precision_score(labels, guesses, average=None, sample_weight=weights)
    )
    assert found.aucs == pytest.approx(
        [metrics.roc_auc_score(labels == c, shares[:, c], sample_weight=weights) for c in range(3)]
    )


@pytest.mark.parametrize("seed", range(10))
def test_no_split_trains_on_a_validation_row_its_duplicate_its_domain_or_its_future(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(150, 3))[rng.integers(150, size=400)]
    labels, groups, originals = (
        rng.integers(3, size=400),
        rng.integers(rng.integers(2, 9), size=400),
        first_occurrences(rows),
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


def test_rows_that_are_equal_by_chance_are_not_taken_for_duplicates():
    coarse = np.random.default_rng(0).integers(20, size=(1000, 2)).astype(float)
    assert (first_occurrences(coarse) == np.arange(1000)).all()


def test_a_stratified_sample_keeps_a_rare_class_at_its_true_weight():
    labels = np.r_[np.zeros(9990, int), np.ones(10, int)]
    rows, weights = stratified_prefix(np.arange(10_000), 500, labels, np.ones(10_000))
    assert labels[rows].sum() == 10 and np.average(labels[rows], weights=weights) == pytest.approx(0.001, rel=0.01)


def test_two_threads_predict_their_own_rows_concurrently():
    both_inside = threading.Barrier(2, timeout=20)
    ensemble = SimpleNamespace(member_log_proba=lambda _: both_inside.wait(), combine=int)
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: DomainRows(None, None, ensemble, ensemble, None, None).unadapted, range(2))
        assert sorted(answers) == [0, 1]
