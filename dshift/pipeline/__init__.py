"""Plans, tasks, resuming and clusters: the only code that knows Dask."""
