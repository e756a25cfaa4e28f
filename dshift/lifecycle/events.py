"""A history's records of what its jobs did besides predicting: breached gates, takeovers and diagnoses.

Each event is a file that is named by its date and its job, so a rerun repeats none and jobs never share one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dshift.data.files.location import Location
from dshift.results.diagnosis import DiagnoseResult

FORMAT = 3  # the history's format when events were first kept
EVENT_NAME = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{20}-(gates|diagnosis|takeover-\w+)\.json")


def event_files(history: Location, first_date: str) -> list[Location]:
    """List the files of every job's events from this date on, oldest first."""
    folder = history / "events"
    return [folder / name for name in folder.names() if EVENT_NAME.fullmatch(name) and name >= first_date]


@dataclass(frozen=True)
class NightEvents:
    """The events of one job on one date.

    Attributes:
        history: The history's folder.
        date: The date, in ISO form.
        job: A hash that tells the job from others that share the history.
        name: The name of its batch, by which a reader tells it from them.
    """

    history: Location
    date: str
    job: str
    name: str

    def add_takeover(self, replaced: str, model: str, outcome: str) -> None:
        """Record that an update put a model in place of another, with its outcome in words."""
        record = self._record("takeover", [outcome]) | {"replaced": replaced, "model": model}
        self._file(f"takeover-{model}").write_json(record)

    def add_diagnosis(self, dates: Sequence[str], diagnosis: DiagnoseResult) -> None:
        """Record the diagnosis of a drop in accuracy, which was made on the batches of these dates."""
        record = self._record("diagnosis", [diagnosis.headline()])
        self._file("diagnosis").write_json(record | {"dates": list(dates), "diagnosis": diagnosis})

    def set_breaches(self, breaches: Sequence[str], is_complete: bool) -> bool:
        """Record the gates that the job breached, and return whether that changed anything.

        Args:
            breaches: Each breach, in words.
            is_complete: Whether every step ran. If not, what an earlier run of this date found still stands.
        """
        file = self._file("gates")
        earlier = file.read_json()["words"] if file.exists() else []
        standing = list(dict.fromkeys(breaches if is_complete else [*earlier, *breaches]))
        if standing == earlier:
            return False
        if standing:
            file.write_json(self._record("gate", standing))
        else:
            file.remove()
        return True

    def _file(self, ending: str) -> Location:
        """Return the file of one of these events."""
        return self.history / "events" / f"{self.date}-{self.job}-{ending}.json"

    def _record(self, kind: str, words: Sequence[str]) -> dict[str, Any]:
        """Return what the record of every event holds."""
        return {"format": FORMAT, "kind": kind, "date": self.date, "name": self.name, "words": list(words)}
