"""Hashing a call: its function and all its arguments, to the same digest in every process.

A checkpoint is named by this hash, so a task whose inputs differ in any way never finds another task's result. A pickle
cannot stand in for it, since its bytes depend on which objects are shared, on the order of sets, and on what has been
cached.

Three kinds of argument are hashed by less than their content:

- The output of another task is hashed by its file's name, which holds that task's own hash. So the hashes form a Merkle
  tree, and a change reaches every task that depends on it.
- A table is hashed by its address and its shape. Its cells are covered by the job's fingerprint, which names the work
  folder, so the driver does not read them again.
- A location is hashed by its address. So a file that depends on the plan must be a side file of the task that wrote it.
"""

import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.data.files.location import Location
from dshift.data.tables.table import Table, bytes_to_hash
from dshift.runtime.tasks import TaskOutput
from dshift.stored import TAG_OF_CLASS

HASH_LENGTH = 20  # hexadecimal digits
# The metadata of a dataclass's field that cannot change the result of any task, and so is left out of the hash.
UNHASHED = MappingProxyType({"hashed": False})
SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})

Digests = dict[int, tuple[Any, str]]  # by an object's `id`. The object is kept too, so that its `id` is not reused


class CallHasher:
    """Hashes the calls of one job, and visits only once what several of them share."""

    def __init__(self) -> None:
        # Tables and stored classes can be large, and do not change during a job. A list may grow between stages.
        self._of_job: Digests = {}
        self._of_stage: Digests = {}

    def hash_stage(self, calls: Collection[Callable[[], Any]]) -> list[str]:
        """Return the hash of each of a stage's calls."""
        hashes = [self._digest(call)[:HASH_LENGTH] for call in calls]
        self._of_stage.clear()
        return hashes

    def _digest(self, value: Any) -> str:
        """Return text that identifies a value: a scalar's `repr`, or a hash of anything else with its class."""
        kind = type(value)
        if kind in SCALAR_TYPES:
            return repr(value)
        known = self._of_job if kind in TAG_OF_CLASS or isinstance(value, Table) else self._of_stage
        if id(value) not in known:
            hasher = hashlib.sha256(kind.__qualname__.encode() + b"\n")
            hasher.update(self._content(value))
            known[id(value)] = (value, hasher.hexdigest())
        _, digest = known[id(value)]
        return digest

    def _joined(self, items: Collection[Any]) -> bytes:
        """Return the bytes that identify some values in their order."""
        if SCALAR_TYPES.issuperset(map(type, items)):  # a wide table has long lists of names
            return repr(list(items)).encode()
        return "\n".join(map(self._digest, items)).encode()

    def _content(self, value: Any) -> bytes:
        """Return the bytes that tell a value from the others of its class."""
        if isinstance(value, list | tuple):
            return self._joined(value)
        if isinstance(value, TaskOutput):
            return value.file.name.encode()
        if isinstance(value, Location | pa.DataType):
            return str(value).encode()  # which has no credentials, so they can be renewed between attempts
        if isinstance(value, np.ndarray | np.generic):
            cells = self._joined(value.ravel().tolist()) if value.dtype == object else value.tobytes()
            return f"{value.dtype.str}{value.shape}".encode() + cells
        if isinstance(value, pa.Array):
            return str(value.type).encode() + bytes_to_hash(value)
        if isinstance(value, set | frozenset):
            return self._joined(sorted(map(self._digest, value)))
        parts = _parts(value)
        return pickle.dumps(value) if parts is None else self._joined(parts)


def _parts(value: Any) -> list[Any] | None:
    """Return the values that define a function, a mapping or an object, or None if it has no visible state."""
    if isinstance(value, type):
        return [value.__module__, value.__qualname__]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.metadata != UNHASHED]
    if isinstance(value, Mapping):
        return [list(value), list(value.values())]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__module__, value.__qualname__, value.__defaults__, captured]
    if isinstance(value, Table):
        return [value.name, value.locations, value.rows, value.types, value.embeddings]
    if hasattr(value, "__dict__"):
        return [(name, item) for name, item in vars(value).items() if not _is_cached_property(type(value), name)]
    return None


def _is_cached_property(kind: type, name: str) -> bool:
    """Return whether this attribute is computed on first use, and so depends on what has run in this process."""
    return isinstance(getattr(kind, name, None), functools.cached_property)
