"""AnnData: genes as columns, `obs` as annotations and `obsm` as embeddings."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.errors import InputError, StorageError
from dshift.io.location import Location
from dshift.io.matrices import Arrays, InMemory, MatrixTable
from dshift.io.table import Table

KEY = "cell"


def is_anndata_store(location: Location) -> bool:
    return (location / "obs").exists() and (location / "var").exists()


def anndata_table(source: Location | Any, name: str) -> Table:
    if isinstance(source, Location):
        table = MatrixTable(functools.partial(_opened, source), name, source)
    else:
        columns = {str(column): values.array for column, values in source.obs.items()}
        embeddings = {key: getattr(value, "values", value) for key, value in source.obsm.items()}
        arrays = _arrays(source.X, source.var_names, source.obs_names.to_numpy(), columns, embeddings)
        table = MatrixTable(InMemory(arrays), name, None)
    table.key, table.partial_overlap = KEY, True
    return table


def _arrays(matrix: Any, genes: Any, cells: Any, columns: dict[str, Any], embeddings: dict[str, Any]) -> Arrays:
    if matrix is None:
        matrix, genes = np.empty((cells.shape[0], 0), np.float32), []
    flat = {key: value for key, value in embeddings.items() if len(value.shape) == 2}
    sparse = getattr(matrix, "format", None) == "csr"
    return Arrays(matrix, [str(gene) for gene in genes], columns | {KEY: cells}, flat, sparse)


@dataclass(frozen=True)
class _Column:
    """A column of `obs`, read a slice at a time."""

    element: Any

    @property
    def _values(self) -> Any:
        element = self.element
        return element if hasattr(element, "shape") else element["codes" if "codes" in element else "values"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    def __getitem__(self, rows: slice) -> Any:
        import pandas as pd
        from anndata.io import read_elem

        stored = self._values
        values = (stored.asstr() if stored.dtype.kind == "O" and hasattr(stored, "asstr") else stored)[rows]
        if hasattr(self.element, "shape"):
            return values
        if "codes" in self.element:
            return pd.Categorical.from_codes(values, read_elem(self.element["categories"]))
        return pd.Series(values.tolist()).convert_dtypes().mask(self.element["mask"][rows])


@contextlib.contextmanager
def _root(location: Location) -> Iterator[Any]:
    if location.is_folder():
        import zarr

        from dshift.io.zarr_stores import store_at

        yield zarr.open_group(store_at(location), mode="r")
        return
    import h5py

    with contextlib.ExitStack() as stack:
        try:
            file = h5py.File(location.url if location.local else stack.enter_context(location.open()), "r")
        except OSError as error:
            if error.errno:  # the storage's own failure, which may pass
                raise StorageError(f"Cannot read {location}: {error}") from error
            raise InputError(f"{location} is not a readable .h5ad file ({error}). Save it again.") from error
        yield stack.enter_context(file)


@contextlib.contextmanager
def _opened(location: Location) -> Iterator[Arrays]:
    try:
        from anndata.io import read_elem, sparse_dataset
    except ImportError as error:
        raise InputError(f"To read {location}, install dshift's `anndata` extra.") from error

    def lazily(element: Any) -> Any:
        encoding = element.attrs.get("encoding-type")
        if encoding == "csr_matrix":
            return sparse_dataset(element)
        if encoding == "csc_matrix":  # has no rows to read in chunks
            return read_elem(element).tocsr()
        return read_elem(element).to_numpy() if encoding == "dataframe" else element

    with _root(location) as root:
        if not all(part in root and "_index" in root[part].attrs for part in ("obs", "var")):
            raise InputError(f"{location} is no AnnData file, or a very old one. Save it again with anndata.")
        obs, var = root["obs"], root["var"]
        embeddings = {key: lazily(root["obsm"][key]) for key in sorted(root["obsm"])} if "obsm" in root else {}
        yield _arrays(
            lazily(root["X"]) if "X" in root else None,
            read_elem(var[var.attrs["_index"]]),
            _Column(obs[obs.attrs["_index"]]),
            {name: _Column(obs[name]) for name in obs.attrs["column-order"]},
            {key: value for key, value in embeddings.items() if hasattr(value, "shape")},
        )
