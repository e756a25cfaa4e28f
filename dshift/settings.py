"""The validated options of one `select`, what follows from them, and the fingerprint by which work is known again."""

import hashlib
import importlib.metadata
import json
import numbers
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dshift.candidates.specs import Spec
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.files.urls import parse_address
from dshift.decisions.rules import DecisionRule
from dshift.errors import InputError, as_names, quoted_list
from dshift.learners.neighbors.approximate import ENGINES
from dshift.methods.feature_map_selection import RULES
from dshift.options import LIST_OPTIONS, Options

MAX_NEIGHBORS = 10_000
DEFAULT_ENSEMBLE_SIZE = 9
MAX_ENSEMBLE_SIZE = 100
MAX_BUDGET_MINUTES = 1e9
MAX_FINALISTS_BESIDE_LEARNERS = 3  # of the raced k-NN candidates, when learned candidates compete too
CHOICES = {
    "rule": ("auto", *RULES),
    "engine": ENGINES,
    "scale": ("standard", "none"),
    "adapt": ("auto", "never", "always"),
}
# Release 0.1 lacked these. Each counts in a fingerprint only if it is used, so that 0.1's runs stay finished.
LATER_OPTIONS = (
    *("domain", "time", "group", "weight", "budget", "layer"),
    *("text", "image", "encoders", "decide", "adapt", "examples", "scores", "decisions"),
)
FINGERPRINT_LENGTH = 20  # hexadecimal digits


def check_count(option: str, value: Any, least: int = 1, most: int = 2**32 - 1) -> None:
    """Raise an InputError unless the option's value is None, or a whole number from `least` to `most`."""
    if value is not None and not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise InputError(f"--{option} must be a whole number from {least} to {most:,}, not {value!r}.")


def public_rule(rule: str) -> str:
    """Return a rule of --decide without the credentials of any file of costs. A class's name is no address."""
    kind, _, file = rule.partition(":")
    return f"costs:{redact_address(file)}" if kind == "costs" else rule


def _scores_by_class(scores: Any) -> dict[str, str] | None:
    """Return the columns of --scores by their classes as text, in order. The command gives them as CLASS=COL."""
    if scores is None:
        return None
    if isinstance(scores, Mapping):
        pairs = [(str(label), column) for label, column in scores.items()]
    else:
        texts = scores if isinstance(scores, list | tuple) else [scores]
        pairs = [str(text).rpartition("=")[::2] for text in texts]  # a class may be such as "<=50K"
    if not all(label and column and isinstance(column, str) for label, column in pairs):
        raise InputError("--scores takes a class with the name of its column, such as fraud=p_fraud.")
    if len(dict(pairs)) < len(pairs):
        raise InputError("--scores names one class twice. Name each once.")
    return dict(sorted(pairs)) or None


