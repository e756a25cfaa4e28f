"""Random histories of a nightly job, and a plain model of what its ledgers should then hold.

A feed is where the job's batches and labels are: files, a Delta table or a database. Each has `job`, the lines of the
job file that name them, and can `put` a batch, `rearrange` one without changing a row, and `deliver` labels.
"""

import contextlib
import datetime
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import dshift
from dshift.data.files.location import Location
from dshift.lifecycle.jobs import read_job, run_job

JOB = """
[predict]
run = "run"
input = "{input}"
out = "predictions/{{date}}.parquet"
keep = ["id"]
history = "history"
metrics = "job.prom"
[score]
labels = "{labels}"
key = "id"
[update]
"""


def customers(seed, first=0, count=120, cause="b"):
    """No two have the same `a`. A model that has learned some of them is much better on those."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "b"])
    table["b"] += 0.5 * table.a
    is_yes = (table[cause] > 0) ^ (rng.random(count) < 0.05)
    return table.assign(id=[f"C{first + i:05}" for i in range(count)], label=np.where(is_yes, "yes", "no"))


def select_first_model(folder):
    customers(0, count=300, cause="a").to_parquet(folder / "source.parquet")
    dshift.select(folder / "source.parquet", "label", candidates="subsets:1", ignore=["id"], out=folder / "run")


def run_night(date, overwrite=False, file="job.toml"):
    return run_job(read_job(Location.of(file), datetime.date.fromisoformat(date)), overwrite)


def label_gauges(file="job.prom"):
    found = re.findall(r'dshift_labels_rows\{.*state="(\w+)"\} (\S+)', Path(file).read_text())
    return +Counter({state: int(float(count)) for state, count in found})


def scores(history="history"):
    """The count of labels and the accuracy of each score, by its batch's date."""
    dates = {record["batch"]: record["date"] for record in _read_all(f"{history}/batches")}
    found = [(dates[score["batch"]], (score["matched"], score["accuracy"])) for score in _read_all(f"{history}/scores")]
    assert len(dict(found)) == len(found), "a batch has two scores"
    return dict(found)


def _read_all(folder):
    return [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]


def ledger_rows(only=None, run="run"):
    """Each row in the run's ledger, as its `a` and its label, by reading its files."""
    files = sorted(Path(run).glob("labels/*/*/rows.parquet"))
    tables = [pd.read_parquet(file) for file in files if only is None or file.parent.name.partition("-")[2] in only]
    return [pair for table in tables for pair in zip(table.a.astype(float), table.label, strict=True)]


class ParquetFeed:
    job = JOB.format(input="batches/{date}", labels="labels.csv")

    def put(self, date, rows, parts=1):
        shutil.rmtree(f"batches/{date}", ignore_errors=True)
        Path(f"batches/{date}").mkdir(parents=True)
        for part in range(parts):
            rows.drop(columns="label")[part::parts].to_parquet(f"batches/{date}/{part}.parquet", index=False)

    def rearrange(self, date, rows, rng):
        self.put(date, rows.sample(frac=1, random_state=rng).assign(exported=rng.random()), rng.integers(1, 4))

    def deliver(self, labels):
        Path("labels.csv").unlink(missing_ok=True)
        if len(labels):
            labels.to_csv("labels.csv", index=False)


class PlainLedger:
    """What should become of each label, by dictionaries.

    Attributes:
        revisions: For each date, the predictions by key of each time that it was labelled, with the rows that their
            model had learned.
        standing: For each date that has a label, the revisions that have been scored, in order.
        scored: For each key that has been scored, its date and its revision.
        labels: The last label of each key.
    """

    def __init__(self):
        self.revisions, self.standing, self.scored, self.labels = {}, {}, {}, {}

    def predict(self, date, predictions, learned):
        self.revisions.setdefault(date, []).append((predictions, learned))

    def join(self):
        for date, revisions in self.revisions.items():
            standing = self.standing.setdefault(date, [])
            for number in [*standing, *reversed(range(len(revisions)))]:
                keys = (revisions[number][0].keys() & self.labels.keys()) - self.scored.keys()
                self.scored |= dict.fromkeys(keys, (date, number))
                if keys and number not in standing:
                    standing.append(number)

    @property
    def waiting(self):
        return self.labels.keys() - self.scored.keys()

    def scores(self):
        hits = {}
        for key, (date, number) in self.scored.items():
            predictions, learned = self.revisions[date][number]
            assert key not in learned, "a prediction that was made after its label was learned is scored"
            hits.setdefault(date, []).append(predictions[key] == self.labels[key])
        return {date: (len(own), np.mean(own)) for date, own in hits.items()}


