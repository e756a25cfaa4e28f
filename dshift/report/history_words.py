"""The sentences of a history's page. None of them says what the history's labels refute."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dshift.report.charts import column_findings
from dshift.report.trends import Tally
from dshift.report.words import describe_expected_accuracy
from dshift.results.diagnosis import DiagnoseResult
from dshift.results.labels import DropTest

Json = Mapping[str, Any]
MAX_FINDINGS = 3
HEADLINES = {
    "ok": "The latest predictions can be used.",
    "drifted": "Use the latest predictions with care: the batch has drifted.",
    "broken": "Do not use the latest predictions: the batch is broken.",
}
REPAIRED_HEADLINE = "Use the latest predictions only if you must: the batch is broken, and they are repaired."
DROP_HEADLINE = "Use the latest predictions with care: labels show that accuracy has dropped."
REPLACED_HEADLINE = "Use the latest predictions with care: accuracy dropped, and the model has been replaced since."
OTHER_JOB_HEADLINE = "The latest batch is sound, but labels show that another job's accuracy has dropped."
MONITORED_DROP_HEADLINE = "dshift's latest predictions can be used, but the monitored model's accuracy has dropped."
SMALL_BATCH_HEADLINE = "The latest batch was too small for more than a rough check."
AFTER_BROKEN = (
    "Whoever owns the feed should fix it, and send the batch again. If the change is meant, keep the labels coming, "
    "or run `dshift select` with the batch as the target."
)
AFTER_DRIFT = (
    "The model is stale. Whoever owns it should predict with `--realign`, and label some rows: `dshift score` will say "
    "how good the predictions are, and `dshift update` will learn from them."
)
AFTER_DROP = (
    "Check that the labels are right. If they are, learn from them with `dshift update`, or run `dshift select` on "
    "recent rows, which also sets a new baseline."
)
AFTER_MONITORED_DROP = "Check that the labels are right. If they are, retrain that model, or use dshift's predictions."
AFTER_REPLACEMENT = (
    "Label some of the new model's predictions: `dshift score` will say whether accuracy has recovered. If the drop "
    "lasts, run `dshift select` on recent rows, which also sets a new baseline."
)


class Header(NamedTuple):
    """The sentences with which the page opens. The findings have no full stop."""

    headline: str
    accuracy: str
    findings: list[str]
    next_step: str


def header(batches: Sequence[Json], events: Sequence[Json]) -> Header:
    """Return what to say of the latest batch, and of any drop in accuracy of a job that shares the history."""
    last = batches[-1]
    drop = _drop_test(last, events)
    others = [(batch["name"].split("/")[-1], _drop_test(batch, events)) for batch in batches[:-1] if "drop" in batch]
    other_drops = [f"The job of {name}: {other.in_words()}" for name, other in others if other.has_dropped]
    findings = [drop.in_words()] if drop.has_dropped else []
    findings += [finding["what"] for finding in column_findings(last)[:MAX_FINDINGS]]
    findings += [repair["what"].removesuffix(".") for repair in (last.get("repairs") or [])[:MAX_FINDINGS]]
    headline, next_step = _headline_and_next_step(last, drop, bool(other_drops))
    monitored_drop = DropTest.from_dict(last.get("monitored_drop") or {"has_dropped": False})
    if monitored_drop.has_dropped:
        findings.insert(0, monitored_drop.of_monitored_in_words())
        if headline == HEADLINES["ok"]:
            headline, next_step = MONITORED_DROP_HEADLINE, AFTER_MONITORED_DROP
    return Header(headline, _describe_accuracy(last, drop), findings + other_drops, next_step)


def describe_monitored(batch: Json) -> str:
    """Return how many of the monitored model's decisions in a batch are right, by its labels or else by estimate."""
    estimated = batch["monitored"]["target_error"]
    score = (batch["score"] or {}).get("monitored")
    if score and score["error"]:
        measured = f"{score['accuracy']:.1%} of its decisions were right"
        return f"{measured}, against an estimate of {1 - estimated['estimate']:.0%}."
    return describe_expected_accuracy(estimated)


def describe_switching(batches: Sequence[Json]) -> str:
    """Return what using dshift's predictions in place of the monitored model's would have gained, by the labels."""
    scores = [batch["score"] for batch in batches if batch["score"] and batch["score"].get("monitored")]
    pairs = [(score["accuracy"], score["monitored"]["accuracy"]) for score in scores if score["monitored"]["error"]]
    if not pairs:
        return "No labels have compared it with dshift's predictions yet."
    own, theirs = (sum(side) / len(pairs) for side in zip(*pairs, strict=True))
    wins = sum(first > second for first, second in pairs)
    return (
        f"It was right {theirs:.1%} of the time, and dshift {own:.1%}: switching would have changed the accuracy by "
        f"{100 * (own - theirs):+.1f} points. dshift was ahead on {wins} of {len(pairs)} scored "
        f"{'batch' if len(pairs) == 1 else 'batches'}."
    )


