"""A RULE, made to fit one model's classes."""

import math
from dataclasses import replace

import numpy as np

from dshift.arrays import Array
from dshift.deciding.rules import Rule
from dshift.errors import InputError, listing
from dshift.inputs import open_table
from dshift.io.columns.classes import UNLABELED, Classes
from dshift.io.formats.csv_layout import CsvOptions
from dshift.io.location import without_secrets


def rule_for(text: str, classes: Classes) -> Rule:
    rule = Rule.parse(text)
    if rule.kind == "costs":
        return replace(rule, subject=without_secrets(rule.subject), costs=_costs(rule.subject, classes))
    if rule.subject and classes.code_of([rule.subject]) == [UNLABELED]:
        raise InputError(f"--decide names the class {rule.subject!r}, and the classes are {listing(classes.values)}.")
    return replace(rule, code=classes.code_of([rule.subject])[0]) if rule.subject else rule


def rule_mark(text: str | None) -> list[str]:
    """So that an edit to the file of costs counts as a change of settings."""
    rule = Rule.parse(text or "accuracy")
    return [open_table(rule.subject, "costs", CsvOptions(header=True)).fingerprint()] if rule.kind == "costs" else []


def _costs(file: str, classes: Classes) -> Array:
    """A row for each true class, named in the first column, and a column for each predicted one."""
    table, everyone = open_table(file, "costs", CsvOptions(header=True)), list(range(len(classes)))
    first, *predicted = names = list(table.types)
    batch = next(table.batches(0, 2**16, 2**16, [], names), None)
    true = table.exact_values(batch.others[first]).to_pylist() if batch else []
    rows, columns = classes.code_of(true), classes.code_of(predicted)
    if not batch or sorted(rows) != everyone or sorted(columns) != everyone:
        raise InputError(
            f"{table.name} must have one row for each true class, named in its first column, and one column for each "
            f"predicted class: {listing(classes.values)}. Its rows are {listing(true)}, and its columns "
            f"{listing(predicted)}."
        )
    costs = np.column_stack([table.notation.numbers(batch.others[name])[0] for name in predicted])
    if not math.isfinite(costs.sum()):
        row, column = np.argwhere(~np.isfinite(costs))[0]
        raise InputError(
            f"{table.name} has no cost in row {true[row]!r}, column {predicted[column]!r}. Write a number."
        )
    return costs[np.ix_(np.argsort(rows), np.argsort(columns))]
