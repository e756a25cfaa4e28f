"""The saved model: `model.npz`, and beside it any source rows and engines that it votes with."""

from collections.abc import Iterator
from dataclasses import dataclass

from dshift.adapting.classifier import AdaptingClassifier
from dshift.errors import DamagedError, InputError
from dshift.io import records
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.user import Call
from dshift.monitoring.reference import Reference
from dshift.neighbors.audit import Approximation
from dshift.neighbors.index import Points
from dshift.selection.asking import Pool
from dshift.selection.classifier import Member
from dshift.stored import stored

FORMAT = 2
MODEL, POOL = "model.npz", "pool.npz"


@stored("voting-model")
@dataclass(frozen=True)
class SavedModel:
    """A committee of k-NN votes over the whole source. Pickles of 0.1 name this class, so it keeps its name."""

    schema: Schema
    classes: Classes
    label: str
    members: list[Member]  # φ̂ first
    rows: list[list[str]]  # for each member, the files of its source rows
    engines: list[str | None]  # and of its approximate engine, if it has one

    @property
    def files(self) -> list[str]:
        return [*(name for names in self.rows for name in names), *filter(None, self.engines)]


@stored("learned-model")
@dataclass(frozen=True)
class LearnedModel:
    """It is all in `model.npz`."""

    schema: Schema
    classes: Classes
    label: str
    domain: str | None  # the column that names a row's domain
    classifier: AdaptingClassifier
    reference: Reference  # for checking later batches

    @property
    def files(self) -> list[str]:
        return []


# A file can name these and the classes that they hold, so they must be registered before it is read.
REGISTERED = (Call, Approximation, Pool)


def save_model(folder: Location, model: SavedModel | LearnedModel) -> None:
    records.save(folder / MODEL, {"format": FORMAT, "model": model})


def load_model(folder: Location) -> SavedModel | LearnedModel:
    content = records.load(folder / MODEL)
    if content["format"] > FORMAT:
        raise InputError(f"{folder} has model format {content['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return content["model"]


def load_rows(folder: Location, files: list[str]) -> Iterator[Points]:
    return (records.load(folder / name) for name in files)


def verify(folder: Location) -> None:
    """Raise a DamagedError for the first file that is missing or corrupt."""
    for name in load_model(folder).files:
        records.load(folder / name)


def damaged(folder: Location) -> bool:
    try:
        verify(folder)
    except DamagedError:
        return True
    return False