def standing_diagnosis(batches: Sequence[Json], events: Sequence[Json]) -> Json | None:
    """Return the latest event of a diagnosis with its typed result, unless every drop has ended since it was made."""
    drops = [batch[key] for batch in batches for key in ("drop", "monitored_drop") if key in batch]
    first_dates = [drop["first_date"] for drop in drops if drop["has_dropped"]]
    for event in reversed(events):
        if event["kind"] == "diagnosis" and any(event["dates"][-1] >= date for date in first_dates):
            return {**event, "diagnosis": DiagnoseResult.from_dict(event["diagnosis"])}
    return None


def _drop_test(batch: Json, events: Sequence[Json]) -> DropTest:
    """Return the test of a batch's job. Its model may have been replaced after the batch was predicted."""
    drop = DropTest.from_dict(batch.get("drop") or {"has_dropped": False})
    later_events = [event for event in events if event["date"] >= batch["date"]]
    if drop.model and any(event.get("replaced") == drop.model for event in later_events):
        return drop.updated(is_replaced=True)
    return drop


def _headline_and_next_step(batch: Json, drop: DropTest, has_other_drop: bool) -> tuple[str, str]:
    """Return whether the latest predictions can be used, and what to do next."""
    if batch["status"] == "broken":
        headline = REPAIRED_HEADLINE if batch.get("repairs") else HEADLINES["broken"]
        return headline, f"{AFTER_BROKEN} {AFTER_DROP}" if drop.has_dropped else AFTER_BROKEN
    if drop.has_dropped:
        return (REPLACED_HEADLINE, AFTER_REPLACEMENT) if drop.is_replaced else (DROP_HEADLINE, AFTER_DROP)
    if batch["status"] == "drifted":
        return HEADLINES["drifted"], AFTER_DRIFT
    if has_other_drop:
        return OTHER_JOB_HEADLINE, AFTER_DROP
    headline = HEADLINES["ok"] if batch["checked"] else SMALL_BATCH_HEADLINE
    if _refutes(drop, batch["target_error"]):
        return headline, "Keep the labels coming: they will show whether the error stays above its estimate."
    if batch["score"]:
        return headline, "Nothing is needed."
    return headline, "Nothing is needed. When labels arrive, pass them to `dshift score`."


def _refutes(drop: DropTest, estimated: Json) -> bool:
    """Return whether a job's newest labels show a clearly higher error than this estimate."""
    if drop.error is None or drop.last_error is None:
        return False
    limit = estimated["estimate" if drop.has_dropped else "high"]
    # A long drop's error is mostly that of its first batches, from which an updated model may have recovered in part.
    return drop.error.low > limit and drop.last_error > limit


def _describe_accuracy(batch: Json, drop: DropTest) -> str:
    """Return how many of the latest predictions are right: by their labels, or else by an estimate that still holds."""
    estimated = batch["target_error"]
    score = batch["score"]
    if score and score["error"]:
        measured = f"Its {score['matched']:,} labels show that {score['accuracy']:.1%} of the predictions are right"
        return f"{measured}, against an estimate of {1 - estimated['estimate']:.0%}."
    if estimated["high"] == 1 or not _refutes(drop, estimated):
        return describe_expected_accuracy(estimated)
    measured = f"The {drop.labels_in_words()}"
    if drop.model != batch["model"]:
        return f"{measured}. None has yet tested this model's estimate, which is higher."
    return f"{measured}. Go by them, and not by this batch's estimate, which is higher."


def describe_intervals(tally: Tally) -> str:
    """Return how often the measured error lay in its estimated interval."""
    if not tally.judged:
        return "No labels have tested the estimated ranges yet."
    return f"The true error lay in its estimated 90% range on {_describe_tally(tally)}"


def describe_promises(tally: Tally) -> str:
    """Return how often the accepted rows were as accurate as promised."""
    if not tally.judged:
        return "No labels have tested the rows that `--accept` accepted yet."
    return f"The rows that `--accept` accepted were as accurate as promised on {_describe_tally(tally)}"


def _describe_tally(tally: Tally) -> str:
    """Return the end of a sentence that counts batches, and how many of the misses are more than chance."""
    count = f"{tally.held} of {tally.judged} scored {'batch' if tally.judged == 1 else 'batches'}."
    misses = tally.judged - tally.held
    if not misses:
        return count
    return f"{count} Misses that the number of labels cannot explain: {tally.clearly_failed} of {misses}."
