"""Decision rules, selective classification, estimated metrics and explanations match known answers."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dshift
from dshift.decisions.rules import DecisionRule, fit_decision_rule
from dshift.errors import InputError
from dshift.methods.confidence_intervals import CONFIDENCE_LEVEL
from dshift.methods.learn_then_test import learn_then_test_threshold
from dshift.methods.metrics import auc_and_average_precision
from tests import helpers


def claims(rows, seed):
    """A tenth are fraud."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    fraud = X @ [1.5, 1, 0] - 3.2 + rng.logistic(size=rows) > 0
    return pd.DataFrame(X, columns=["amount", "haste", "noise"]).assign(label=np.where(fraud, "fraud", "fine"))


TARGET = claims(8000, 2)
FRAUD = TARGET.label == "fraud"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    dshift.select(claims(4000, 0), "label", target=claims(3000, 1), decide="recall:fraud=0.8", out=folder)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return dshift.load(run)


def test_the_decision_rule_is_stored_and_no_prediction_depends_on_its_batch(model):
    assert metrics.recall_score(FRAUD, model.predict(TARGET) == "fraud") == pytest.approx(0.8, abs=0.06)
    whole, few = (
        model.predict_frame(rows, accept=0.95, explain=2) for rows in (TARGET[:500], TARGET[:500][FRAUD[:500]])
    )
    pd.testing.assert_frame_equal(whole.loc[few.index], few)
    assert list(model.predict_frame(TARGET[:5])) == ["prediction", "confidence", "supported"]


def test_the_estimated_error_is_that_of_the_decision_rule(model):
    error = np.mean(model.predict(TARGET) != TARGET.label)
    assert error > 0.15  # the likeliest class is wrong half as often
    for estimated in (model.result, model.check(TARGET)):
        assert estimated["target_error"]["estimate"] == pytest.approx(error, abs=0.04)


def test_each_decision_rule_meets_its_objective_and_changes_no_probability(model):
    rules = ("accuracy", "balanced", "f1:fraud", "precision:fraud=0.8")
    frames = {rule: model.predict_frame(TARGET, decide=rule, probabilities=True) for rule in rules}
    said = {rule: frame.prediction == "fraud" for rule, frame in frames.items()}
    for rule, score in zip(
        rules, (metrics.accuracy_score, metrics.balanced_accuracy_score, metrics.f1_score), strict=False
    ):
        assert max(rules, key=lambda other: score(FRAUD, said[other])) == rule
    assert metrics.precision_score(FRAUD, said[rules[3]]) == pytest.approx(0.8, abs=0.08)
    assert all(frame.probability_fraud.equals(frames["accuracy"].probability_fraud) for frame in frames.values())
    with pytest.warns(UserWarning, match="cannot be reached.*best"):
        model.predict_frame(TARGET[:5], decide="precision:fraud=1")


def test_a_cost_matrix_in_any_order_sets_the_threshold_and_must_be_complete(model, tmp_path):
    (file := tmp_path / "costs.csv").write_text("truth,fraud,fine\nfine,1,0\nfraud,0,9\n")
    frame = model.predict_frame(TARGET, decide=f"costs:{file}", probabilities=True)
    assert ((frame.prediction == "fraud") == (frame.probability_fraud > 0.1)).all()
    for content, message in (
        ("t,fraud,fine\nfine,1,0\n", "one row for each"),
        ("t,fraud,fine\nfine,1,\nfraud,0,9", "no cost"),
    ):
        file.write_text(content)
        with pytest.raises(InputError, match=message):
            model.predict_frame(TARGET, decide=f"costs:{file}")


