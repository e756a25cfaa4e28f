"""What a worker keeps between tasks. It is cheaper to rebuild after a crash than to ship between workers."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Kept = TypeVar("Kept")

_lock = threading.RLock()
_slots: dict[str, tuple[Hashable, Any]] = {}


def held(slot: str, key: Hashable, make: Callable[[], Kept]) -> Kept:
    """A slot holds one thing, so the memory that the plan counted on is all that is kept.

    The slots are "sample", "split", "sample-folds", "columns", and "bulk" for a model with its indexes.
    """
    with _lock:
        if slot not in _slots or _slots[slot][0] != key:
            _slots.pop(slot, None)
            _slots[slot] = key, make()
        return _slots[slot][1]


def release() -> None:
    _slots.clear()
