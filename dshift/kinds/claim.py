"""What a kind of column makes of the tables of one `select`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dshift.io.columns.schema import Feature, Schema
from dshift.io.location import Location
from dshift.io.rows import Block, Rows

T = TypeVar("T")


class Tasks(Protocol):
    """Runs tasks on the workers. With `keep`, their answers are stored there and never computed twice."""

    def map(self, stage: str, tasks: Mapping[str, Callable[[], T]], keep: Location | None = None) -> list[T]: ...

    def one(self, stage: str, call: Callable[[], T], keep: Location | None = None) -> T: ...


class Claim:
    """A kind overrides what it needs. This one changes nothing."""

    notices: Sequence[str] = ()

    def ordinary(self, columns: list[str]) -> list[str]:
        """Of the columns that could be features, those that are left to be taken as numbers or categories."""
        return columns

    def embeddings(self, names: list[str]) -> list[str]:
        """Of the embeddings that every table stores, those that `auto` may use."""
        return names

    def marked(self, feature: Feature) -> Feature:
        """A stored embedding, with what this kind knows of it."""
        return feature

    def drafts(self) -> list[Feature]:
        """The features that `fit` will give, nearly enough to plan by."""
        return []

    def fit(
        self, tasks: Tasks, tables: Mapping[str, Rows], class_sizes: Sequence[int], work: Location
    ) -> tuple[list[Feature], dict[str, Any]]:
        """The features that it derives, and its keys of `result.json`."""
        return [], {}

    def misfits(
        self, schema: Schema, pool: tuple[str, ...], source: Block, target: Block
    ) -> tuple[list[str], list[str]]:
        """The features that the samples show to mean something else in the target, and notices."""
        return [], []

    def warnings(self, unsupported_share: float) -> list[str]:
        return []