@pytest.mark.parametrize(
    "options", [{"decide": "f1:froud"}, {"decide": "recall:fraud=80"}, {"accept": 90}, {"explain": 0}]
)
def test_bad_options_are_named(model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        model.predict_frame(TARGET[:5], **options)


def test_accepted_rows_reach_the_requested_accuracy_and_a_job_accepts_the_same(run, model, tmp_path):
    frame = model.predict_frame(TARGET, accept=0.97, decide="accuracy")
    assert (frame.prediction == TARGET.label)[frame.accepted].mean() > 0.96 and frame.accepted.mean() > 0.4
    TARGET.to_parquet(tmp_path / "t.parquet")
    job = f'[predict]\nrun="{run}"\ninput="t.parquet"\nout="p.parquet"\naccept=0.97\ndecide="accuracy"\n'
    (tmp_path / "job.toml").write_text(job + "[gates]\nmin_recall={fraud=0.7}\nmin_auc={fraud=0.7}")
    said = helpers.dshift("run", "job.toml", status=3, cwd=tmp_path).stderr
    assert "estimated recall of 'fraud'" in said and "auc" not in said
    assert pd.read_parquet(tmp_path / "p.parquet").accepted.equals(frame.accepted)


def test_metrics_estimated_without_labels_are_near_the_measured_ones(model):
    checked, rows = model.check(TARGET), TARGET.assign(id=TARGET.index)
    scored = dshift.score(model.predict_frame(rows, keep=["id"], probabilities=True), rows, key="id", label="label")
    for name in ("precision", "recall", "f1", "auc", "average_precision"):
        low, high = scored["classes"][1]["ranges"][name]
        assert low < scored["classes"][1][name] < high
        assert checked["expected"][1][name] == pytest.approx(scored["classes"][1][name], abs=0.07)
    assert checked["shares"][1]["low"] < FRAUD.mean() < checked["shares"][1]["high"]
    assert scored["shares"][1]["estimate"] == pytest.approx(FRAUD.mean(), abs=1e-4)
    assert [line["name"] for line in model.result["importances"]] == ["amount", "haste", "noise"]


def test_a_dict_is_predicted_as_one_row(model):
    rows = TARGET[:3].to_dict("records")
    assert (model.predict_proba(rows) == model.predict_proba(TARGET[:3])).all()
    assert (model.predict_proba(rows[0]) == model.predict_proba(TARGET[:1])).all()


def test_half_of_many_target_labels_are_reserved_to_guarantee_selective_accuracy():
    labeled = claims(600, 3)
    model = dshift.ShiftClassifier(random_state=0).fit(claims(1000, 0), "label", TARGET[:1000], labeled)
    frame = model.predict_frame(TARGET, accept=0.93)
    assert frame.attrs["promise"]["basis"] == "guarantee" and model.result_["validation"]["targets"][0]["labels"] == 300
    assert (frame.prediction == TARGET.label)[frame.accepted].mean() > 0.93
    tuned = model.predict_frame(TARGET, accept=0.9, decide="f1:fraud").attrs["promise"]
    assert tuned["basis"] == "guarantee" and "from 150 labels" in tuned["note"]


@pytest.mark.parametrize("labels", [100, 300, 1000])
@pytest.mark.parametrize("overconfidence", [1, 1.5, 3])
def test_learn_then_test_fails_no_more_often_than_its_confidence_level_allows(labels, overconfidence):
    rng, broken, accepted = np.random.default_rng(labels), 0, 0
    confidence = 1 - rng.beta(0.6, 2, 2000) / 2
    truly = 1 - np.minimum(overconfidence * (1 - confidence), 0.5)
    for _ in range(300):
        rows = rng.integers(2000, size=labels)
        kept = confidence >= learn_then_test_threshold(
            confidence, confidence[rows], rng.random(labels) < truly[rows], 0.9
        )
        broken, accepted = broken + (kept.any() and truly[kept].mean() < 0.9), accepted + kept.mean()
    assert broken / 300 <= 1 - CONFIDENCE_LEVEL and (overconfidence > 1 or accepted / 300 > 0.4)


def test_a_planted_cause_ranks_first_in_a_rows_explanation():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(5000, 20)), columns=[f"x{i}" for i in range(20)])
    cause = np.where(rng.random(5000) < 0.2, rng.integers(6, size=5000), -1)
    table["channel"] = np.where(cause == 5, "phone", rng.choice(["web", "shop"], 5000))
    table.iloc[:, :5] += 5 * (cause[:, None] == np.arange(5))
    model = dshift.ShiftClassifier(random_state=0).fit(table[:4000], cause[:4000] >= 0)
    positive = np.flatnonzero(cause[4000:] >= 0) + 4000
    first = model.predict_frame(table.loc[positive], explain=3).reason_1.str.split(" ").str[0]
    assert (first == table.columns[[0, 1, 2, 3, 4, 20]][cause[positive]]).mean() > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_ranking_metrics_equal_scikit_learns_and_the_f1_threshold_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    chances = rng.random(200).round(2)
    positive, proba = rng.random(200) < chances, np.column_stack([1 - chances, chances])
    expected = metrics.roc_auc_score(positive, chances), metrics.average_precision_score(positive, chances)
    assert auc_and_average_precision(chances, positive) == pytest.approx(expected)

    def f1(called):
        return chances[called].sum() / (called.sum() + chances.sum())

    called = fit_decision_rule(DecisionRule("f1", code=1), proba, proba[:0], np.arange(0))(proba) == 1
    assert f1(called) == pytest.approx(max(f1(chances >= cut) for cut in chances))


def test_a_row_that_is_not_supported_is_never_accepted(model):
    frame = model.predict_frame(TARGET[:200].assign(amount=-1234567), accept=0.9, explain=1)
    assert frame.confidence.min() > 0.95 and not frame.supported.any() and not frame.accepted.any()
    assert frame.reason_1.mode()[0] == "amount = -1234567"


def test_score_tells_its_own_columns_and_files_from_others(model, tmp_path):
    times = pd.date_range("2030-01-01", periods=300, freq="h", tz="Asia/Tokyo")
    rows = TARGET[:300].assign(id=times, probability_of_rain=0.5)
    said, late, out = (tmp_path / f"{name}.csv" for name in ("said", "late", "out"))
    rows[["id", "label"]].to_csv(late, index=False)
    model.write_predictions(rows, said, keep=["id", "probability_of_rain"])
    scored = dshift.score(said, late, key="id", out=out)
    assert scored["matched"] == 300 and len(scored["shares"]) == 2 and "was not found" in scored["warnings"][-1]
    assert list(pd.read_csv(out)) == ["id", "probability_of_rain", "label"]
    with pytest.raises(InputError, match="holds labelled rows"):
        model.write_predictions(rows, out)


@pytest.mark.parametrize("kind", ["Int64", "boolean", "int64[pyarrow]"])
def test_nullable_labels_come_back_as_they_were_given(kind):
    rows, y = TARGET[:200].drop(columns="label"), FRAUD[:200].astype(int).astype(kind)
    for labels in (y, y.mask(y.index == 0)):
        classes = dshift.ShiftClassifier("subsets:3").fit(rows, labels).classes_
        assert repr(classes.tolist()) == ("[False, True]" if kind == "boolean" else "[0, 1]")
