"""Telling whether a job has made its predictions already.

A scheduled job may be rerun at any time. So the work has a fingerprint, and a job leaves a *receipt* beside its output:
its result, with that fingerprint and the output's own. A rerun that finds both unchanged does nothing more. Nor
does one that finds the same rows in another order or in other files.
"""

from collections.abc import Mapping
from typing import Any

from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder, base_fingerprint
from dshift.errors import InputError
from dshift.pipeline.prediction.request import PredictRequest, PredictWork
from dshift.results.batches import PredictResult


def stored_receipt(job: PredictWork) -> PredictResult | None:
    """Return the receipt beside the output, if it is of this very work and the output has not changed since."""
    request = job.request
    if job.overwrite is None or not request.destination.receipt_file.exists():
        return None
    receipt = request.destination.receipt_file.read_json()
    model_name = request.model_folder.name
    if not job.overwrite and _is_from_same_selection(receipt, request):
        model_name = receipt.get("model", model_name)
    # A receipt with no base is of release 0.4 or before, whose fingerprints left out the external files.
    with_external_files = "base" in receipt or job.overwrite
    origin = receipt.get("origin") or {}
    earlier_batch = origin.get("input", {}).get("fingerprint")
    if receipt.get("fingerprint") != job.fingerprint_under(model_name, with_external_files, earlier_batch):
        return None
    if not request.destination.has_fingerprint(receipt.get("output")):
        return None
    has_same_files = earlier_batch in (None, job.batch_record.fingerprint)
    return PredictResult.from_dict(receipt) if has_same_files or job.has_same_rows(origin) else None


def _is_from_same_selection(receipt: Mapping[str, Any], request: PredictRequest) -> bool:
    """Return whether only updates and rollbacks lie between the receipt's model and the one in force.

    Those leave a finished job finished, where a new `select` does not.
    """
    model_name = str(receipt.get("model"))
    base = base_fingerprint(request.run_result)
    if base in (model_name, receipt.get("base")):
        return True
    if not (request.run.model_folder(model_name) / "result.json").exists():
        return False
    if model_name not in request.run_result.get("earlier", ()):  # it was rolled back
        return True
    return base_fingerprint(request.run.archived_result(model_name)) == base


def refuse_other_predictions(job: PredictWork) -> None:
    """Raise an InputError if a job that may not overwrite finds the predictions of other work in its place."""
    out = job.request.destination
    if job.overwrite is not False or out.is_shared or not out.location.exists():
        return
    if stored_receipt(job) is None and not _was_interrupted(job):
        raise InputError(f"{out.location} holds predictions for other inputs. Choose another path, or set overwrite.")


def _was_interrupted(job: PredictWork) -> bool:
    """Return whether the output may be this job's own, which lacks its receipt. The model may have changed since."""
    request = job.request
    model_names = {base_fingerprint(request.run_result), *(request.run.location / "models").names()}
    attempts = RunFolder(request.destination.work_folder)
    return any(attempts.work_folder(job.fingerprint_under(name)).exists() for name in model_names)


def recorded_batch(request: PredictRequest, overwrite: bool | None) -> dict[str, Any] | None:
    """Return the record of the batch that is in a job's receipt, if there is one."""
    file = request.destination.receipt_file
    receipt = file.read_json() if overwrite is not None and file.exists() else {}
    return (receipt.get("origin") or {}).get("input")


def is_receipt(file: Location) -> bool:
    """Return whether a file looks like a receipt, by a key that every release has written."""
    return b'"unsupported_share"' in file.read()
