"""What results say of a model's repairs."""

from collections.abc import Sequence

from dshift.data.features.schema import Schema
from dshift.monitor.repairs import Renumbering, Repair, Repairs
from dshift.results.common import ColumnRepair


def describe_repairs(schema: Schema, repairs: Repairs) -> list[ColumnRepair]:
    """Return a record of each repaired column. One that gives several features, as a date does, has the first's."""
    described: dict[str, ColumnRepair] = {}
    for repair in repairs.columns:
        name = schema.by_name[repair.feature].column
        record = ColumnRepair(
            name=name,
            fault=repair.fault,
            action="undone" if repair.undo else "avoided",
            avoided_share=repair.avoided_share,
            what=_in_words(name, repair),
        )
        described.setdefault(name, record)
    return list(described.values())


def avoided_columns(repairs: Sequence[ColumnRepair]) -> list[str]:
    """Return the columns that a model does without, in all rows or in those at fault."""
    return [repair.name for repair in repairs if repair.action == "avoided"]


def _in_words(name: str, repair: Repair) -> str:
    """Return a sentence that says what a repair does."""
    share = repair.avoided_share
    if repair.undo is None:
        rows = "" if share == 1 else f" in the {share:.0%} of rows that are at fault"
        return f"The predictions do without `{name}`{rows}."
    if isinstance(repair.undo, Renumbering):
        unsure = f", and do without it in the {share:.0%} of rows whose code is in doubt" if share >= 0.005 else ""
        return f"The predictions undo the exchange of the codes of `{name}`{unsure}."
    if repair.origin != repair.position:
        return f"The predictions read `{name}` from the column that it was swapped with."
    steps = []
    if repair.undo.factor != 1:
        steps.append(f"multiplying it by {repair.undo.factor:.4g}")
    if repair.undo.offset:
        steps.append(f"{'adding' if repair.undo.offset > 0 else 'subtracting'} {abs(repair.undo.offset):.4g}")
    how = " and ".join(steps) or "taking the nearest of its usual values"
    missing = f", and do without it in the {share:.0%} of rows that lack it" if share else ""
    return f"The predictions undo the change in `{name}`, by {how}{missing}."
