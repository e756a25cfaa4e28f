"""Writing a model that is held in memory as a run, such as `select` would have left."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.runs import RunFolder, run_input_urls
from dshift.errors import InputError
from dshift.report.page import render_report
from dshift.settings import fingerprint_of


@dataclass(frozen=True)
class ModelSnapshot:
    """All that a run holds of one model, in memory.

    Attributes:
        fitted: The model itself.
        files: The content of each file that lies beside it, such as the source rows that it votes with, by name.
        result: The result of its `select`.
        is_realigned: Whether it has been adapted to another batch since.
    """

    fitted: models.FittedModel
    files: Mapping[str, Any]
    result: dict[str, Any]
    is_realigned: bool


def save_run(snapshot: ModelSnapshot, run: RunFolder, overwrite: bool) -> None:
    """Put the model in force in a run's folder, under the rules that `select` has against overwriting.

    The result is committed after the model's files, so a save that is killed leaves the folder's earlier model, or
    none. Saving the same model again changes nothing.
    """
    fingerprint = _fingerprint_in(run, snapshot)
    result = snapshot.result | {"fingerprint": fingerprint}
    report = render_report(result)

    _refuse_to_replace(run, result, overwrite)
    write_model(run.model_folder(fingerprint), snapshot.fitted, snapshot.files)
    _refuse_to_replace(run, result, overwrite)  # a job may have finished here meanwhile
    in_force = run.intact_result()
    if in_force is None or in_force["fingerprint"] != fingerprint:
        run.commit(result)
    if not run.has_report_of(fingerprint):
        run.write_report(report)


def write_model(folder: Location, fitted: models.FittedModel, files: Mapping[str, Any]) -> None:
    """Write a model into its folder, after the files that lie beside it, which are given by name."""
    for name, content in files.items():
        records.save(folder / name, content)
    models.save_model(folder, fitted)


def content_fingerprint(fitted: models.FittedModel, result: Mapping[str, Any]) -> str:
    """Return a fingerprint that tells a model from any other of the same inputs and settings."""
    return fingerprint_of("saved", result["fingerprint"], _content_hash(fitted))


def _content_hash(fitted: models.FittedModel) -> str:
    """Return a hash of all that a model stores."""
    return hashlib.sha256(records.to_bytes(fitted.with_cache(None))).hexdigest()


def _fingerprint_in(run: RunFolder, snapshot: ModelSnapshot) -> str:
    """Return the name that the model is to have in this run: that of its `select`, unless that means another model.

    A realigned copy has the fingerprint of its original. So has a model that another release fitted to the same rows.
    """
    if snapshot.is_realigned:
        return content_fingerprint(snapshot.fitted, snapshot.result)
    fingerprint = snapshot.result["fingerprint"]
    folder = run.model_folder(fingerprint)
    if not (folder / models.MODEL_FILE).exists() or models.is_model_damaged(folder):
        return fingerprint
    is_same_model = _content_hash(models.load_model(folder)) == _content_hash(snapshot.fitted)
    return fingerprint if is_same_model else content_fingerprint(snapshot.fitted, snapshot.result)


def _refuse_to_replace(run: RunFolder, result: dict[str, Any], overwrite: bool) -> None:
    """Refuse a folder that `select` would refuse, and one in which an update has replaced this very model."""
    inputs = [Location.of(url) for url in run_input_urls(result)]
    run.refuse_other_work(result["fingerprint"], overwrite, inputs)
    in_force = run.finished_result(result["fingerprint"])
    if in_force and in_force["fingerprint"] != result["fingerprint"] and not overwrite:
        raise InputError(
            f"{run.location} has been updated since this model was saved there. Choose another --out, or put this "
            "model back in force with --overwrite."
        )
