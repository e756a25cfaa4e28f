"""A run's folder. `result.json` is written last and in one step, so a run is there whole or not at all.

The folder holds:

- `result.json`, which names the model in force by its fingerprint, and `report.html`.
- `models/FINGERPRINT/`, for that model and for a few earlier ones, each of which keeps its own result.
- `work/FINGERPRINT/`, with the checkpoints of each unfinished attempt.
- `labels/FINGERPRINT/`, with the ledger of the labels that came after a `select`.
- `sources/FINGERPRINT/`, with a copy of the rows that it was selected on.

No lock is taken, so a killed job resumes at once. Copies of one job write the same files with the same content, and
different jobs keep apart by their fingerprints.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.errors import DamagedError, InputError, StorageError

FORMAT = 1
FINGERPRINT = re.compile(r"[0-9a-f]{20}")
EARLIER_MODELS = 5  # are kept, to roll back to
RESULT_FILE = "result.json"


@dataclass(frozen=True)
class RunFolder:
    """The folder that a `select` or a `reweight` writes to, whether or not it has finished."""

    location: Location

    @property
    def result_file(self) -> Location:
        """The run's `result.json`."""
        return self.location / RESULT_FILE

    @property
    def report_file(self) -> Location:
        """The run's `report.html`."""
        return self.location / "report.html"

    def work_folder(self, fingerprint: str) -> Location:
        """Return the folder for the checkpoints of the work that has this fingerprint."""
        return self.location / "work" / fingerprint

    def model_folder(self, fingerprint: str) -> Location:
        """Return the folder of the model that has this fingerprint."""
        return self.location / "models" / fingerprint

    def ledger_folder(self, base: str) -> Location:
        """Return the folder of the labels that came after the `select` whose fingerprint is `base`."""
        return self.location / "labels" / base

    def source_folder(self, base: str) -> Location:
        """Return the folder for a copy of the source of the `select` whose fingerprint is `base`."""
        return self.location / "sources" / base

    def result(self) -> dict[str, Any] | None:
        """Return the content of `result.json`, or None if there is none.

        Raises:
            InputError: If dshift did not write it, or a later release did.
            DamagedError: If it is corrupt.
        """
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
        """Return the content of `result.json`, or None if that is absent or corrupt."""
        try:
            return self.result()
        except DamagedError:
            return None

    def finished_result(self, fingerprint: str) -> dict[str, Any] | None:
        """Return the result if the work of this fingerprint is done, though updates may have replaced its model."""
        result = self.intact_result()
        if result is not None and fingerprint in (result["fingerprint"], base_fingerprint(result)):
            return result
        return None

    def refuse_other_work(self, fingerprint: str, overwrite: bool, inputs: Sequence[Location]) -> None:
        """Raise an InputError if the work of this fingerprint would replace an input, or anything that it may not."""
        if self.location.exists() and not self.location.is_folder():
            raise InputError(f"{self.location} is a file. Give --out a folder.")
        for written in (self.result_file, self.work_folder(fingerprint)):
            overwriting.refuse_to_overwrite_inputs(written, inputs)
        own_result = self.finished_result(fingerprint)
        has_own_report = own_result and self.has_report_of(own_result["fingerprint"])
        if not has_own_report:
            overwriting.refuse_to_replace_page(self.report_file, "run", "--out", overwrite)
        # This raises for a file that is not dshift's. Only --overwrite may replace one that is corrupt.
        result = self.intact_result() if overwrite else self.result()
        if result is not None and not own_result and not overwrite:
            raise InputError(
                f"{self.location} holds a finished run of other inputs or settings. "
                "Choose another --out, or replace it with --overwrite."
            )

    def has_report_of(self, fingerprint: str) -> bool:
        """Return whether `report.html` exists, and is of the model that has this fingerprint."""
        return self.report_file.exists() and fingerprint.encode() in self.report_file.read()

    def select_result(self) -> dict[str, Any]:
        """Return the result of a finished `select`, or raise an InputError that says why the folder has none."""
        result = self.result()
        if result is None and self.unfinished_work():
            raise InputError(f"{self.location} is unfinished: rerun its select to resume it.")
        if result is None:
            raise InputError(f"{self.location} holds no run. RUN is the folder that select wrote, and comes first.")
        if result["kind"] != "select":
            raise InputError(
                f"{self.location} was written by {result['kind']}, and has no model. Give the folder that select wrote."
            )
        return result

    def commit(self, result: dict[str, Any]) -> dict[str, Any]:
        """Put a saved model in force in one step, and return its result with the `earlier` models listed.

        The model that it replaces is kept, and those that are too old are removed.
        """
        replaced = self.intact_result()
        earlier = []
        if replaced is not None and replaced["kind"] == "select":
            self._archive(replaced)
            earlier = [name for name in _model_names(replaced) if name != result["fingerprint"]]
        # Updates come nightly, so the model that they descend from would soon be lost.
        oldest_kept = [name for name in earlier[EARLIER_MODELS:] if name == base_fingerprint(result)]
        result = result | {"earlier": earlier[: EARLIER_MODELS - len(oldest_kept)] + oldest_kept}
        self.result_file.write_json(result)
        kept_names = _model_names(result)
        for folder in (self.location / "models").children():
            # A model without a result may be another job's, which is unfinished.
            if folder.name not in kept_names and (folder / RESULT_FILE).exists():
                folder.remove()
        return result

    def _archive(self, result: dict[str, Any]) -> None:
        """Keep a result in its model's own folder, since it is about to be replaced."""
        (self.model_folder(result["fingerprint"]) / RESULT_FILE).write_json(result)

    def archived_result(self, fingerprint: str) -> dict[str, Any]:
        """Return the result that was kept with a model that is no longer in force."""
        return (self.model_folder(fingerprint) / RESULT_FILE).read_json()

    def base_fingerprints(self, result: Mapping[str, Any]) -> set[str]:
        """Return the fingerprint of each `select` from which this result's model or an earlier one descends."""
        earlier = [name for name in result.get("earlier", ()) if (self.model_folder(name) / RESULT_FILE).exists()]
        return {base_fingerprint(result), *(base_fingerprint(self.archived_result(name)) for name in earlier)}

    def roll_back(self) -> dict[str, Any]:
        """Put the previous model back in force, and return its result.

        The model that was in force stays until the next commit, since a job may be reading it.
        """
        current = self.select_result()
        if not current.get("earlier"):
            raise InputError(f"{self.location} holds no earlier model to go back to.")
        restored, *earlier = current["earlier"]
        result = self.archived_result(restored) | {"earlier": earlier}
        self._archive(current)
        self.result_file.write_json(result)
        return result

    def write_report(self, page: bytes) -> None:
        """Write `report.html`, and clear away any drafts of it that a killed job left."""
        self.report_file.remove_temporary_files()
        try:
            overwriting.write_sealed_page(self.report_file, page)
        except StorageError:  # a copy of this job may have cleared this draft away too
            overwriting.write_sealed_page(self.report_file, page)

    def commit_with(self, result: dict[str, Any], draft: Location, final: Location) -> None:
        """Copy the file `draft` to its fixed path `final`, and commit the result that describes it.

        Any other run is removed before the file appears, so that its result never describes the new file.
        """
        with final.atomic_write() as path:
            with draft.wrapping_errors("read"):
                draft.fs.get_file(draft.secret_url, str(path))
            replaced = self.intact_result()
            if replaced is not None and replaced["fingerprint"] != result["fingerprint"]:
                self.result_file.remove()
                for name in _model_names(replaced):
                    self.model_folder(name).remove()
                self.report_file.remove()
        self.result_file.write_json(result)

    def unfinished_work(self) -> list[Location]:
        """Return the work folder of each attempt that is running, has failed or was killed."""
        return [folder for folder in (self.location / "work").children() if FINGERPRINT.fullmatch(folder.name)]

    def status(self) -> dict[str, Any]:
        """Return the run's `result` or None, and the progress of each `unfinished` attempt, oldest first."""
        status_files = [work / "status.json" for work in self.unfinished_work()]
        result = self.result()
        attempts = [file.read_json() for file in status_files if file.exists()]
        if result is None and not attempts:
            raise InputError(
                f"{self.location} holds no run, finished or started. Give the folder that was passed to --out."
            )
        return {"result": result, "unfinished": sorted(attempts, key=lambda attempt: attempt["updated"])}

    def clear_work(self, fingerprint: str | None = None) -> None:
        """Remove one attempt's checkpoints, or with None, every attempt's and their drafts. Leave no empty folder."""
        work_folders = [self.work_folder(fingerprint)] if fingerprint else self.unfinished_work()
        for folder in work_folders:
            folder.remove()
        if fingerprint is None:
            for file in (self.result_file, self.location / "weights.parquet", self.location / "zarr.json"):
                file.remove_temporary_files()
        for folder in (self.location / "work", self.location / "models", self.location):
            folder.remove_if_empty()


