"""What the user asked of `select`, checked."""

import hashlib
import importlib.metadata
import json
import numbers
import platform
from dataclasses import dataclass
from typing import Any

from dshift.errors import InputError, as_names, listing
from dshift.maps.specs import Spec
from dshift.neighbors.audit import ENGINES
from dshift.selection.paper import RULES

MOST_NEIGHBORS = 10_000


def check_count(option: str, value: Any, least: int = 1, most: int = 2**32 - 1) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise InputError(f"--{option} must be a whole number from {least} to {most:,}, not {value!r}.")


@dataclass(frozen=True)
class Settings:
    label: str | None
    candidates: tuple[str, ...] = ("auto",)
    rule: str = "auto"
    k: int | None = None
    engine: str = "auto"
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    scale: str = "standard"
    committee: int | None = None
    exhaustive: bool = False
    reweight: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("candidates", "ignore", "categorical"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        for name, choices in (("rule", ("auto", *RULES)), ("engine", ENGINES), ("scale", ("standard", "none"))):
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} must be one of {listing(choices)}, not {getattr(self, name)!r}.")
        check_count("k", self.k, most=MOST_NEIGHBORS)
        check_count("committee", self.committee, most=100)
        check_count("seed", self.seed, least=0)
        for name in ("k", "committee", "seed"):  # NumPy's integers are no JSON
            object.__setattr__(self, name, None if getattr(self, name) is None else int(getattr(self, name)))
        if not self.specs:
            raise InputError("--candidates is empty. Give a SPEC, or leave it out for `auto`.")
        if self.rule != "auto" and (self.committee or 1) > 1:
            raise InputError(f"--rule {self.rule} picks one map. Leave out --committee, or use --rule auto.")

    @property
    def specs(self) -> list[Spec]:
        return [Spec.parse(text) for text in dict.fromkeys(self.candidates)]

    @property
    def automatic(self) -> bool:
        return "auto" in self.candidates


def versions() -> dict[str, str]:
    packages = ("dshift", "numpy", "numba", "scipy", "pyarrow", "zarr", "distributed")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}


def fingerprint_of(*parts: Any) -> str:
    """Work done by another release is never reused."""
    described = json.dumps([importlib.metadata.version("dshift"), *parts], default=vars, sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:20]