@dataclass(frozen=True)
class Settings(Options):
    """The options of one `select` with the name of its label, validated and in the types that JSON holds."""

    label: str | None

    def __post_init__(self) -> None:
        """Validate and normalise each option, and then refuse those that contradict each other."""
        for name in LIST_OPTIONS:
            self._set(name, as_names(getattr(self, name)))
        for name in ("domain", "time", "group", "weight", "layer", "decisions"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise InputError(f"--{name} must be one name, not a {type(value).__name__}.")
        self._set("scores", _scores_by_class(self.scores))
        if self.decisions and not self.scores:
            raise InputError("--decisions needs the same model's probabilities. Name their columns with --scores.")
        if self.cache is not None:
            self._set("cache", Location.of(self.cache).secret_url)
        for name in self.encoders:
            if parse_address(name).credentials:
                raise InputError(f"--encoder takes a hub's name or a folder, and not the URL {redact_address(name)}.")
        if self.budget is not None:
            if not (isinstance(self.budget, numbers.Real) and 0 < self.budget < MAX_BUDGET_MINUTES):
                raise InputError(f"--budget must be a number of CPU minutes above zero, not {self.budget!r}.")
            self._set("budget", float(self.budget))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} must be one of {quoted_list(choices)}, not {getattr(self, name)!r}.")
        check_count("k", self.k, most=MAX_NEIGHBORS)
        check_count("committee", self.committee, most=MAX_ENSEMBLE_SIZE)
        check_count("seed", self.seed, least=0)
        for name in ("k", "committee", "seed"):
            if getattr(self, name) is not None:
                self._set(name, int(getattr(self, name)))  # JSON cannot hold NumPy's integers
        DecisionRule.parse(self.decide)
        if not self.specs:
            raise InputError("--candidates is empty. Give a SPEC, or leave it out for `auto`.")
        if self.rule != "auto" and (self.committee or 1) > 1:
            raise InputError(f"--rule {self.rule} picks one map. Leave out --committee, or use --rule auto.")

    def _set(self, name: str, value: Any) -> None:
        """Replace a field while the frozen dataclass is being built."""
        object.__setattr__(self, name, value)

    @property
    def specs(self) -> list[Spec]:
        """The parsed specifications of the candidates, without repeats."""
        return [Spec.parse(text) for text in dict.fromkeys(self.candidates)]

    @property
    def has_auto_candidates(self) -> bool:
        """Whether the candidates include `auto`, the maps that dshift learns by itself."""
        return "auto" in self.candidates

    @property
    def has_only_knn_candidates(self) -> bool:
        """Whether every candidate is a k-NN vote under a map that the user listed, or that a named rule takes."""
        if self.rule != "auto":
            return True
        return not self.has_auto_candidates and not any(spec.classifiers() for spec in self.specs)

    @property
    def max_ensemble_size(self) -> int:
        """The largest number of maps that the ensemble may have."""
        if self.committee:
            return self.committee
        return 1 if self.has_only_knn_candidates else DEFAULT_ENSEMBLE_SIZE

    @property
    def finalist_count(self) -> int:
        """How many of the candidates that race go on to be validated."""
        return (
            self.max_ensemble_size
            if self.has_only_knn_candidates
            else min(self.max_ensemble_size, MAX_FINALISTS_BESIDE_LEARNERS)
        )

    def is_plain_vote(self, has_labels: bool) -> bool:
        """Tell whether the model is φ̂'s k-NN vote as it stands: a named rule's, or one whose k the user has set.

        Args:
            has_labels: Whether some target rows are labelled.
        """
        if self.rule != "auto":
            return True
        return bool(self.has_only_knn_candidates and self.k and self.max_ensemble_size == 1 and not has_labels)

    def unused_option_warnings(self) -> list[str]:
        """Return a warning for each option that was given, and that a named rule does not use."""
        if self.rule == "auto":
            return []
        unused = [name for name in ("budget", "exhaustive") if getattr(self, name)]
        return [f"--{name} does not apply to a named rule, and did not steer the search." for name in unused]

    def to_record(self) -> dict[str, Any]:
        """Return the settings as a result stores them, with no credentials in any URL."""
        return asdict(self) | {"cache": self.cache and str(Location.of(self.cache)), "decide": public_rule(self.decide)}

    def fingerprint_fields(self) -> dict[str, Any]:
        """Return the settings that go into a fingerprint: all but the cache, and the later options that are unused."""
        unused = {name for name in LATER_OPTIONS if getattr(self, name) == getattr(Options, name)}
        values = vars(self) | {"decide": public_rule(self.decide)}
        return {name: value for name, value in values.items() if name not in unused and name != "cache"}


def package_versions() -> dict[str, str]:
    """Return the versions of Python, of dshift and of the packages that can change a result."""
    packages = ("dshift", "numpy", "numba", "scipy", "pyarrow", "zarr", "distributed")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}


def fingerprint_of(*parts: Any) -> str:
    """Return a hash of the values that define a piece of work.

    It is the same in every release, so that a finished job stays finished. Its constant first part was once the
    version.
    """
    described = json.dumps(["0.1.0", *parts], default=vars, sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:FINGERPRINT_LENGTH]
