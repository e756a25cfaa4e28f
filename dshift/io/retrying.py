"""Trying again after a failure of storage that may pass. Every request and every task is safe to repeat."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from dshift.errors import ChangedError, DamagedError, StorageError

T = TypeVar("T")
PAUSES = (0.5, 2.0, 5.0)  # in seconds
LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)


def retried(call: Callable[[], T]) -> T:
    for pause in PAUSES:
        try:
            return call()
        except (DamagedError, ChangedError):
            raise
        except StorageError as error:
            if isinstance(error.__cause__, PermissionError) or getattr(error.__cause__, "errno", None) in LASTING:
                raise
            logging.getLogger("dshift").warning("%s. Trying again.", str(error).rstrip("."))
            time.sleep(pause)
    return call()
