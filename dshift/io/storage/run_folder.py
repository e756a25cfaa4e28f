"""A run's folder. `result.json` is written last and in one step, so a run is there whole or not at all.

No lock is taken, so a killed job resumes at once. Copies of one job write the same files with the
same content, and different jobs keep apart by their fingerprints.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dshift.errors import DamagedError, InputError
from dshift.io.location import Location
from dshift.io.storage import overwriting

FORMAT = 1
FINGERPRINT = re.compile(r"[0-9a-f]{20}")


@dataclass(frozen=True)
class RunFolder:
    location: Location

    @property
    def result_file(self) -> Location:
        return self.location / "result.json"

    @property
    def report_file(self) -> Location:
        return self.location / "report.html"

    def work(self, fingerprint: str) -> Location:
        return self.location / "work" / fingerprint

    def model(self, fingerprint: str) -> Location:
        return self.location / "models" / fingerprint

    def result(self) -> dict[str, Any] | None:
        if not self.result_file.exists():
            return None
        result = self.result_file.read_json()
        if not isinstance(result, dict) or not FINGERPRINT.fullmatch(str(result.get("fingerprint"))):
            raise InputError(f"{self.result_file} was not written by dshift. Use another folder.")
        if result.get("format") != FORMAT:
            raise InputError(
                f"{self.location} has run format {result.get('format')}; this dshift reads {FORMAT}. Upgrade dshift."
            )
        return result

    def intact_result(self) -> dict[str, Any] | None:
        try:
            return self.result()
        except DamagedError:
            return None

    def result_of(self, fingerprint: str) -> dict[str, Any] | None:
        """The result, if this very work is done."""
        result = self.intact_result()
        return result if result is not None and result["fingerprint"] == fingerprint else None

    def refuse_other_work(self, fingerprint: str, overwrite: bool, inputs: Sequence[Location]) -> None:
        """Refuse a folder in which this run would replace an input, or anything that it may not."""
        if self.location.exists() and not self.location.is_folder():
            raise InputError(f"{self.location} is a file. Give --out a folder.")
        for written in (self.result_file, self.work(fingerprint)):
            overwriting.refuse_inputs(written, inputs)
        if not (self.result_of(fingerprint) and self.has_report_of(fingerprint)):
            overwriting.refuse_to_replace_page(self.report_file, "run", "--out", overwrite)
        result = self.intact_result() if overwrite else self.result()
        if result is not None and result["fingerprint"] != fingerprint and not overwrite:
            raise InputError(
                f"{self.location} holds a finished run of other inputs or settings. "
                "Choose another --out, or replace it with --overwrite."
            )

    def has_report_of(self, fingerprint: str) -> bool:
        return self.report_file.exists() and fingerprint.encode() in self.report_file.read()

    def selection(self) -> dict[str, Any]:
        """The result of a finished `select`."""
        result = self.result()
        if result is None and self.unfinished():
            raise InputError(f"{self.location} is unfinished: rerun its select to resume it.")
        if result is None:
            raise InputError(f"{self.location} holds no run. RUN is the folder that select wrote, and comes first.")
        if result["kind"] != "select":
            raise InputError(
                f"{self.location} was written by {result['kind']}, and has no model. Give the folder that select wrote."
            )
        return result

    def commit(self, result: dict[str, Any]) -> None:
        replaced = self.intact_result()
        self.result_file.write_json(result)
        if replaced is not None and replaced["fingerprint"] != result["fingerprint"]:
            self.model(replaced["fingerprint"]).remove()

    def commit_with(self, result: dict[str, Any], draft: Location, place: Location) -> None:
        """Commit with a file at a fixed place. Another result goes first, so that it never describes the new file."""
        with place.writing() as path:
            with draft.failing_to("read"):
                draft.fs.get_file(draft.url, str(path))
            replaced = self.intact_result()
            if replaced is not None and replaced["fingerprint"] != result["fingerprint"]:
                self.result_file.remove()
                self.model(replaced["fingerprint"]).remove()
                self.report_file.remove()
        self.result_file.write_json(result)

    def unfinished(self) -> list[Location]:
        return [folder for folder in (self.location / "work").children() if FINGERPRINT.fullmatch(folder.name)]

    def status(self) -> dict[str, Any]:
        files = [work / "status.json" for work in self.unfinished()]
        result, attempts = self.result(), [file.read_json() for file in files if file.exists()]
        if result is None and not attempts:
            raise InputError(
                f"{self.location} holds no run, finished or started. Give the folder that was passed to --out."
            )
        return {"result": result, "unfinished": sorted(attempts, key=lambda status: status["updated"])}

    def clear_work(self, fingerprint: str | None = None) -> None:
        """One attempt's work, or every attempt's; and the folders that this leaves empty."""
        for folder in [self.work(fingerprint)] if fingerprint else self.unfinished():
            folder.remove()
        if fingerprint is None:
            for file in (self.result_file, self.location / "weights.parquet", self.location / "zarr.json"):
                file.remove_drafts()
        for folder in (self.location / "work", self.location / "models", self.location):
            folder.remove_if_empty()


def inputs_of(result: dict[str, Any]) -> list[str]:
    """The paths and URLs of the tables that a `select` read."""
    return [part["url"] for table in result["inputs"].values() for part in table.get("parts", [table]) if part["url"]]
