"""Judging a job's gates: the limits on its metrics, outside which it exits 3 once its outputs are written.

`[gates]` is judged on estimates, which are there at once. `[gates.measured]` is judged on late labels.
`[gates.monitored]` has the same two for the user's own model. Each breach is a phrase for the job's error message.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from dshift.data.tables.normalization import canonical_value
from dshift.errors import InputError, quoted_list
from dshift.lifecycle.jobs.file import Gates, Limits, ModelGates
from dshift.methods.confidence_intervals import clopper_pearson_interval

Json = Mapping[str, Any]
MIN_CLASS_ROWS = 5  # that a batch can be expected to have, for a metric of that class to mean anything
MIN_LABELS = 30  # of a batch, below which only the whole interval of its error can breach a gate
MAX_FAULTS_NAMED = 3
DEFAULT_STATUSES = ("ok", "drifted")
log = logging.getLogger("dshift")


class Subject(NamedTuple):
    """The model that some gates are on, by their `section` of the file, and by the words for it as an `owner`."""

    section: str
    owner: str


OWN = Subject("gates", "the")
MONITORED = Subject("gates.monitored", "the monitored model's")


def estimated_breaches(gates: Gates, result: Json, receipt: Json | None) -> list[str]:
    """Return the breaches of `[gates]`. The estimates are the batch's if it was checked, and else the run's.

    Args:
        gates: The job's gates.
        result: The run's result.
        receipt: What the job's `predict` returned, if it has one.
    """
    breaches = []
    check = receipt.get("check") if receipt else None
    allowed_statuses = DEFAULT_STATUSES if gates.status is None else gates.status
    if check and check["status"] not in allowed_statuses:
        gate = ", which is not among gates.status" if gates.status else ""
        faults = "".join(f"; {column['what']}" for column in check["columns"][:MAX_FAULTS_NAMED])
        breaches.append(f"the batch is {check['status']}{gate}{faults}")
    if gates.verdict is not None and result["verdict"] not in gates.verdict:
        breaches.append(f"the verdict {result['verdict']} is not among gates.verdict")
    own = check or {"target_error": result["target_error"], "expected": result.get("decision", {}).get("expected", [])}
    breaches += _estimated_error_breaches(gates, own, OWN)
    if receipt and gates.max_unsupported is not None:
        share = receipt["unsupported_share"]
        judged_share = share
        if check and not check["checked"]:  # one odd row of a few is chance, so take the interval's low end
            judged_share = clopper_pearson_interval(share, receipt["rows"])[0]
        if judged_share > gates.max_unsupported:
            breaches.append(
                f"the unsupported share {share:.3f} is over gates.max_unsupported = {gates.max_unsupported:g}"
            )
    scarce_classes = _scarce_classes(result, check) if check else set()
    breaches += _estimated_class_breaches(gates, own, scarce_classes, OWN)
    if check and "monitored" in check:
        breaches += _estimated_error_breaches(gates.monitored, check["monitored"], MONITORED)
        breaches += _estimated_class_breaches(gates.monitored, check["monitored"], scarce_classes, MONITORED)
    return breaches


def _estimated_error_breaches(gates: Limits, estimates: Json, subject: Subject) -> list[str]:
    """Return the breach of the limit on one model's estimated error, if there is one."""
    error = estimates["target_error"]["estimate"]
    if gates.max_error is None or error <= gates.max_error:
        return []
    return [f"{subject.owner} estimated error {error:.3f} is over {subject.section}.max_error = {gates.max_error:g}"]


def _estimated_class_breaches(gates: Limits, estimates: Json, scarce_classes: set[str], subject: Subject) -> list[str]:
    """Return the breaches of the limits by class. An unknown metric is one, unless the batch is too small to tell."""
    metrics_by_class = {canonical_value(metrics["name"]): metrics for metrics in estimates.get("expected", [])}
    breaches = []
    for limit in gates.class_limits():
        name = canonical_value(limit.class_name)
        value = metrics_by_class.get(name, {}).get(limit.metric)
        if name in scarce_classes:
            log.info("The batch is too small to judge %s.%s for %r", subject.section, limit.gate, limit.class_name)
        elif value is None or value < limit.minimum:
            found = "unknown" if value is None else f"{value:.3f}"
            breaches.append(
                f"{subject.owner} estimated {limit.metric} of {limit.class_name!r} is {found}, and "
                f"{subject.section}.{limit.gate} is {limit.minimum:g}"
            )
    return breaches


def _scarce_classes(result: Json, check: Json) -> set[str]:
    """Return the classes of which the batch has too few rows to be judged, going by the source's class prior."""
    classes = result["classes"]
    batch_rows = check["rows"] if check["checked"] else 0
    scale = batch_rows / sum(each["source_rows"] for each in classes)
    return {canonical_value(each["label"]) for each in classes if scale * each["source_rows"] < MIN_CLASS_ROWS}


def refuse_idle_gates(gates: Gates, result: Json) -> None:
    """Refuse a gate that could never be breached: one on a class that the run lacks, or on a model that it lacks."""
    if gates.monitored != ModelGates() and "monitored" not in result:
        raise InputError("[gates.monitored] needs a run that was selected with --scores.")
    classes = [each["label"] for each in result["classes"]]
    for subject, limits in ((OWN, gates.measured), (MONITORED, gates.monitored.measured)):
        for limit in limits.class_limits():
            if canonical_value(limit.class_name) not in map(canonical_value, classes):
                raise InputError(
                    f"{subject.section}.measured.{limit.gate} names {limit.class_name!r}, but the classes are "
                    f"{quoted_list(classes)}."
                )


def measured_breaches(gates: Gates, batch: str, score: Json) -> list[str]:
    """Return the breaches of the measured gates by the batch of this name, given what `score` measured of it."""
    breaches = _measured_breaches(gates.measured, batch, score, f"{OWN.section}.measured")
    if "monitored" in score:
        section = f"{MONITORED.section}.measured"
        of_monitored = _measured_breaches(gates.monitored.measured, batch, score["monitored"], section)
        breaches += [f"that the monitored model has {breach}" for breach in of_monitored]
    return [f"the labels of {batch} show {breach}" for breach in breaches]


def _measured_breaches(limits: Limits, batch: str, score: Json, section: str) -> list[str]:
    """Return the breaches of one section's limits by one model's metrics.

    A metric that the labels cannot support is not judged. With few labels, all of its interval must be out.
    """
    breaches = []
    error = score["error"]
    if limits.max_error is not None and not error:
        log.warning("The labels of %s cannot measure the error, so %s.max_error was not judged", batch, section)
    elif limits.max_error is not None:
        judged_error = error["value"] if score["matched"] >= MIN_LABELS else error["low"]
        if judged_error > limits.max_error:
            breaches.append(f"an error of {error['value']:.3f}, and {section}.max_error is {limits.max_error:g}")

    metrics_by_class = {canonical_value(metrics["label"]): metrics for metrics in score["classes"]}
    for limit in limits.class_limits():
        metrics = metrics_by_class.get(canonical_value(limit.class_name), {})
        value = metrics.get(limit.metric)
        if value is None:
            message = "The labels of %s cannot measure %s.%s for %r, so it was not judged"
            log.warning(message, batch, section, limit.gate, limit.class_name)
            continue
        judged_value = value if metrics["rows"] >= MIN_CLASS_ROWS else metrics["ranges"][limit.metric][1]
        if judged_value < limit.minimum:
            breaches.append(
                f"a {limit.metric} of {value:.3f} for {limit.class_name!r}, and {section}.{limit.gate} is "
                f"{limit.minimum:g}"
            )
    return breaches
