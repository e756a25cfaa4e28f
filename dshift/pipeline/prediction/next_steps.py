"""What a check tells whom to do. It is the first of the notes of any batch that is not "ok"."""

from dshift.monitor.findings import LOSSES
from dshift.results.batches import CheckResult

FIX_THE_FEED = "The feed is at fault, and not the model. Whoever owns the feed should fix it, and send the batch again."
UNTIL_THEN = " Until then, `predict` and `realign` repair a bad number or category."
UPDATE_THE_MODEL = (
    "Whoever owns the model should label some of these rows, and pass them to `dshift update`. Until then, predict "
    "with `--realign`."
)
STALE_MODEL = f"The feed is sound, and the model is stale. {UPDATE_THE_MODEL}"
SMALL_FAULT = (
    "The model may be stale, or the feed may have a small fault. Whoever owns the feed should say if the change is "
    f"meant. {UPDATE_THE_MODEL}"
)
NEXT_STEPS = (FIX_THE_FEED, FIX_THE_FEED + UNTIL_THEN, STALE_MODEL, SMALL_FAULT)


def with_next_step(report: CheckResult) -> CheckResult:
    """Return a check with the next step that its status calls for, in place of any earlier one."""
    report = without_next_step(report)
    if report.status == "ok":
        return report
    if report.status == "broken":
        has_bad_column = any(column.status == "broken" and column.severity for column in report.columns)
        step = FIX_THE_FEED + UNTIL_THEN if has_bad_column and not report.repairs else FIX_THE_FEED
    else:
        may_be_the_feed = any(column.get("fault") in (*LOSSES, "unrelated", "absent") for column in report.columns)
        step = SMALL_FAULT if may_be_the_feed else STALE_MODEL
    return report.updated(notes=[step, *report.notes])


def without_next_step(report: CheckResult) -> CheckResult:
    """Return a check with just its other notes."""
    return report.updated(notes=[note for note in report.notes if note not in NEXT_STEPS])
