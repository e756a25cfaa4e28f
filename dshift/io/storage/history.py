"""A folder with one small record for each batch.

A batch's check and its score are separate files, named by the batch's content. So a rerun rewrites the same file,
and jobs that run at once never write each other's.
"""

import datetime
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from dshift.errors import InputError
from dshift.io.location import Location
from dshift.io.storage import overwriting

FORMAT = 1
MOST_CLASSES, MOST_COLUMNS = 20, 10
Record = dict[str, Any]


@dataclass(frozen=True)
class History:
    location: Location
    render: Callable[[list[Record]], bytes]
    date: datetime.date | None = None  # of the night, if a job gives it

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

    def add_batch(self, batch: str, name: str, check: Record, predictions: Record | None = None) -> None:
        """`batch` names the content. Without a date from a job, a batch keeps the date when it was first seen."""
        file, now = self.location / "batches" / f"{batch}.json", datetime.datetime.now(datetime.UTC)
        record = (
            self._read(file)
            if file.exists()
            else {"date": str(datetime.date.today()), "seen": now.isoformat(), "predictions": None}
        )
        record |= {"format": FORMAT, "batch": batch, "name": name} | ({"date": str(self.date)} if self.date else {})
        if predictions or not record["predictions"]:  # a later check must not replace what was estimated at the time
            record |= {key: check[key] for key in ("status", "checked", "rows", "target_error", "notes")}
            record["columns"] = check["columns"][:MOST_COLUMNS]
            record["classes"] = sorted(check["classes"], key=lambda line: -line["share"])[:MOST_CLASSES]
            record["expected"] = check.get("expected", [])[:MOST_CLASSES]
            record["predictions"] = predictions
        file.write_json(record)
        self._draw()

    def add_score(self, batch: str, score: Record) -> None:
        kept = {key: score[key] for key in ("matched", "accuracy", "error", "baseline")} | {
            "classes": score["classes"][:MOST_CLASSES]
        }
        (self.location / "scores" / f"{batch}.json").write_json({"format": FORMAT, "batch": batch} | kept)
        self._draw()

    def records(self) -> list[Record]:
        """In the order of their nights, each with its `score` or None."""
        with ThreadPoolExecutor(8) as pool:
            batches, scores = (list(pool.map(self._read, self._files(kind))) for kind in ("batches", "scores"))
        by_batch = {score["batch"]: score for score in scores}
        return sorted(
            (record | {"score": by_batch.get(record["batch"])} for record in batches),
            key=lambda record: (record["date"], record["seen"]),
        )

    def _files(self, kind: str) -> list[Location]:
        return [
            file for file in (self.location / kind).children() if file.name.endswith(".json") and file.name[0] != "."
        ]

    def _read(self, file: Location) -> Record:
        record = file.read_json()
        if record.get("format") != FORMAT:
            raise InputError(
                f"{file} has history format {record.get('format')}; this dshift reads {FORMAT}. Upgrade dshift."
            )
        return record

    def _draw(self) -> None:
        """Again, if another job added a record meanwhile: whichever page lands last then has them all."""
        drawn = None
        while (records := self.records()) != drawn:
            overwriting.write_page(self.location / "report.html", self.render(records))
            drawn = records
