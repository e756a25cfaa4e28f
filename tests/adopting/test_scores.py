"""The user's own model, given by its scores: as a candidate, and in `check`, `score`, `compare` and jobs."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, roc_auc_score

import dshift
from tests.adopting.claims import SCORES, claims, owners_mistakes, unlabelled
from tests.helpers import blobs
from tests.helpers import dshift as command

SOURCE = claims(3000, 0)
BATCH = claims(3000, 1)
JOB = """
[predict]
run = "run"
input = "{date}.parquet"
out = "said-{date}.csv"
keep = ["id"]
probabilities = true
history = "history"
metrics = "job.prom"

[score]
labels = "labels-{date-1}.csv"
key = "id"
"""


def select(source, out, **options):
    return dshift.select(source, "label", ignore=["id"], out=out, **{"scores": SCORES} | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    select(SOURCE, folder := tmp_path_factory.mktemp("scores") / "run")
    return folder


@pytest.fixture
def model(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dshift.load(shutil.copytree(run, "run"))


def run_night(day, drift=0.0, status=0):
    rows = claims(1000, 10 + day, drift)
    unlabelled(rows).to_parquet(f"2030-01-{day:02}.parquet")
    rows[["id", "label"]].to_csv(f"labels-2030-01-{day:02}.csv", index=False)
    return rows, command("run", "job.toml", "--date", f"2030-01-{day:02}", status=status).stderr


def test_the_model_is_a_candidate_and_dshift_beats_it_with_the_other_columns(model):
    assert "monitored model" in [candidate.name for candidate in model.result.candidates]
    assert np.mean(model.predict(BATCH) != BATCH.label) < owners_mistakes(BATCH).mean() - 0.03
    assert model.result.monitored.source_error.estimate == pytest.approx(owners_mistakes(SOURCE).mean(), abs=0.015)


def test_scores_that_know_more_than_the_columns_are_used(tmp_path):
    model = select(SOURCE.drop(columns="size"), tmp_path)
    assert np.mean(model.predict(BATCH) != BATCH.label) < owners_mistakes(BATCH).mean() - 0.03
    assert not model.result.monitored.is_in_sample


def test_a_check_estimates_its_error_auc_and_f1_under_covariate_shift(model):
    batch = claims(12_000, 2).query("abs(size) < 0.8")
    monitored = model.check(unlabelled(batch)).monitored
    error = owners_mistakes(batch).mean()
    assert error > owners_mistakes(SOURCE).mean() + 0.07
    assert monitored.target_error.estimate == pytest.approx(error, abs=0.03)
    assert monitored.target_error.low < error < monitored.target_error.high
    fraud = next(each for each in monitored.expected if each.name == "fraud")
    assert fraud.auc == pytest.approx(roc_auc_score(batch.label == "fraud", batch.p_fraud), abs=0.03)
    assert fraud.f1 == pytest.approx(f1_score(batch.label == "fraud", batch.p_fraud > 0.5), abs=0.04)


@pytest.mark.parametrize("out", ["said.parquet", "said.csv"])
def test_score_measures_it_as_scikit_learn_does_on_the_rows_that_it_answered(model, out):
    batch = BATCH.assign(p_fraud=BATCH.p_fraud.mask(BATCH.index % 100 == 0))
    model.write_predictions(unlabelled(batch), out, keep=["id", "region"], probabilities=True, history="history")
    monitored = dshift.score(out, batch[["id", "label"]], key="id", by="region", history="history").monitored
    answered = batch.dropna()
    assert monitored.matched == len(answered)
    assert monitored.error.value == pytest.approx(owners_mistakes(answered).mean())
    assert monitored.classes[0].auc == pytest.approx(roc_auc_score(answered.label == "fraud", answered.p_fraud))
    by_region = owners_mistakes(answered).groupby(answered.region).mean().to_dict()
    assert {each.value: each.error.value for each in monitored.by["region"]} == pytest.approx(by_region)
    assert monitored.estimated.low < monitored.error.value < monitored.estimated.high
    assert not monitored.drop.has_dropped


@pytest.mark.parametrize(
    "spell", [lambda flags: flags, lambda flags: np.where(flags, "fraud", "ok")], ids=["flag", "class"]
)
def test_decisions_take_the_place_of_the_likeliest_class(spell, tmp_path):
    source, batch = (rows.assign(flagged=spell(rows.p_fraud > 0.1)) for rows in (SOURCE, BATCH))
    model = select(source, tmp_path, decisions="flagged")
    error = owners_mistakes(batch, threshold=0.1).mean()
    assert model.check(unlabelled(batch)).monitored.target_error.estimate == pytest.approx(error, abs=0.03)
    assert dshift.compare(model, model, batch).monitored.other == pytest.approx(1 - error)
    assert model.check(batch.drop(columns="flagged")).status == "broken"
    assert np.array_equal(model.predict_proba(batch), model.predict_proba(batch.assign(flagged=batch.flagged[0])))


def test_decisions_that_know_more_than_the_scores_are_not_taken_for_mistakes(tmp_path):
    source, batch = (
        rows.assign(decided=np.where((rows.id % 2 == 0), rows.label, np.where(rows.p_fraud > 0.5, "fraud", "ok")))
        for rows in (SOURCE, BATCH)
    )
    estimate = select(source, tmp_path, decisions="decided").check(unlabelled(batch)).monitored.target_error
    assert estimate.estimate == pytest.approx(np.mean(batch.decided != batch.label), abs=0.04)


def test_compare_says_what_switching_would_gain(model):
    monitored = dshift.compare(model, model, BATCH).monitored
    gain = owners_mistakes(BATCH).mean() - np.mean(model.predict(BATCH) != BATCH.label)
    assert (monitored.better, monitored.difference) == ("run", pytest.approx(gain))


@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("missing", lambda rows: rows.drop(columns="p_fraud")),
        ("blank", lambda rows: rows.assign(p_fraud=np.nan)),
        ("blank", lambda rows: rows.assign(p_fraud=rows.p_fraud.mask(rows.index % 10 == 0))),
        ("invalid", lambda rows: rows.assign(p_fraud=100 * rows.p_fraud)),
    ],
)
def test_missing_or_invalid_scores_break_a_batch(model, fault, change):
    check = model.write_predictions(change(unlabelled(BATCH)), "said.parquet").check
    assert check.status == "broken" and "feed is at fault" in check.notes[0]
    assert ("p_fraud", fault) in [(column.name, column.fault) for column in check.columns]
    assert check.monitored.target_error.low <= owners_mistakes(BATCH).mean() <= check.monitored.target_error.high


def test_a_batch_of_few_rows_or_none_has_its_usual_error(model):
    usual = model.result.monitored.target_error.estimate
    for rows in (5, 0):
        assert model.check(unlabelled(BATCH)[:rows]).monitored.target_error.estimate == pytest.approx(usual)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SOURCE.assign(p_fraud=SOURCE["size"]), {}, "'p_fraud' has .*not logits"),
        (SOURCE.assign(p_fraud="high"), {}, "'p_fraud' has 'high'"),
        (SOURCE.assign(p_fraud=np.nan), {}, "no labelled row has all of 'p_fraud'"),
        (SOURCE.assign(p_ok=SOURCE.p_fraud), {"scores": SCORES | {"ok": "p_ok"}}, "add up to"),
        (SOURCE, {"scores": {"frud": "p_fraud"}}, "names 'frud', and the classes are 'fraud', 'ok'"),
        (SOURCE, {"scores": {"fraud": "p_frod"}}, "p_frod"),
        (SOURCE, {"scores": {"fraud": "label"}}, "another use"),
        (SOURCE, {"scores": "p_fraud"}, "such as fraud=p_fraud"),
        (SOURCE, {"decisions": "region"}, "`decisions` 'region' has .*the classes are"),
        (SOURCE, {"scores": None, "decisions": "region"}, "needs the same model's probabilities"),
        (SOURCE, {"target": BATCH.drop(columns="p_fraud")}, "p_fraud"),
        (SOURCE.assign(label=SOURCE.label.mask(SOURCE.age > 1, "late")), {}, "names one class of 3"),
    ],
)
def test_what_are_no_scores_is_refused(source, options, message, tmp_path):
    with pytest.raises(dshift.InputError, match=message):
        select(source, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_scores_of_the_models_own_training_rows_are_not_learned_from(tmp_path):
    columns = ["size", "age", "noise"]
    forest = RandomForestClassifier(30, random_state=0).fit(SOURCE[columns], SOURCE.label)
    source, batch, later = (
        rows.assign(p_fraud=forest.predict_proba(rows[columns])[:, 0]) for rows in (SOURCE, BATCH, claims(3000, 2))
    )
    model = select(source, tmp_path / "seen")
    assert model.result.monitored.is_in_sample and "own training rows" in " ".join(model.result.warnings)
    check = model.check(unlabelled(batch))
    assert check.target_error.estimate == pytest.approx(np.mean(model.predict(batch) != batch.label), abs=0.03)
    assert check.monitored.target_error.estimate == pytest.approx(owners_mistakes(batch).mean(), abs=0.03)
    assert not select(later, tmp_path / "unseen").result.monitored.is_in_sample


def test_scores_that_are_given_to_the_wrong_class_get_a_warning(model, tmp_path):
    assert "the right class" in " ".join(
        select(SOURCE[:500], tmp_path / "other", scores={"ok": "p_fraud"}).result.warnings
    )
    assert model.result.warnings == []


def test_many_classes_of_which_the_source_lacks_one_and_an_update_brings_it(tmp_path):
    def scored(rows):
        proba = np.exp(rows[list("abcd")].to_numpy() / 2)
        return rows.assign(**{f"p{code}": column for code, column in enumerate(proba.T / proba.sum(axis=1))})

    model = dshift.select(scored(blobs(600)), "label", scores={code: f"p{code}" for code in range(4)}, out=tmp_path)
    late = blobs(600, 1)
    late.loc[:150, ["a", "b", "c", "d", "label"]] = np.column_stack(
        [late[list("dddd")][:151] + np.array([0, 0, 0, 6]), np.full(151, 3)]
    )
    assert set(model.predict_frame(scored(late)).monitored_prediction) == {0, 1, 2, 3}
    updated = dshift.update(model, scored(late))
    assert list(updated.classes) == [0, 1, 2, 3] and updated.result.monitored == model.result.monitored
    assert updated.check(scored(late)).monitored.target_error.estimate < 0.05


def test_the_estimator_takes_scores_and_its_pickle_keeps_them():
    estimator = dshift.ShiftClassifier(scores=SCORES, ignore=["id"]).fit(unlabelled(SOURCE)[:800], SOURCE.label[:800])
    copy = pickle.loads(pickle.dumps(estimator))
    assert copy.check(unlabelled(BATCH)).monitored == estimator.check(unlabelled(BATCH)).monitored


def test_the_command_takes_a_class_that_has_an_equals_sign(tmp_path):
    SOURCE[:600].replace("fraud", "<=50K").to_csv(tmp_path / "source.csv", index=False)
    words = ["--source", "source.csv", "--label", "label", "--scores", "<=50K=p_fraud", "--out", "run", "--json"]
    result = json.loads(command("select", *words, cwd=tmp_path).stdout)
    assert result["settings"]["scores"] == {"<=50K": "p_fraud"} and result["monitored"]["source_error"]["high"] < 0.3


@pytest.mark.extended
def test_a_job_gates_charts_and_diagnoses_a_drop_of_the_monitored_model(model):
    Path("job.toml").write_text(JOB + "[update]\n[gates.monitored.measured]\nmax_error = 0.35\n")
    run_night(1)
    run_night(2, drift=4)
    assert "Why accuracy dropped" not in Path("history/report.html").read_text()
    _, log = run_night(3, drift=4, status=3)
    assert "that the monitored model has an error of" in log and "monitored model's accuracy has dropped" in log
    rows, _ = run_night(4, drift=4, status=3)

    gauges = dict(line.rsplit(" ", 1) for line in Path("job.prom").read_text().splitlines() if line[0] != "#")
    assert float(gauges['dshift_measured_monitored_accuracy_dropped{name="job"}']) == 1
    estimate = float(gauges['dshift_estimated_monitored_error_ratio{name="job"}'])
    assert estimate == pytest.approx(owners_mistakes(rows).mean(), abs=0.05) and estimate > 0.5
    page = Path("history/report.html").read_text()
    assert "Why accuracy dropped" in page and "The largest cause is concept drift" in page
    assert "switching would have changed the accuracy by +" in page


def test_a_gate_on_its_estimate_needs_no_labels_and_is_refused_without_scores(model):
    Path("job.toml").write_text(JOB + "[gates]\nmax_error = 0.9\n[gates.monitored]\nmin_recall = {fraud = 0.99}\n")
    assert "the monitored model's estimated recall of 'fraud'" in run_night(1, status=3)[1]
    select(SOURCE[:300], "run", scores=None, overwrite=True)
    assert "[gates.monitored] needs a run that was selected with" in run_night(2, status=2)[1]
