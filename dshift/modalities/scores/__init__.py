"""The user's own model, which dshift knows only by the columns that hold its probabilities and its decisions.

It is called the *monitored model*. It is a candidate, its scores are inputs to the other candidates, and its metrics
are estimated and measured beside dshift's.
"""
