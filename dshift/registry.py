"""The one way from the core to the optional features, each of which is imported when it is first used.

The optional features are the leaves of the import graph: `lifecycle/`, `modalities/` and `integrations/`. They import
the core, and the core reaches them only as attributes of this module, such as `registry.delta.open_delta`. So a job on
a table of numbers loads none of them.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

LEAF_MODULES = {
    "anndata_table": "modalities.cells.anndata_table",
    "cells": "modalities.cells.modality",
    "cells_destination": "modalities.cells.destination",
    "database_table": "integrations.database_table",
    "delta": "integrations.delta",
    "delta_destination": "integrations.delta_destination",
    "detection": "modalities.detection",
    "diagnosis": "lifecycle.diagnosis.diagnose",
    "history": "lifecycle.history",
    "iceberg": "integrations.iceberg",
    "label_sheets": "modalities.cells.label_sheets",
    "learned_rows": "lifecycle.updates.learned_rows",
    "neighbors": "modalities.neighbors",
    "ngrams": "modalities.text.ngrams",
    "novelty": "modalities.cells.novelty",
    "picture_files": "modalities.pictures.files",
    "picture_folders": "modalities.pictures.folders",
    "prometheus": "integrations.prometheus",
    "score_estimates": "modalities.scores.estimates",
    "score_importance": "modalities.scores.importance",
    "score_modality": "modalities.scores.modality",
    "score_model": "modalities.scores.model",
}
# Importing these defines every `@stored` class of the leaves.
MODULES_WITH_STORED_CLASSES = (
    "lifecycle.updates.marks",
    "modalities.cells.genes",
    "modalities.cells.novelty",
    "modalities.detection",
    "modalities.scores.candidate",
)


def import_stored_classes() -> None:
    """Import the leaves that define stored classes, so that a file which names one can be read."""
    for module in MODULES_WITH_STORED_CLASSES:
        importlib.import_module(f"dshift.{module}")


if TYPE_CHECKING:
    from dshift.integrations import database_table, delta, delta_destination, iceberg, prometheus
    from dshift.lifecycle import history
    from dshift.lifecycle.diagnosis import diagnose as diagnosis
    from dshift.lifecycle.updates import learned_rows
    from dshift.modalities import detection, neighbors
    from dshift.modalities.cells import anndata_table, label_sheets, novelty
    from dshift.modalities.cells import destination as cells_destination
    from dshift.modalities.cells import modality as cells
    from dshift.modalities.pictures import files as picture_files
    from dshift.modalities.pictures import folders as picture_folders
    from dshift.modalities.scores import estimates as score_estimates
    from dshift.modalities.scores import importance as score_importance
    from dshift.modalities.scores import modality as score_modality
    from dshift.modalities.scores import model as score_model
    from dshift.modalities.text import ngrams
else:

    def __getattr__(name: str) -> ModuleType:
        """Import the leaf module that is listed under this name."""
        if name not in LEAF_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"dshift.{LEAF_MODULES[name]}")
