"""Classification under distribution shift: domain adaptation, error estimation and monitoring.

`select` learns a model from a labelled source and adapts it to a target, and `ShiftClassifier` does the same as a
scikit-learn estimator. What is named here is public, and every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"

if TYPE_CHECKING:
    from dshift import bounds
    from dshift.api import backtest, compare, ingest, load, reweight, rollback, score, select, update
    from dshift.errors import (
        ChangedError,
        ClusterError,
        DamagedError,
        DshiftError,
        InputError,
        StorageError,
        UnreachableError,
        UnusableBatchError,
        UserCodeError,
    )
    from dshift.estimator import ShiftClassifier
    from dshift.model import Model
    from dshift.results.backtests import BacktestResult
    from dshift.results.batches import CheckResult, PredictResult
    from dshift.results.common import TargetError
    from dshift.results.diagnosis import DiagnoseResult
    from dshift.results.labels import CompareResult, ScoreResult
    from dshift.results.selection import SelectResult
    from dshift.results.weighting import ReweightResult
    from dshift.reweighted import ReweightedClassifier

__all__ = [
    "BacktestResult",
    "ChangedError",
    "CheckResult",
    "ClusterError",
    "CompareResult",
    "DamagedError",
    "DiagnoseResult",
    "DshiftError",
    "InputError",
    "Model",
    "PredictResult",
    "ReweightResult",
    "ReweightedClassifier",
    "ScoreResult",
    "SelectResult",
    "ShiftClassifier",
    "StorageError",
    "TargetError",
    "UnreachableError",
    "UnusableBatchError",
    "UserCodeError",
    "backtest",
    "bounds",
    "compare",
    "ingest",
    "load",
    "reweight",
    "rollback",
    "score",
    "select",
    "update",
]

_PUBLIC_MODULES = ("bounds", "mlflow")  # the second needs an extra, so `import *` leaves it out
_NAMES_BY_MODULE = {
    "api": ("backtest", "compare", "ingest", "load", "reweight", "rollback", "score", "select", "update"),
    "errors": (
        "ChangedError",
        "ClusterError",
        "DamagedError",
        "DshiftError",
        "InputError",
        "StorageError",
        "UnreachableError",
        "UnusableBatchError",
        "UserCodeError",
    ),
    "estimator": ("ShiftClassifier",),
    "model": ("Model",),
    "results.backtests": ("BacktestResult",),
    "results.batches": ("CheckResult", "PredictResult"),
    "results.common": ("TargetError",),
    "results.diagnosis": ("DiagnoseResult",),
    "results.labels": ("CompareResult", "ScoreResult"),
    "results.selection": ("SelectResult",),
    "results.weighting": ("ReweightResult",),
    "reweighted": ("ReweightedClassifier",),
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that a worker or `dshift --help` does not wait for scikit-learn."""
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"dshift.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"dshift.{module}"), name)
    raise AttributeError(f"module 'dshift' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, imported or not."""
    return [*__all__, "__version__"]
