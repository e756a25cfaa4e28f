"""The labels that certify an accuracy are independent of the decision that they certify."""

import numpy as np
import pytest
from scipy.stats import binomtest

from dshift.decisions.rules import DecisionRule
from dshift.decisions.threshold_sample import ThresholdSample, tuning_half

ROWS = 600
TUNED_RULES = [
    DecisionRule("balanced"),
    DecisionRule("f1", code=1),
    DecisionRule("recall", goal=0.8, code=1),
    DecisionRule("precision", goal=0.8, code=1),
]
IS_TUNING = tuning_half(ROWS, None)
_rng = np.random.default_rng(0)
_chances = _rng.beta(0.3, 0.6, 2000 + ROWS)
TARGET, LABELED = np.split(np.column_stack([1 - _chances, _chances]), [2000])
LABELS = (_rng.random(ROWS) < LABELED[:, 1]).astype(int)


def sample_with(labels, is_tuning=IS_TUNING):
    return ThresholdSample(TARGET, 1.0, labeled_proba=LABELED, labels=labels, is_tuning_label=is_tuning)


@pytest.mark.parametrize("rule", TUNED_RULES, ids=lambda rule: rule.kind)
def test_no_label_both_tunes_a_decision_and_certifies_it(rule):
    decision = sample_with(LABELS).decision(rule)
    policy = sample_with(LABELS).acceptance_policy(decision, 0.9)
    assert policy.basis == "guarantee" and "from 300 labels" in policy.note and policy.share > 0

    other_tuning = sample_with(np.where(IS_TUNING, 1, LABELS))
    assert (other_tuning.decision(rule)(TARGET) != decision(TARGET)).any()
    assert other_tuning.acceptance_policy(decision, 0.9) == policy

    other_certifying = sample_with(np.where(IS_TUNING, LABELS, 1))
    assert (other_certifying.decision(rule)(TARGET) == decision(TARGET)).all()
    assert other_certifying.acceptance_policy(decision, 0.9).share < policy.share

    is_tested = ~IS_TUNING & policy.accepts(decision(LABELED), LABELED[np.arange(ROWS), decision(LABELED)])
    is_right = (decision(LABELED) == LABELS)[is_tested]
    assert binomtest(is_right.sum(), len(is_right), 0.9, alternative="greater").pvalue <= 0.1


def test_a_rule_that_is_not_tuned_is_certified_by_all_the_labels():
    sample = sample_with(LABELS)
    policy = sample.acceptance_policy(sample.decision(), 0.9)
    assert "from 600 labels" in policy.note
    assert policy == sample_with(LABELS, None).acceptance_policy(sample.decision(), 0.9)


def test_an_older_model_tunes_on_all_its_labels_and_so_gives_an_estimate():
    older = sample_with(LABELS, None)
    decision = older.decision(TUNED_RULES[2])
    assert decision.threshold == sample_with(LABELS, np.ones(ROWS, bool)).decision(TUNED_RULES[2]).threshold
    assert older.acceptance_policy(decision, 0.9).basis == "estimate"


def test_a_group_either_tunes_or_certifies():
    groups = np.random.default_rng(0).integers(100, size=ROWS)
    is_tuning = tuning_half(ROWS, groups)
    assert set(groups[is_tuning]).isdisjoint(groups[~is_tuning])
    assert is_tuning.mean() == pytest.approx(0.5, abs=0.02)
