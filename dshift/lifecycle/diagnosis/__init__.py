"""`diagnose`: why a model's error on some labelled rows differs from its error on held-out source rows.

`diagnose.py` runs it, `sampling.py` reads the rows, and `analysis.py` applies the methods to each model's mistakes.
"""
