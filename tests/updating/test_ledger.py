"""Late labels, from `score` to `update` and `rollback`, against a plain model of what the ledgers should hold."""

import datetime
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.data.files.location import Location
from dshift.lifecycle.jobs import read_job, run_job
from dshift.lifecycle.ledger import Ledger, SetAsideReason
from dshift.lifecycle.updates import update as updating
from dshift.pipeline import predict as predictions
from tests import helpers

JOB = """
[predict]
run = "run"
input = "{date}.csv"
out = "predictions/{date}.parquet"
keep = ["id"]
history = "history"
[score]
labels = "labels.csv"
key = "id"
date = "night"
[update]
"""
STORED = Path(__file__).parents[1] / "stored"


def customers(seed, cause="a", count=160, likeness=0):
    """The same ones every night. No two rows have the same `a`."""
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 2)), columns=["a", "b"])
    table["b"] += likeness * table.a
    return table.assign(id=[f"C{i:04}" for i in range(count)], label=np.where(table[cause] > 0, "yes", "no"))


def flipped(labels):
    return labels.map({"yes": "no", "no": "yes"})


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    customers(0, count=300).to_parquet(folder / "source.parquet")
    dshift.select(folder / "source.parquet", "label", candidates="subsets:1", ignore=["id"], out=folder / "run")
    return folder


@pytest.fixture
def here(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first / "run", "run")
    Path("job.toml").write_text(JOB)


def night(day, batch=None, labels=None):
    date = datetime.date(2030, 1, day)
    if batch is not None:
        batch.drop(columns="label").to_csv(f"{date}.csv", index=False)
    Path("labels.csv").unlink(missing_ok=True)
    if labels is not None:
        labels.to_csv("labels.csv", index=False)
    return run_job(read_job(Location.of("job.toml"), date)).get("outcome_of_update")


def in_the_run():
    """The rows of each entry that is not set aside, by reading its files."""
    folders = [folder for folder in sorted(Path("run").glob("labels/*/*")) if not list(folder.glob("set-aside*"))]
    tables = [pd.read_parquet(folder / "rows.parquet") for folder in folders]
    return [dict(zip(table.a.astype(float), table.label, strict=True)) for table in tables]


def scores():
    dates = {record["batch"]: record["date"] for record in map(read, Path("history/batches").iterdir())}
    return {
        dates[score["batch"]]: (score["matched"], score["accuracy"])
        for score in map(read, Path("history").glob("scores/*"))
    }


def read(file):
    return json.loads(file.read_text())


class PlainLedger:
    def __init__(self):
        self.entries, self.aside, self.models = [], [], [[]]

    def bring(self, labels):
        standing = {row: label for entry in self.entries for row, label in entry.items()}
        news = {row: label for row, label in labels.items() if standing.get(row) != label}
        for entry in self.aside:
            if all(labels.get(row, label) == label for row, label in entry.items()):
                news = {row: label for row, label in news.items() if row not in entry}
        self.entries += [news] if news else []

    def roll_back(self):
        last = self.models.pop()
        brought = [entry for entry in last if not any(entry is other for other in self.models[-1])]
        self.aside += brought
        self.entries = [entry for entry in self.entries if not any(entry is other for other in brought)]


@pytest.mark.parametrize("seed", range(2))
def test_random_sequences_of_labels_and_rollbacks_match_a_plain_ledger(seed, here):
    rng, plain, batches, known, guesses, rollbacks = np.random.default_rng(seed), PlainLedger(), {}, {}, {}, 0
    changed = set()
    for day in range(1, 8):
        batches[date := f"2030-01-0{day}"] = customers([seed, day], "b", likeness=0.8)
        lines = []
        for of_night, batch in list(batches.items())[-4:-1]:
            some = batch.sample(frac=rng.uniform(0.2, 0.7), random_state=rng)  # so some come again
            some = some.assign(label=some.label.mask(rng.random(len(some)) < 0.03, flipped(some.label)))
            came = dict(zip(some.a, some.label, strict=True))
            changed |= {of_night} if came.items() - known.get(of_night, {}).items() else set()
            known[of_night] = known.get(of_night, {}) | came
            if rng.random() < 0.3:
                dshift.score(f"predictions/{of_night}.parquet", some[["id", "label"]], key="id", history="history")
            else:
                lines.append(some[["id", "label"]].assign(night=of_night))
        before = dshift.load("run").result["fingerprint"]
        for _ in range(rng.integers(1, 3)):
            night(day, batches[date], pd.concat(lines) if lines else None)
        guesses[date] = dict(
            zip(batches[date].a, pd.read_parquet(f"predictions/{date}.parquet").prediction, strict=True)
        )
        if rng.random() < 0.5:
            Path(f"{date}.csv").unlink()
        for of_night in sorted(changed):
            plain.bring(known[of_night])
        changed.clear()
        if dshift.load("run").result["fingerprint"] != before:
            plain.models.append(list(plain.entries))
            if rng.random() < 0.5 or not rollbacks:
                assert dshift.rollback("run").result["fingerprint"] == before
                plain.roll_back()
                rollbacks += 1

        assert in_the_run() == plain.entries
        assert scores() == {
            date: (len(labels), pytest.approx(np.mean([guesses[date][row] == label for row, label in labels.items()])))
            for date, labels in known.items()
        }
    assert rollbacks and b"C00" not in b"".join(file.read_bytes() for file in Path("history").rglob("*.*"))