def _model_names(result: Mapping[str, Any]) -> list[str]:
    """Return the fingerprints of a result's model and of the earlier ones that it keeps, newest first."""
    return [result["fingerprint"], *result.get("earlier", ())]


def run_group_column(result: Mapping[str, Any]) -> str | None:
    """Return the column by which rows belong together, if the run was told of one or found one."""
    found_groups = result.get("validation", {}).get("groups") or {}
    return result["settings"].get("group") or found_groups.get("column")


def base_fingerprint(result: Mapping[str, Any]) -> str:
    """Return the fingerprint of the `select` from which updates have led to this result, or its own if none have."""
    return result["update"]["base"] if "update" in result else result["fingerprint"]


def baseline_error(result: Mapping[str, Any]) -> float:
    """Return the error that `select` estimated. Updates hand it on, so that a drop is always measured against it."""
    return result.get("baseline_error", result["target_error"]["estimate"])


def learned_ledger_entries(result: Mapping[str, Any]) -> list[str]:
    """Return the identities of the ledger's entries whose labels this result's model has learned from."""
    return result["update"]["labels"] if "update" in result else []


def run_input_urls(result: Mapping[str, Any]) -> list[str]:
    """Return the paths and URLs of the tables that a `select` read. A table that was in memory has none."""
    urls = []
    for table in result["inputs"].values():
        urls += [part["url"] for part in table.get("parts", [table]) if part["url"]]
    return urls
