"""Classification under distribution shift. What is named here is public; every module is private."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.5.0"

if TYPE_CHECKING:
    from dshift import bounds
    from dshift.api import compare, ingest, load, reweight, rollback, score, select, update
    from dshift.estimator import ReweightedClassifier, ShiftClassifier

__all__ = [
    "ReweightedClassifier",
    "ShiftClassifier",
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


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a worker or `dshift --help` does not wait for scikit-learn."""
    if name in ("bounds", "mlflow"):  # the second needs an extra, so `import *` leaves it out
        return importlib.import_module(f"dshift.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'dshift' has no attribute {name!r}")
    return getattr(importlib.import_module("dshift.estimator" if name.endswith("Classifier") else "dshift.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