def test_keys_that_recur_need_a_date_and_the_others_are_kept(here):
    Path("job.toml").write_text(JOB.replace('date = "night"\n', "").replace("predictions/{date}", "latest"))
    Path("job.toml").write_text("overwrite = true\n" + Path("job.toml").read_text())  # no predictions stay a night
    night(1, first := customers(1))
    with pytest.raises(ValueError, match=r"100 keys .* several batches.* score\.date"):
        night(2, customers(2)[:100], first[["id", "label"]])
    assert scores()["2030-01-01"][0] == 60 and len(scores()) == 1
    Path("job.toml").write_text(Path("job.toml").read_text().replace("[update]", 'date = "{date-1}"\n[update]'))
    night(2, None, first[["id", "label"]])
    assert scores()["2030-01-01"][0] == 160 and len(scores()) == 1 and list(map(len, in_the_run())) == [60, 100]
    assert not any("id" in pd.read_parquet(file) for file in Path("run").rglob("*.parquet"))


def test_rerunning_an_earlier_date_undoes_no_label_correction(here):
    night(1, batch := customers(1, count=50))
    right = batch[["id", "label"]].assign(night="2030-01-01")
    night(2, customers(2), slips := right.assign(label=flipped(right.label)))
    night(3, customers(3), right)
    night(2, None, slips)
    assert scores()["2030-01-01"][1] > 0.9 and in_the_run()[-1] == dict(zip(batch.a, batch.label, strict=True))


def test_copies_of_batches_go_when_no_more_labels_can_come(here):
    Path("job.toml").write_text(JOB.replace("[update]", "days = 1\n[update]"))
    for day in (1, 2, 3):
        night(day, customers(day))
    for folder in ("run/batches", "history/predictions"):
        assert sorted(path.name[:10] for path in Path(folder).iterdir()) == ["2030-01-02", "2030-01-03"]


def survey(count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.choice(list("pqr"), count) for name in "abc"})
    return table.assign(id=seed * 10**6 + np.arange(count), label=(table.a == "p") ^ (rng.random(count) < 0.2))


@pytest.mark.parametrize("with_id", [False, True])
def test_rows_that_are_equal_by_chance_are_told_from_resent_ones(with_id, tmp_path):
    source, late = survey(300, 0), survey(60, 1)
    source.to_parquet(tmp_path / "source.parquet")
    dshift.select(tmp_path / "source.parquet", "label", candidates="columns:a,b,c", ignore=["id"], out=tmp_path / "run")

    def new_rows(table):
        table = table.sample(frac=1, random_state=0) if with_id else table.drop(columns="id")
        table.to_csv(tmp_path / "late.csv", index=False)
        return helpers.dshift("update", tmp_path / "run", tmp_path / "late.csv").stdout.split()[4]

    assert new_rows(pd.concat([source, late[:20]])) == "20"
    assert new_rows(pd.concat([source, late])) == "60"
    assert new_rows(pd.concat([source, late.assign(label=late.label ^ (late.index < 5))])) == "60"
    assert new_rows(survey(30, 2)) == "90"
    assert [len(pd.read_parquet(file)) for file in sorted(tmp_path.rglob("rows.parquet"))] == [20, 40, 5, 30]


