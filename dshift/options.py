"""The options of `select` and of `predict`, each declared once with its default and its help.

The command, the Python functions, the estimator and the job file all take them from here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

# The columns that predictions always have.
PREDICTION = "prediction"
CONFIDENCE = "confidence"
SUPPORTED = "supported"
STANDARD_OUTPUT_COLUMNS = (PREDICTION, CONFIDENCE, SUPPORTED)
# The columns that options add. A name that ends in an underscore is followed by a class or a number.
PROBABILITY = "probability_"
ACCEPTED = "accepted"
REASON = "reason_"
EFFECT = "effect_"
REVIEW = "review"
REVIEW_WEIGHT = "review_weight"
MONITORED = "monitored_"  # goes before the name of the monitored model's prediction, confidence and probabilities
# By option: the column that holds the values which `ShiftClassifier.fit` was given beside the source's rows.
GIVEN_COLUMNS = {"domain": "(domains)", "group": "(groups)", "weight": "(sample_weight)"}


def _option(
    default: Any, help_text: str, metavar: str | None = None, adds: str | None = None, has_address: bool = False
) -> Any:
    """Declare an option as a dataclass field.

    Args:
        default: Its value if it is not given.
        help_text: What `--help` and the docstrings say of it.
        metavar: What stands for its value in `--help`.
        adds: A regular expression for the names of the output columns that it adds.
        has_address: Whether its value may hold a URL, and so is left out of the `repr` for fear of credentials.
    """
    metadata = {"help": help_text, "metavar": metavar, "adds": adds}
    return field(default=default, repr=not has_address, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `select`. Their names go into results and fingerprints, so they cannot be renamed."""

    domain: str | None = _option(None, "The column that tells sites, subjects or batches apart.", "COL")
    time: str | None = _option(None, "A date or number to cut into periods, which are validated forwards.", "COL")
    group: str | None = _option(None, "The id of rows that belong together, such as one customer's.", "COL")
    weight: str | None = _option(None, "The column that says how much each source row counts.", "COL")
    scores: Mapping[Any, str] | None = _option(
        None, "The column that holds your own model's probability of a class. Of two, one is enough.", "CLASS=COL"
    )
    decisions: str | None = _option(
        None, "The column of the class that your model chose. Default: its likeliest.", "COL"
    )
    layer: str | None = _option(None, "Read an AnnData's genes from this layer, or from `raw`, and not from X.", "NAME")
    ignore: Sequence[str] = _option((), "Leave this column out.", "COL")
    categorical: Sequence[str] = _option((), "Treat this column's values as categories.", "COL")
    text: Sequence[str] = _option((), "A column of free text, if that is not plain from its cells.", "COL")
    image: Sequence[str] = _option((), "A column of pictures' bytes or paths, if that is not plain.", "COL")
    encoders: Sequence[str] = _option((), "A pretrained model of text or pictures: a hub's name, or a folder.", "NAME")
    cache: str | None = _option(
        None, "Keep what the encoders give in this folder, for later runs.", "DIR", has_address=True
    )
    budget: float | None = _option(
        None, "How much to spend on learning. Default: enough for all the rows, up to 10.", "CPU_MINUTES"
    )
    candidates: Sequence[str] = _option(
        "auto",
        "`auto` (the default), `subsets:K`, `columns:a,b`, `linear:K`, `embedding:NAME` or `python:module:attribute`.",
        "SPEC",
    )
    decide: str = _option(
        "accuracy",
        "accuracy, balanced, f1:CLASS, recall:CLASS=0.8, precision:CLASS=0.9 or costs:FILE.",
        "RULE",
        has_address=True,
    )
    adapt: str = _option(
        "auto", "auto adapts where the evidence allows; never leaves the target alone; always aligns it."
    )
    rule: str = _option("auto", "auto, source-margin, contraction or target-risk.")
    k: int | None = _option(None, "Neighbours in a vote. Default: chosen by the rule.")
    engine: str = _option("auto", "auto, exact, pynndescent or faiss.")
    scale: str = _option("standard", "`none` leaves given columns unstandardised.")
    committee: int | None = _option(None, "The most maps that vote. Default: 9 for `auto` candidates, else 1.")
    exhaustive: bool = _option(False, "Score every candidate on every row, with no racing.")
    reweight: bool = _option(False, "Weight source rows by p_target / p_source.")
    examples: bool = _option(False, "Show some texts or pictures of the data in the report and the result.")
    seed: int = _option(0, "Fixes every random choice.")


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The options of `predict` that say which columns the predictions have."""

    keep: Sequence[str] = _option((), "Copy this column into the output.", "COL")
    probabilities: bool = _option(False, "Add a column for each class's probability.", adds=f"{PROBABILITY}.*?")
    unassigned: str | None = _option(None, "The prediction of rows that are not supported.", "TEXT")
    decide: str | None = _option(None, "As in select. Default: the run's own.", "RULE", has_address=True)
    accept: float | None = _option(
        None, "Add `accepted`: the most rows that are together right this often.", "P", adds=ACCEPTED
    )
    per_class: bool = _option(False, "Make --accept hold among the rows that are predicted as each class.")
    review: int | None = _option(
        None,
        "Add `review`, true for N rows to look at, and `review_weight`: how many rows each stands for.",
        "N",
        adds=f"{REVIEW}|{REVIEW_WEIGHT}",
    )
    explain: int | None = _option(
        None, "Add the N cells or words that moved each row most.", "N", adds=rf"{REASON}\d+|{EFFECT}\d+"
    )


OPTIONS = {option.name: option for option in fields(Options)}
OUTPUT_OPTIONS = {option.name: option for option in fields(OutputOptions)}
LIST_OPTIONS = [name for name, option in OPTIONS.items() if option.type == Sequence[str]]
# The flag of each option of `select`, without its dashes.
FLAGS = {name: "encoder" if name == "encoders" else name for name in OPTIONS}
# A regular expression for the name of any output column that an option adds.
ADDED_OUTPUT_PATTERN = "|".join(
    [
        *(option.metadata["adds"] for option in OUTPUT_OPTIONS.values() if option.metadata["adds"]),
        f"{MONITORED}(?:{PREDICTION}|{CONFIDENCE}|{PROBABILITY}.*?)",
    ]
)
