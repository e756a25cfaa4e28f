"""The candidates' prequential predictions, which are kept beside an updated model for the next update."""

from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.errors import InputError

FILE = "forecasts.npz"
FORMAT = 1


class Forecasts(NamedTuple):
    """What some candidates predicted for some late rows, before they learned from those.

    Attributes:
        names: The candidates, with the selected ensemble first.
        ids: The rows' ids.
        proba: The probabilities, of shape (2, candidates, rows, classes): as the model stood, and realigned.
        supported: Whether each row lay near the selected model's source.
    """

    names: list[str]
    ids: Array
    proba: Array
    supported: Array

    @classmethod
    def load(cls, folder: Location) -> "Forecasts | None":
        """Read those that are kept beside a model, if there are any."""
        file = folder / FILE
        if not file.exists():
            return None
        content = records.load(file)
        if content["format"] > FORMAT:
            raise InputError(f"{file} has format {content['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
        return cls(*(content[name] for name in cls._fields))

    def save(self, folder: Location) -> None:
        """Keep them beside a model."""
        records.save(folder / FILE, {"format": FORMAT} | self._asdict())

    def take(self, rows: Array) -> "Forecasts":
        """Return the rows that a mask or some indices select."""
        return Forecasts(self.names, self.ids[rows], self.proba[:, :, rows], self.supported[rows])

    def of_candidates(self, names: list[str]) -> "Forecasts":
        """Return the predictions of these candidates. One that has made none inherits the selected ensemble's."""
        places = [self.names.index(name) if name in self.names else 0 for name in names]
        return self._replace(names=names, proba=self.proba[:, places])

    def followed_by(self, later: "Forecasts") -> "Forecasts":
        """Return these, and then some later ones. A row that is in both keeps the later prediction."""
        own = self.take(~np.isin(self.ids, later.ids))
        return Forecasts(
            self.names,
            np.concatenate([own.ids, later.ids]),
            np.concatenate([own.proba, later.proba], axis=2),
            np.concatenate([own.supported, later.supported]),
        )
