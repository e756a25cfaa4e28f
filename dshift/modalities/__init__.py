"""Optional support for columns that are neither numbers nor categories: dates, text, pictures and gene counts.

The scores of the user's own model are such columns too.

Each subpackage turns one type of column into features. Its `modality.py` has the subclass of `Modality` through which
`select` uses it, and detection.py decides which of those a table needs.
"""