def test_a_correction_of_the_source_replaces_its_label_and_is_never_held_out(first, here):
    source = pd.read_parquet(first / "source.parquet")
    assert "update" not in dshift.update("run", source[:120].assign(label=flipped(source.label))).result
    result = dshift.update("run", customers(1, "b", 2000)).result
    assert result["update"]["rows"] == 500
    shutil.rmtree("run")
    dshift.select(first / "source.parquet", "label", candidates="columns:a,b", ignore=["id"], out="run")
    corrected = source.assign(label=source.label.mask(source.a > 1, "maybe"))
    late = (late := customers(1, count=200)).assign(label=late.label.mask(late.a > 1, "maybe"))
    result = dshift.update("run", pd.concat([corrected, late])).result
    assert result["update"]["rates"][0] == 1 and result["rows"]["source"] == 300 + 150


def test_a_file_that_is_sorted_by_its_label_is_judged_on_every_class(here):
    figures = dshift.update("run", customers(1, "b", 800).sort_values("label")).result["update"]
    assert figures["challenger"] > 0.9 and 0.35 < figures["champion"] < 0.65


def test_labels_that_looked_like_noise_count_once_more_like_them_have_come(here):
    late = customers(1, "b", 700)
    scarcely = late.assign(
        label=late.label.mask((late.index >= 75) & (late.index < 100) & (late.index % 2 == 1), flipped(late.label))
    )
    assert "update" not in dshift.update("run", scarcely[:100]).result and not in_the_run()
    result = dshift.update("run", late[100:]).result
    assert len(result["update"]["labels"]) == 2 and result["selected"]["columns"] == ["b"]
    assert dshift.update("run", late).result == result and len(list(Path("run").glob("labels/*/*/cleared*"))) == 2


def test_labels_that_follow_a_column_which_the_champion_ignores_are_not_noise(here):
    assert dshift.update("run", customers(1, "b", 200)).result["selected"]["columns"] == ["b"]
    (entry,) = Ledger(Location.of(next(Path("run/labels").iterdir()))).entries()
    entry.set_aside(SetAsideReason.NOISE)  # as an overlapping update would, that had fewer of them
    assert [each.set_aside_reason for each in Ledger(entry.folder.parent).entries()] == [None]


def test_a_job_killed_before_its_receipt_finishes_with_the_updated_model(here, monkeypatch):
    customers(1).drop(columns="label").to_csv("2030-01-01.csv", index=False)
    job = read_job(Location.of("job.toml"), datetime.date(2030, 1, 1))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(predictions, "package_versions", lambda: 1 / 0)
        run_job(job)
    assert Path("predictions/2030-01-01.parquet").exists()
    model = dshift.update("run", customers(2, "b", 600))
    run_job(job)
    assert list(pd.read_parquet("predictions/2030-01-01.parquet").prediction) == list(model.predict(customers(1)))


def test_many_small_tables_give_the_same_update_as_one_large_one(here):
    shutil.copytree("run", "other")
    late = customers(1, "b", 600)
    many, one = dshift.update("run", [late[i : i + 20] for i in range(0, 600, 20)]), dshift.update("other", late)
    assert many.result["update"]["rows"] == one.result["update"]["rows"] == 150 and len(in_the_run()) == 30
    np.testing.assert_allclose(many.predict_proba(late), one.predict_proba(late), atol=0.05)  # each is a batch


def test_an_update_that_is_overtaken_goes_on_against_the_new_model(here, monkeypatch):
    take_over, others = (
        updating._take_over,
        [threading.Thread(target=dshift.update, args=("run", customers(2, "b", 400)))],
    )

    def overtaken(*given):
        for other in [others.pop()] if others else []:
            other.start()
            other.join()
        take_over(*given)

    monkeypatch.setattr(updating, "_take_over", overtaken)
    assert dshift.update("run", customers(1, "b", 600)).result["selected"]["columns"] == ["b"]
    assert list(map(len, in_the_run())) == [600, 400] and not Path("run/work").exists()


@pytest.mark.parametrize("release", ["0.4", "0.5"])
def test_the_labels_of_an_earlier_release_carry_on(release, tmp_path):
    run, source = (
        shutil.copytree(STORED / release / "raw" / "updated", tmp_path / "run"),
        STORED / release / "job/source.csv",
    )
    (had,) = map(pd.read_parquet, run.rglob("rows.parquet"))
    more = had[:30].assign(a=had.a + 0.001)
    pd.concat([had, more]).to_csv(tmp_path / "late.csv", index=False)
    assert "30 rows are new" in helpers.dshift("update", run, tmp_path / "late.csv", "--source", source).stdout
    dshift.rollback(run)
    assert len(dshift.update(run, had, source=source).result["update"]["labels"]) == 2
