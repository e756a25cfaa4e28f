"""The stages of `select`."""
