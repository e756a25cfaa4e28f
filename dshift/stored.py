"""The dataclasses that may be written to a file, each under a tag.

A tag and its fields are the stored format, so a class can be renamed or moved freely. A new field needs a default.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

CLASS_OF_TAG: dict[str, type] = {}
TAG_OF_CLASS: dict[type, str] = {}
# For a tag of an earlier format: from its fields to today's object. Fields that are today's pass through unchanged.
UPGRADES: dict[str, Callable[[dict[str, Any]], Any]] = {}


def stored(tag: str) -> Callable[[T], T]:
    def register(kind: T) -> T:
        if CLASS_OF_TAG.setdefault(tag, kind).__qualname__ != kind.__qualname__:
            raise ValueError(f"The tag {tag!r} is taken by {CLASS_OF_TAG[tag]}.")
        TAG_OF_CLASS[kind] = tag
        return kind

    return register
