"""The saved model: `model.npz`, and beside it each member's source rows and engine."""

from collections.abc import Iterator
from dataclasses import dataclass

from dshift.errors import InputError, StorageError
from dshift.io import records
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.schema import Feature, Schema
from dshift.maps.feature_map import Bend, FeatureMap, Linear, Scale
from dshift.maps.user import Call
from dshift.neighbors.audit import Approximation
from dshift.neighbors.cells import Cells
from dshift.neighbors.graph import Graph
from dshift.neighbors.index import Points
from dshift.selection.asking import Pool
from dshift.selection.classifier import Member

FORMAT = 1
MODEL, POOL = "model.npz", "pool.npz"


@dataclass(frozen=True)
class SavedModel:
    schema: Schema
    classes: Classes
    label: str
    members: list[Member]  # φ̂ first
    rows: list[list[str]]  # for each member, the files of its source rows
    engines: list[str | None]  # and of its approximate engine, if it has one

    @property
    def files(self) -> list[str]:
        return [*(name for names in self.rows for name in names), *filter(None, self.engines)]


# The names and fields of these classes are the stored format: a change to any needs a new FORMAT.
KINDS = (
    SavedModel,
    Schema,
    Feature,
    Classes,
    Member,
    FeatureMap,
    Scale,
    Linear,
    Bend,
    Call,
    Points,
    Approximation,
    Graph,
    Cells,
    Pool,
)


def save_model(folder: Location, model: SavedModel) -> None:
    records.save(folder / MODEL, {"format": FORMAT, "model": model})


def load_model(folder: Location) -> SavedModel:
    stored = records.load(folder / MODEL, KINDS)
    if stored["format"] != FORMAT:
        raise InputError(f"{folder} has model format {stored['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return stored["model"]


def load_rows(folder: Location, files: list[str]) -> Iterator[Points]:
    return (records.load(folder / name, KINDS) for name in files)


def verify(folder: Location) -> None:
    """Raise a StorageError for the first file that is missing or corrupt."""
    for name in load_model(folder).files:
        records.load(folder / name, KINDS)


def damaged(folder: Location) -> bool:
    try:
        verify(folder)
    except StorageError:
        return True
    return False
