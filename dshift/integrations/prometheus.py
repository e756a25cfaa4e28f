"""Writing a file of gauges in Prometheus's text format, for the node exporter's textfile collector.

Several commands share one file. A gauge's group is the first word of its name: `model`, `batch`, `estimated`,
`measured` or `labels`. Each command replaces the groups that it has values for, and keeps the rest as they were.
"""

import contextlib
import datetime
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dshift.data.files.location import Location
from dshift.errors import DshiftError, InputError, StorageError, UnusableBatchError

HEADER = "# dshift metrics, format 1\n"
STATUSES = ("ok", "drifted", "broken")
CLASS_METRICS = ("precision", "recall", "f1", "auc", "average_precision")
HELP = {  # for every gauge, in the order of the file
    "batch_status": "1 for the status of the last batch.",
    "batch_date_timestamp_seconds": "Its date.",
    "batch_rows": "Rows in the last batch.",
    "batch_unsupported_ratio": "The share of its rows that lie far from the source.",
    "estimated_error_ratio": "The estimated error on the last batch.",
    "estimated_error_low_ratio": "The low end of its range.",
    "estimated_error_high_ratio": "The high end of its range.",
    **{f"estimated_{metric}_ratio": "Of each class, on the last batch." for metric in CLASS_METRICS},
    "estimated_monitored_error_ratio": "The estimated error of the user's own model on the last batch.",
    "estimated_monitored_error_low_ratio": "The low end of its range.",
    "estimated_monitored_error_high_ratio": "The high end of its range.",
    **{f"estimated_monitored_{metric}_ratio": "Of each class, for that model." for metric in CLASS_METRICS},
    "measured_rows": "Late labels of the last batch that was scored.",
    "measured_date_timestamp_seconds": "The date on which they were scored.",
    "measured_error_ratio": "The error that they show.",
    "measured_error_low_ratio": "The low end of its 90% interval.",
    "measured_error_high_ratio": "The high end of its 90% interval.",
    "measured_usual_error_ratio": "The error that was expected of the model which labelled that batch.",
    "measured_accuracy_dropped": "1 while the sequential test of a history's labels shows a drop, and else 0.",
    **{f"measured_{metric}_ratio": "Of each class, by late labels." for metric in CLASS_METRICS},
    "measured_monitored_error_ratio": "The error of the user's own model, by late labels.",
    "measured_monitored_error_low_ratio": "The low end of its 90% interval.",
    "measured_monitored_error_high_ratio": "The high end of its 90% interval.",
    "measured_monitored_usual_error_ratio": "The error that was expected of that model.",
    "measured_monitored_accuracy_dropped": "1 while the sequential test shows a drop of that model, and else 0.",
    **{f"measured_monitored_{metric}_ratio": "Of each class, for that model." for metric in CLASS_METRICS},
    "labels_rows": "The last job's labels: scored, waiting for their batch, or set aside for a reason.",
    "model_info": "1 for the model in force.",
    "exit_status": "Of the last time that the command ran.",
    "last_success_timestamp_seconds": "When it last ended with status 0, or else 0.",
}
GROUPS_DATED_BY = {  # for each gauge of a date, the groups that are of that date
    "batch_date_timestamp_seconds": {"batch", "estimated"},
    "measured_date_timestamp_seconds": {"measured"},
}
DROP_GAUGES = ("measured_accuracy_dropped", "measured_usual_error_ratio")  # the alert on a drop needs one of these
REHEARSAL_SPAN = datetime.timedelta(weeks=8)

log = logging.getLogger("dshift")
Json = dict[str, Any]


class Sample(NamedTuple):
    """The value of one gauge under one set of labels."""

    gauge: str  # its name, without "dshift_"
    labels: dict[str, object]
    value: float

    @property
    def group(self) -> str:
        """The first word of the gauge's name."""
        return self.gauge.split("_")[0]


