"""A task whose answer is kept, so that a rerun reads it instead."""

import logging
from collections.abc import Callable
from typing import Any

from dshift.errors import DamagedError
from dshift.io import records
from dshift.io.location import Location


class Checkpointed:
    def __init__(self, location: Location, call: Callable[[], Any]) -> None:
        self.location, self.call = location, call

    def __call__(self) -> Any:
        if self.location.exists():
            try:
                return records.load(self.location)
            except DamagedError as error:
                logging.getLogger("dshift").warning("%s Computing it again.", error)
        answer = self.call()
        records.save(self.location, answer)
        return answer
