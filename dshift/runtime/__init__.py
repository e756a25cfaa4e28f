"""Tasks, resuming and clusters: the only code that knows Dask."""

# A task may read a stored model, whose classes must be registered in its process.
import dshift.kinds.registry
import dshift.store.legacy  # noqa: F401