class Metrics:
    """The gauges that one command has values for, which it collects as it goes and writes at its end.

    Args:
        date: The date that the command's batch or labels are of.
    """

    def __init__(self, date: datetime.date) -> None:
        self.exit_status = 0
        self._date = date
        self._timestamp = _timestamp(date)
        self._samples: list[Sample] = []
        self._groups: set[str] = set()  # that are to be replaced, even where a gauge now has no value

    def record_model(self, result: Json) -> None:
        """Record which model is in force, from its `result.json`, in place of any that was recorded before."""
        self._groups.add("model")
        self._samples = [sample for sample in self._samples if sample.gauge != "model_info"]
        self._add("model_info", 1, {"model": result["fingerprint"], "selected": result["selected"]["name"]})

    def record_batch(self, check: Json, unsupported_share: float | None = None) -> None:
        """Record a batch's status and its estimated performance, from the result of `check`."""
        self._groups |= {"batch", "estimated"}
        for status in STATUSES:
            self._add("batch_status", int(check["status"] == status), {"status": status})
        self._add("batch_date_timestamp_seconds", self._timestamp)
        self._add("batch_rows", check.get("rows"))
        self._add("batch_unsupported_ratio", unsupported_share)
        for prefix, estimates in (("estimated", check), ("estimated_monitored", check.get("monitored", {}))):
            self._add_error(prefix, estimates.get("target_error", {}), value_key="estimate")
            self._add_class_metrics(prefix, estimates.get("expected", ()), class_key="name")

    def record_score(self, score: Json) -> None:
        """Record the performance that late labels show, from the result of `score`."""
        self._groups.add("measured")
        self._add("measured_date_timestamp_seconds", self._timestamp)
        self._add("measured_rows", score["matched"])
        self._add_measured("measured", score)
        if "monitored" in score:
            self._add_measured("measured_monitored", score["monitored"])

    def _add_measured(self, prefix: str, score: Json) -> None:
        """Add what labels show of one model, beside what was expected of it."""
        self._add_error(prefix, score["error"] or {}, value_key="value")
        usual_error = score["usual_error"]
        if usual_error is None:
            usual_error = (score["estimated"] or {}).get("estimate")
        self._add(f"{prefix}_usual_error_ratio", usual_error)
        if score.get("drop"):
            self._add(f"{prefix}_accuracy_dropped", int(score["drop"]["has_dropped"]))
        self._add_class_metrics(prefix, score["classes"], class_key="label")

    def record_labels(self, counts: Mapping[str, int]) -> None:
        """Record what became of a job's labels."""
        self._groups.add("labels")
        for state, count in counts.items():
            self._add("labels_rows", count, {"state": state})

    def _add(self, gauge: str, value: float | None, labels: dict[str, object] | None = None) -> None:
        """Add a sample, unless its value is missing or is not finite."""
        if value is not None and math.isfinite(value):
            self._samples.append(Sample(gauge, labels or {}, value))

    def _add_error(self, group: str, error: Json, value_key: str) -> None:
        """Add an error, which is under `value_key`, and the two ends of its interval."""
        self._add(f"{group}_error_ratio", error.get(value_key))
        self._add(f"{group}_error_low_ratio", error.get("low"))
        self._add(f"{group}_error_high_ratio", error.get("high"))

    def _add_class_metrics(self, group: str, classes: Sequence[Json], class_key: str) -> None:
        """Add the metrics of each class, whose name is under `class_key`."""
        for metric in CLASS_METRICS:
            for entry in classes:
                self._add(f"{group}_{metric}_ratio", entry.get(metric), {"class": entry[class_key]})

    def write(self, file: Location, command: str) -> None:
        """Merge these gauges, and how the command ended, into those that the file holds."""
        lines = _read_metrics_file(file).split("\n")
        earlier = dict(line.rsplit(" ", 1) for line in lines if line.startswith("dshift_"))
        replaced_groups = self._groups_to_replace(file, earlier)
        can_alert = any(sample.gauge in DROP_GAUGES for sample in self._samples)
        if "measured" in replaced_groups and not can_alert:
            log.warning(
                "These predictions do not say what error was expected, so no alert on a drop can fire. Use --history."
            )

        # A series's name is "dshift_" and then its gauge's, so its second word is its group.
        values = {series: value for series, value in earlier.items() if series.split("_")[1] not in replaced_groups}
        for sample in self._samples:
            if sample.group in replaced_groups:
                values[_series_name(file, sample.gauge, sample.labels)] = repr(float(sample.value))
        values[_series_name(file, "exit_status", {"command": command})] = str(self.exit_status)
        last_success = _series_name(file, "last_success_timestamp_seconds", {"command": command})
        if self.exit_status:
            values.setdefault(last_success, "0")
        else:
            values[last_success] = str(int(time.time()))
        file.write(_format_file(values).encode())

    def _groups_to_replace(self, file: Location, earlier: Mapping[str, str]) -> set[str]:
        """Return its groups, less any that the file has of a later date: a backfill must not clear a newer alert.

        A date that has yet to come was a slip, and holds nothing back. Only a rehearsal, whose own date is in the
        future too, respects those of its next weeks.
        """
        today = datetime.date.today()
        if self._date == today:
            return self._groups
        horizon = today + datetime.timedelta(1) if self._date < today else self._date + REHEARSAL_SPAN
        groups = set(self._groups)
        for date_gauge, dated_groups in GROUPS_DATED_BY.items():
            if self._timestamp < float(earlier.get(_series_name(file, date_gauge, {}), 0)) <= _timestamp(horizon):
                groups -= dated_groups
        return groups


