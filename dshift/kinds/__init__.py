"""Kinds of column that need more than scaling. Each has a folder, and `registry.py` lists them."""
