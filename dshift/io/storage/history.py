"""A folder with one small record for each date, batch and model.

A check and a score are separate files, named for what they are of. So a rerun rewrites its own file, and no job ever
writes another's.
"""

import datetime
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from dshift.errors import InputError
from dshift.io.location import Location
from dshift.io.storage import overwriting

FORMAT = 2  # a record of format 1 names no model, and its file only the batch
MOST_CLASSES, MOST_COLUMNS = 20, 10
RECORD_FILE = re.compile(r"(\d{4}-\d\d-\d\d-)?[0-9a-f]{20}(-[0-9a-f]{20})?\.json")
Record = dict[str, Any]


@dataclass(frozen=True)
class History:
    location: Location
    render: Callable[[list[Record]], bytes]
    date: datetime.date = field(default_factory=datetime.date.today)  # of the batch that is being added

    def __post_init__(self) -> None:
        if self.location.exists() and not self.location.is_folder():
            raise InputError(f"--history {self.location} is a file. Give it a folder.")
        if (self.location / "result.json").exists():
            raise InputError(
                f"--history {self.location} holds a run, whose report it would replace. Give it a folder of its own."
            )
        overwriting.refuse_to_replace_page(self.location / "report.html", "history", "--history")

    def refuse_inputs(self, inputs: Sequence[Location]) -> None:
        overwriting.refuse_inputs(self.location / "report.html", inputs, "--history")

    def _file(self, kind: str, *names: object) -> Location:
        return self.location / kind / f"{'-'.join(str(name) for name in names if name)}.json"

    def add_batch(
        self, batch: str, model: str | None, name: str, check: Record, predictions: Record | None = None
    ) -> None:
        """`batch` and `model` are fingerprints. The model is None for predictions that release 0.3 wrote."""
        file = self._file("batches", self.date, batch, model)
        if (
            model is None
            and (first := self._file("batches", batch)).exists()
            and self._read(first)["date"] == str(self.date)
        ):
            file = first
        seen: Record = {"seen": datetime.datetime.now(datetime.UTC).isoformat(), "predictions": None}
        record = self._read(file) if file.exists() else seen
        if predictions or not record["predictions"]:  # a later check must not replace what was estimated at the time
            record |= {"format": FORMAT, "date": str(self.date), "batch": batch, "model": model, "name": name}
            record |= {key: check[key] for key in ("status", "checked", "rows", "target_error", "notes")}
            record |= {"columns": check["columns"][:MOST_COLUMNS], "domains": check.get("domains", {})}
            record["classes"] = sorted(check["classes"], key=lambda line: -line["share"])[:MOST_CLASSES]
            record |= {"expected": check.get("expected", [])[:MOST_CLASSES], "predictions": predictions}
            file.write_json(record)
        self._draw()

    def add_score(self, batch: str, model: str | None, score: Record) -> None:
        record = {"format": FORMAT, "batch": batch, "model": model, "classes": score["classes"][:MOST_CLASSES]}
        record |= {key: score[key] for key in ("matched", "accuracy", "error", "baseline")}
        self._file("scores", batch, model).write_json(record)
        self._draw()

    def records(self) -> list[Record]:
        """In the order of their dates, each with its `score` or None."""
        with ThreadPoolExecutor(8) as pool:
            batches, scores = (list(pool.map(self._read, self._files(kind))) for kind in ("batches", "scores"))
        by_subject = {(score["batch"], score["model"]): score for score in scores}
        return sorted(
            (record | {"score": by_subject.get((record["batch"], record["model"]))} for record in batches),
            key=lambda record: (record["date"], record["seen"]),
        )

    def earlier(self) -> list[Record]:
        return [record for record in self.records() if record["date"] < str(self.date)]

    def _files(self, kind: str) -> list[Location]:
        return [file for file in (self.location / kind).children() if RECORD_FILE.fullmatch(file.name)]

    def _read(self, file: Location) -> Record:
        record = file.read_json()
        if record.get("format") not in range(1, FORMAT + 1):
            raise InputError(
                f"{file} has history format {record.get('format')}; this dshift reads {FORMAT}. Upgrade dshift."
            )
        return {"model": None} | record

    def _draw(self) -> None:
        """Again, if another job added a record meanwhile: whichever page lands last then has them all."""
        drawn = None
        while (records := self.records()) != drawn:
            overwriting.write_page(self.location / "report.html", self.render(records))
            drawn = records