def _timestamp(date: datetime.date) -> float:
    """Return the Unix time at which a date starts in UTC."""
    return (date - datetime.date(1970, 1, 1)).total_seconds()


def _series_name(file: Location, gauge: str, labels: dict[str, object]) -> str:
    """Spell a gauge with its labels. The file's name is one, since the exporter refuses a series in two files."""
    all_labels = {"name": file.name.removesuffix(".prom")} | labels
    pairs = ",".join(f'{key}="{_escape_label(value)}"' for key, value in all_labels.items())
    return f"dshift_{gauge}{{{pairs}}}"


def _escape_label(value: object) -> str:
    """Escape a label's value for the text format."""
    return str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _format_file(values: Mapping[str, str]) -> str:
    """Return the text of a file that holds these series' values, each under the help and the type of its gauge."""
    text = HEADER
    for gauge, description in HELP.items():
        lines = [f"{series} {value}\n" for series, value in values.items() if series.startswith(f"dshift_{gauge}{{")]
        if lines:
            text += f"# HELP dshift_{gauge} {description}\n# TYPE dshift_{gauge} gauge\n{''.join(lines)}"
    return text


def _read_metrics_file(file: Location) -> str:
    """Return the file's text, which is empty if it does not exist. Raise an `InputError` if it is not dshift's."""
    if not file.exists():
        return ""
    if file.is_folder() or file.read(0, len(HEADER)) not in (b"", HEADER.encode()):
        raise InputError(f"{file} exists, and holds no metrics of this dshift. Move it, or choose another --metrics.")
    return file.read().decode()


@contextlib.contextmanager
def reporting(command: str, *paths: Any, date: datetime.date | None = None, is_whole: bool = True) -> Iterator[Metrics]:
    """Collect a command's gauges, and write them whether it succeeds or fails.

    Args:
        command: The command's name, which labels its exit status.
        *paths: The files to write. Any that is None is passed over.
        date: The date that its batch or labels are of, by default today.
        is_whole: Whether the block is the whole command. Around a mere part of one, only a failure is written.
    """
    metrics = Metrics(date or datetime.date.today())
    files = list(dict.fromkeys(Location.of(path) for path in paths if path is not None))
    for file in files:
        _read_metrics_file(file)  # so that another program's file is refused before any work is done
    try:
        yield metrics
    except Exception as error:
        metrics.exit_status = error.exit_status if isinstance(error, DshiftError) else 1
        if isinstance(error, UnusableBatchError):
            metrics.record_batch({"status": "broken"})
        for file in files:
            try:
                metrics.write(file, command)
            except StorageError as failure:  # the first error matters more
                log.warning("%s", failure)
        raise
    if is_whole:
        for file in files:
            metrics.write(file, command)
