"""The errors that dshift raises on purpose. Each message names the cause and the mend."""

import difflib
import importlib.util
import numbers
import os
from collections.abc import Iterable


class DshiftError(Exception):
    """A failure that needs no traceback to be understood."""

    exit_status = 1


class InputError(DshiftError, ValueError):
    """Bad data, or a bad option."""

    exit_status = 2


class UserCodeError(InputError):
    """A `python:` map cannot be imported, perhaps on one worker only."""


class UnusableBatchError(InputError):
    """A monitored batch is too broken to be labelled."""

    exit_status = 3


class StorageError(DshiftError, OSError):
    """A stored file is corrupt or missing, or cannot be written."""


class DamagedError(StorageError):
    """A file is missing, or fails its checksum. Other failures of storage may pass, and are no reason to redo work."""


class ChangedError(StorageError):
    """An input changed while it was being read."""


class ClusterError(DshiftError, RuntimeError):
    """The cluster cannot do the work."""


class UnreachableError(ClusterError, InputError):
    """No scheduler answers at the address. That may pass, or the address may be wrong."""

    exit_status = 1


class GateError(DshiftError):
    """A job finished, but outside the limits that it states."""

    exit_status = 3


def listing(names: Iterable[object], most: int = 12) -> str:
    quoted = [repr(name) for name in names]
    if len(quoted) > most:  # the last is kept, as it is often the label
        return f"{', '.join(quoted[: most - 1])}, … {quoted[-1]} ({len(quoted):,} in all)"
    return ", ".join(quoted) or "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The nearest known name as a question, or else all the names."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"It has {listing(known)}."


def as_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """One name is not a list of its letters. A frame may name its columns by numbers."""
    if isinstance(given, str | numbers.Integral | os.PathLike):
        return (str(given),)
    return () if given is None else tuple(map(str, given))


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Without importing it, which can take seconds."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the package {module}. Install it with: pip install 'dshift[{extra}]'")


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
