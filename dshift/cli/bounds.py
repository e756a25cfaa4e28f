"""`dshift bounds`: every bound of the two papers that the given quantities allow."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

from typer import Option

from dshift import bounds as theory
from dshift.cli import display, json_output
from dshift.cli.options import AsJson
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.store.runs import RunFolder
from dshift.errors import InputError


class Formula(NamedTuple):
    """A function that gives a bound, and the names of the quantities that it takes, in order."""

    compute: Callable[..., theory.Bound]
    needs: tuple[str, ...]
    gives_dimension: bool = False  # whether its value is a distance dimension, which `target_labels` takes


# Theorem 7 takes the first distance dimension that can be computed, which is the most exact.
FORMULAS = (
    Formula(theory.distance_dimension_finite, ("candidates",), gives_dimension=True),
    Formula(theory.distance_dimension_subsets, ("columns", "subset_size"), gives_dimension=True),
    Formula(theory.distance_dimension_linear, ("columns",), gives_dimension=True),
    Formula(theory.target_labels, ("dimension", "source_rows", "epsilon", "delta")),
    Formula(theory.target_labels_finite, ("candidates", "epsilon", "delta")),
    Formula(theory.error_by_weight_ratio, ("source_error", "weight_ratio")),
    Formula(theory.error_by_total_variation, ("source_error", "total_variation")),
    Formula(theory.chebyshev_support, ("deviation", "epsilon")),
    Formula(theory.estimation_rows, ("cells", "weight_ratio", "epsilon", "delta")),
    Formula(theory.rejection_rows, ("accepted_rows", "weight_ratio", "delta")),
)
QUANTITIES_WITH_DEFAULTS = {"epsilon", "delta"}


def bounds(
    run: Annotated[
        list[str] | None, Option("--run", metavar="RUN", help="Take what is not given from a select or reweight run.")
    ] = None,
    candidates: Annotated[int | None, Option(help="|Φ|, the number of maps.")] = None,
    columns: Annotated[int | None, Option(help="D, the number of columns.")] = None,
    subset_size: Annotated[int | None, Option(help="K, the columns that a map keeps.")] = None,
    source_rows: Annotated[int | None, Option(help="n, the labelled source rows.")] = None,
    source_error: Annotated[float | None, Option(help="A classifier's error on the source.")] = None,
    weight_ratio: Annotated[float | None, Option(help="w, the largest p_target / p_source.")] = None,
    total_variation: Annotated[float | None, Option(help="d, between source and target.")] = None,
    cells: Annotated[int | None, Option(help="The number of discrete values.")] = None,
    deviation: Annotated[float | None, Option(help="s, of a whole-number column.")] = None,
    accepted_rows: Annotated[int | None, Option(help="The rows that your learner needs.")] = None,
    epsilon: Annotated[float, Option(help="ε, the excess error allowed.")] = 0.05,
    delta: Annotated[float, Option(help="δ, the chance of failure allowed.")] = 0.05,
    as_json: AsJson = False,
) -> None:
    """Work out both papers' bounds: how much data is needed, and how bad the target error can be."""
    arguments = dict(locals())
    typed = {name: value for name, value in arguments.items() if value is not None and name not in ("run", "as_json")}
    quantities = dict(typed)
    computed: list[theory.Bound] = []
    for folder in run or ():
        result = _read_result(folder)
        quantities = _quantities_in(result, redact_address(folder)) | quantities
        computed += _measured_bounds(result)

    used: set[str] = set()
    for formula in FORMULAS:
        if all(name in quantities for name in formula.needs):
            used.update(formula.needs)
            bound = formula.compute(*(quantities[name] for name in formula.needs))
            computed.append(bound)
            if formula.gives_dimension:
                quantities.setdefault("dimension", bound.value)
    if not computed:
        raise InputError(_describe_what_is_missing(quantities, set(quantities) - QUANTITIES_WITH_DEFAULTS))
    unused = set(typed) - used - QUANTITIES_WITH_DEFAULTS
    if unused:
        display.warn([_describe_what_is_missing(quantities, unused)])

    if as_json:
        json_output.print_document({"bounds": [asdict(bound) for bound in computed]})
    else:
        display.print_bounds(computed)


def _read_result(run: str) -> dict[str, Any]:
    """Return the result of a finished `select` or `reweight`."""
    result = RunFolder(Location.of(run)).result()
    if result is None:
        raise InputError(f"{redact_address(run)} holds no finished run. Give a folder that select or reweight wrote.")
    return result


def _quantities_in(result: dict[str, Any], run: str) -> dict[str, float]:
    """Return the quantities that a run has measured, by name."""
    from dshift.methods.density_ratio import MAX_UNSUPPORTED_MASS  # late, so that `--help` needs no NumPy

    quantities = {}
    weighting = result if result["kind"] == "reweight" else result["weighting"]
    if weighting:
        if weighting["unsupported_mass"] <= MAX_UNSUPPORTED_MASS:
            quantities["weight_ratio"] = max(1, weighting["weight_ratio"])
        else:
            display.warn([f"w is infinite for {run}: part of its target lies outside the source's support."])
            quantities["weight_ratio"] = float("inf")
        quantities["total_variation"] = weighting["total_variation"]
    if result["kind"] == "select":
        quantities["candidates"] = len(result["candidates"])
        quantities["source_rows"] = result["rows"]["source"]
        if not weighting:  # under weights it is no longer the source's own error
            quantities["source_error"] = result["candidates"][0]["source_error"]
    return {name: value for name, value in quantities.items() if value is not None}


def _measured_bounds(result: dict[str, Any]) -> list[theory.Bound]:
    """Return the discrepancy over a run's candidates, if their errors were measured on both source and target."""
    if result["kind"] != "select":
        return []
    source_errors = [candidate["source_error"] for candidate in result["candidates"]]
    target_errors = [candidate["target_risk"] for candidate in result["candidates"]]
    if source_errors[0] is None or target_errors[0] is None:
        return []
    return [theory.discrepancy(source_errors, target_errors)]


def _describe_what_is_missing(quantities: dict[str, Any], unused: set[str]) -> str:
    """Return a sentence that names what else the first formula with an unused quantity needs."""
    for formula in FORMULAS:
        present = [name for name in formula.needs if name in unused]
        if present:
            missing = [name for name in formula.needs if name not in quantities]
            return f"No bound follows from {_as_flags(present)} without {_as_flags(missing)}."
    return "Give some quantities: --candidates 165, or --source-error 0.05 --weight-ratio 3, or --run RUN."


def _as_flags(names: Iterable[str]) -> str:
    """Return the flags that give these quantities, joined by "and". A dimension follows from `--candidates`."""
    flags = ["candidates" if name == "dimension" else name.replace("_", "-") for name in names]
    return " and ".join(f"--{flag}" for flag in flags)
