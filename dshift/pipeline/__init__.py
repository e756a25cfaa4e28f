"""Plans, tasks, resuming and clusters: the only code that knows Dask."""

# A stored model may name these modules' classes, which must be registered in every process that reads one.
import dshift.kinds.registry
import dshift.legacy  # noqa: F401
