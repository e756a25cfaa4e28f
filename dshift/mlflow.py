"""Packaging a run as an MLflow model, which loads and serves after the run is gone.

It is a `pyfunc` model, and nothing in it is pickled. Its data is a copy of the run that has only the model in force.
Unless the run was selected with `examples`, that copy holds none of the user's texts.
Its loader is this module, so saved models name both this module's path and `_load_pyfunc`, and neither may change.
"""

import importlib.metadata
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dshift.data.files.location import Location
from dshift.data.store.models import source_votes
from dshift.errors import InputError, require_extra
from dshift.modalities.encoders.pretrained import EncodedColumn
from dshift.modalities.text.removal import CONSENT_ADVICE, model_without_texts, reads_text, result_without_texts
from dshift.model import Model
from dshift.report.page import render_report
from dshift.results.selection import SelectResult

require_extra("mlflow", "mlflow", "dshift.mlflow")

import mlflow  # noqa: E402
from mlflow.models import ModelSignature  # noqa: E402
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema  # noqa: E402
from mlflow.types.schema import AnyType  # noqa: E402

__all__ = ["log_model", "save_model"]

Run = str | os.PathLike[str] | Model
REPORT = "report.html"
MLFLOW_TYPES = {str: "string", int: "long", float: "double", bool: "boolean"}  # by the type of a class's name


def save_model(run: Run, path: str | os.PathLike[str], **options: Any) -> None:
    """Save the run's model in force as an MLflow model.

    Args:
        run: The folder that `select` wrote, or the model that it returned.
        path: A folder that is new or empty.
        options: As `mlflow.pyfunc.save_model` takes them, such as `code_paths` for a `python:` map.
    """
    is_empty_folder = Path(path).is_dir() and not os.listdir(path)
    if Path(path).exists() and not is_empty_folder:
        raise InputError(f"{path} exists. Move it, or choose another path.")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = _package(_as_model(run), Path(scratch), options)
        mlflow.pyfunc.save_model(os.fspath(path), **arguments)


def log_model(run: Run, name: str = "model", **options: Any) -> Any:
    """Log the run's model in force, its metrics and its report to the active MLflow run.

    Args:
        run: The folder that `select` wrote, or the model that it returned.
        name: The name of the logged model.
        options: As `mlflow.pyfunc.log_model` takes them, such as `registered_model_name`.

    Returns:
        MLflow's `ModelInfo`.
    """
    model = _as_model(run)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = _package(model, Path(scratch), options)
        mlflow.log_artifact(str(Path(arguments["data_path"], REPORT)), name)  # which starts a run if none is active
        info = mlflow.pyfunc.log_model(name=name, **arguments)
    mlflow.log_metrics(_metrics(model.result), model_id=info.model_id)
    return info


def _as_model(run: Run) -> Model:
    """Return the run's model, and refuse a realigned copy, whose files are in no run."""
    model = run if isinstance(run, Model) else Model(run)
    if model._realigned:
        raise InputError("A realigned copy is in no run. Pass the run, or select again with that batch as the target.")
    return model


def _metrics(result: dict[str, Any]) -> dict[str, float]:
    """Return the numbers from a model's result that MLflow records."""
    error = result["target_error"]
    return {
        "estimated_error": error["estimate"],
        "estimated_error_low": error["low"],
        "estimated_error_high": error["high"],
        "source_rows": result["rows"]["source"],
    }


