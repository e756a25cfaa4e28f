"""The passes over a table that come before any work on it."""
