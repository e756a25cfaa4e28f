"""Holding signals back while a cluster starts or closes: cut short, either would leave workers behind."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # handlers never run here
        yield
        return
    arrived: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if arrived:
            signal.raise_signal(arrived[0])


@contextlib.contextmanager
def shielded(manager: AbstractContextManager[T]) -> Iterator[T]:
    """The manager, with SIGINT and SIGTERM put off until it has been entered, or left."""
    stack = contextlib.ExitStack()
    try:
        with _signals_deferred():
            value = stack.enter_context(manager)
        yield value
    finally:
        with _signals_deferred():
            stack.close()