def _package(model: Model, scratch: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Copy the model and dshift's own code into a scratch folder, and return the arguments for MLflow to save them."""
    if not model.result["settings"].get("examples"):
        model = _without_texts(model, options)
    run = Location.of(scratch / "run")
    result = _write_standalone_run(model, run)
    # The package goes with the model: whatever a package index has under the name dshift need not be this.
    code = shutil.copytree(Path(__file__).parent, scratch / "dshift", ignore=shutil.ignore_patterns("__pycache__"))

    metadata = {"model": result["fingerprint"], "selected": result["selected"]["name"], "verdict": result["verdict"]}
    defaults = {"signature": _signature(model), "pip_requirements": _requirements(model)}
    required = {
        "loader_module": __name__,
        "data_path": run.url,
        "code_paths": [str(code), *options.get("code_paths", ())],
        "metadata": metadata | _metrics(result) | options.get("metadata", {}),
    }
    return defaults | options | required


def _without_texts(model: Model, options: dict[str, Any]) -> Model:
    """Return a copy of the model that holds none of the user's texts, and refuse options that would store some."""
    if options.get("input_example") is not None and reads_text(model._saved.schema):
        raise InputError(f"MLflow would store the texts of `input_example`. Leave it out. {CONSENT_ADVICE}")
    shared = Model(model)
    shared._saved = model_without_texts(model._saved)
    shared.result = SelectResult.from_dict(result_without_texts(model.result))
    return shared


def _write_standalone_run(model: Model, run: Location) -> dict[str, Any]:
    """Write a run that has this model alone, and none of the ledger's labels, and return its result."""
    result: dict[str, Any] = model.result | {"earlier": []}
    model._write_model(run / "models" / result["fingerprint"])
    (run / "result.json").write_json(result)
    (run / REPORT).write(render_report(model.result))
    return result


def _signature(model: Model) -> ModelSignature:
    """Return the model's input columns, output columns and parameters.

    The inputs may have any type. MLflow would refuse whole numbers for a column of floats, so dshift itself checks
    each value. A model of genes, or of columns that are known by position, lists no inputs.
    """
    saved = model._saved
    inputs: list[Any] = [ColSpec(AnyType(), name) for name in saved.schema.columns]
    if saved.domain:
        inputs.append(ColSpec(AnyType(), saved.domain, required=False))
    has_named_inputs = not (model.result.get("genes") or saved.schema.unnamed_widths)
    outputs: list[Any] = [
        ColSpec(MLFLOW_TYPES[type(saved.classes.values[0])], "prediction"),
        ColSpec("double", "confidence"),
        ColSpec("boolean", "supported"),
        ColSpec("string", "model"),
    ]
    parameters = [ParamSpec("probabilities", "boolean", False), ParamSpec("explain", "long", 0)]
    return ModelSignature(Schema(inputs) if has_named_inputs else None, Schema(outputs), ParamSchema(parameters))


def _needed_extras(model: Model) -> set[str]:
    """Return the extras of dshift that the model needs. An encoder's is named after its medium."""
    extras = set()
    for derivation in model._saved.schema.derivations.values():
        if isinstance(derivation, EncodedColumn) and not derivation.encoder.runs_user_code:
            extras.add(derivation.encoder.medium)
    has_approximate_index = any(vote.engine_file for vote in source_votes(model._saved.classifier))
    if has_approximate_index and find_spec("faiss"):
        extras.add("faiss")
    return extras


def _requirements(model: Model) -> list[str]:
    """Return dshift's own requirements, and those of the extras that the model needs, at the installed versions."""
    from packaging.requirements import Requirement

    extras = _needed_extras(model)
    versions = {}
    for requirement in map(Requirement, importlib.metadata.requires("dshift") or ()):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in extras):
            continue
        name = requirement.name
        if requirement.extras:
            name += f"[{','.join(requirement.extras)}]"
        # A local version such as PyTorch's "+cpu" is on no index.
        versions[name] = importlib.metadata.version(requirement.name).partition("+")[0]
    return [f"{name}=={version}" for name, version in versions.items()]


class _ServedModel:
    """A model behind the interface that MLflow's `pyfunc` expects."""

    def __init__(self, run: str) -> None:
        self._model = Model(run)
        self._model._detach()

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Return a frame of predictions, with the model's fingerprint in the column `model`."""
        options = {name: value for name, value in (params or {}).items() if value}
        predictions = self._model.predict_frame(model_input, **options)
        return predictions.assign(model=self._model.result["fingerprint"])


def _load_pyfunc(path: str) -> _ServedModel:
    """Load a saved model from its data folder. MLflow calls this by its name."""
    return _ServedModel(path)