def run_random_history(feed, seed, nights):
    """Runs a history in this folder, which has the first model, and checks each night. Returns what it did."""
    Path("job.toml").write_text(feed.job)
    rng, plain, done = np.random.default_rng(seed), PlainLedger(), Counter()
    dates = [f"2030-01-{day:02}" for day in range(1, nights + 1)]
    batches = {date: customers([seed, day], 1000 * day) for day, date in enumerate(dates, 1)}
    key_of = {a: key for rows in batches.values() for a, key in zip(rows.a, rows.id, strict=True)}
    delivered, changes = {}, Counter()

    def night(date, labels=None, overwrite=False, has_batch=True):
        labels = batches[dates[0]][:0] if labels is None else labels
        feed.deliver(labels[["id", "label"]])
        last = dict(zip(labels.id, labels.label, strict=True))
        was_waiting = plain.waiting
        before = _read_predictions(date)
        with contextlib.nullcontext() if has_batch else pytest.raises(dshift.InputError):
            run_night(date, overwrite)

        earlier = {key: plain.labels[key] for key in plain.scored}
        plain.labels |= last
        plain.join()
        after = _read_predictions(date)
        if after and (not before or after[1] != before[1]):
            plain.predict(date, after[0], {key_of[a] for a, _ in ledger_rows(_entries_of(after[1]["model"]))})
            done["relabelled by a newer model"] += bool(before and before[1]["model"] != after[1]["model"])
            plain.join()
        changes.update(key for key in plain.scored if earlier.get(key) != plain.labels[key])

        found, expected_scores = scores(), plain.scores()
        assert found.keys() == expected_scores.keys()
        for of_date, (count, accuracy) in found.items():
            is_weighted = abs(count * accuracy - round(count * accuracy)) > 1e-6  # it saw selection bias, by chance
            assert (count, accuracy) == pytest.approx(expected_scores[of_date], abs=0.03 if is_weighted else 1e-9)
        given = last.keys() | was_waiting
        expected = {"scored": len(given - plain.waiting), "waiting": len(plain.waiting)}
        assert label_gauges() == +Counter(expected | {"repeated": len(labels) - len(last)})
        in_the_run = ledger_rows()
        assert Counter(key_of[a] for a, _ in in_the_run) == changes, "a label was lost or doubled"
        assert {key_of[a]: label for a, label in in_the_run} == {key: plain.labels[key] for key in plain.scored}
        return before, after

    withheld = []
    for day, date in enumerate(dates):
        # Some labels of recent nights, a few of which come twice or are corrections, and at times some of the next's.
        is_early = rng.random() < 0.4
        pool = pd.concat([batches[each] for each in dates[max(0, day - 2) : day + 2 * is_early]] or [batches[date][:0]])
        labels = pool.sample(frac=rng.uniform(0.4, 0.9), random_state=rng)
        is_flipped = rng.random(len(labels)) < 0.02
        labels = labels.assign(label=labels.label.mask(is_flipped, labels.label.map({"yes": "no", "no": "yes"})))
        labels = pd.concat([labels, labels[:3]])
        done["labels early"] += is_early

        if rng.random() < 0.25:
            done["wrong date"] += 1
            night(str(rng.choice(["2029", "2031"])) + date[4:], labels, has_batch=False)
            labels = labels[: len(labels) * rng.integers(2)]
        if day and rng.random() < 0.3:
            done["withheld"] += 1
            withheld.append(date)
            night(date, labels, has_batch=False)
            continue
        delivered[date] = batches[date][:100]
        feed.put(date, delivered[date])
        night(date, labels)

        earlier_date = str(rng.choice(list(delivered)))
        if withheld:
            done["backfilled"] += 1
            delivered[withheld[0]] = batches[withheld[0]][:100]
            feed.put(withheld[0], delivered[withheld[0]])
            night(withheld.pop(0))
        if rng.random() < 0.6:
            done["rearranged"] += 1
            feed.rearrange(earlier_date, delivered[earlier_date], rng)
            before, after = night(earlier_date)
            assert before == after
        if rng.random() < 0.6:
            done["revised"] += 1
            delivered[earlier_date] = batches[earlier_date].sample(110, random_state=rng)  # some go, and some come
            feed.put(earlier_date, delivered[earlier_date])
            night(earlier_date, overwrite=True)
    assert b"C0" not in b"".join(file.read_bytes() for file in Path("history").rglob("*.json"))
    return done


def _read_predictions(date):
    file = Path(f"predictions/{date}.parquet")
    if not file.exists():
        return None
    table = pd.read_parquet(file)
    origin = json.loads(pq.read_schema(file).metadata[b"dshift_origin"])
    return dict(zip(table.id, table.prediction, strict=True)), origin


def _entries_of(model):
    """The entries of the run's ledger that a model has learned from."""
    result = json.loads(Path("run/result.json").read_text())
    if result["fingerprint"] != model:
        result = json.loads(Path(f"run/models/{model}/result.json").read_text())
    return result.get("update", {}).get("labels", [])
