"""A job's gates: the limits outside which it exits 3."""

import logging
from typing import Any

from dshift.io.values import canonical
from dshift.job_file import Gates
from dshift.selection.target_error import exact_interval

LEAST_OF_A_CLASS = 5  # rows that a batch can be expected to have, for a figure of that class to mean anything
Json = dict[str, Any]


def breached(gates: Gates, result: Json, receipt: Json | None) -> list[str]:
    breaches, error, check = [], result["target_error"]["estimate"], (receipt or {}).get("check")
    if check and check["status"] not in (("ok", "drifted") if gates.status is None else gates.status):
        why = "".join(f"; {column['what']}" for column in check["columns"][:3])
        breaches.append(
            f"the batch is {check['status']}{', which is not among gates.status' * bool(gates.status)}{why}"
        )
    if check:
        error = check["target_error"]["estimate"]
    if gates.verdict is not None and result["verdict"] not in gates.verdict:
        breaches.append(f"the verdict {result['verdict']} is not among gates.verdict")
    if gates.max_error is not None and error > gates.max_error:
        breaches.append(f"the estimated error {error:.3f} is over gates.max_error = {gates.max_error:g}")
    if receipt and gates.max_unsupported is not None:
        share = least = receipt["unsupported_share"]
        if check and not check["checked"]:  # one odd row of a few is chance
            least = exact_interval(share, receipt["rows"])[0]
        if least > gates.max_unsupported:
            breaches.append(
                f"the unsupported share {share:.3f} is over gates.max_unsupported = {gates.max_unsupported:g}"
            )
    return breaches + _figures_breached(gates, result, check)


def _figures_breached(gates: Gates, result: Json, check: Json | None) -> list[str]:
    """A figure that could not be estimated counts as a breach, unless the batch is too small to give it."""
    expected = {canonical(line["name"]): line for line in (check or result.get("decision", {})).get("expected", [])}
    too_few, breaches = _too_few(result, check) if check else set(), []
    for gate, limits in gates.model_dump(exclude_none=True).items():
        for name, least in limits.items() if gate.startswith("min_") else ():
            value = expected.get(canonical(name), {}).get(figure := gate.removeprefix("min_"))
            if canonical(name) in too_few:
                logging.getLogger("dshift").info("The batch is too small to judge gates.%s for %r", gate, name)
            elif value is None or value < least:
                shown = "is unknown" if value is None else f"is {value:.3f}"
                breaches.append(f"the estimated {figure} of {name!r} {shown}, and gates.{gate} is {least:g}")
    return breaches


def _too_few(result: Json, check: Json) -> set[str]:
    """The classes of which the batch has too few rows, going by their shares of the source."""
    rows = check["rows"] * check["checked"] / sum(line["source_rows"] for line in result["classes"])
    return {canonical(line["label"]) for line in result["classes"] if rows * line["source_rows"] < LEAST_OF_A_CLASS}
