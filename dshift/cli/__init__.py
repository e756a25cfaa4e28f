"""The `dshift` command."""
