"""`ShiftClassifier`: `select` as a scikit-learn estimator. It runs the same tasks, on threads of this process."""

# `@public` adds the shared parameters to each docstring, which ruff cannot see.
# ruff: noqa: D417

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from dshift import advice
from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder
from dshift.data.tables.frames import class_has, has_mixed_types, to_arrow_column
from dshift.data.tables.inputs import GIVEN_LABELS_COLUMN
from dshift.errors import InputError
from dshift.estimator_base import (
    ShiftEstimator,
    as_seed,
    materialise,
    needs_own_reader,
    run_in_memory,
    validate_labels,
)
from dshift.in_process import IN_PROCESS
from dshift.model import Model
from dshift.opening import open_request
from dshift.options import FLAGS, GIVEN_COLUMNS, Options, OutputOptions
from dshift.pipeline import select as select_pipeline
from dshift.policy import DEFAULT_POLICY
from dshift.public import documented, entry_point, public
from dshift.recording import Path
from dshift.results.batches import CheckResult
from dshift.results.selection import SelectResult
from dshift.reweighted import ReweightedClassifier
from dshift.saving import ModelSnapshot, save_run

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ReweightedClassifier", "ShiftClassifier"]  # earlier pickles look for both here

# The estimator's name for each flag of the command.
_PARAMETERS = {flag: name for name, flag in FLAGS.items()} | {
    "target": "X_target",
    "target-labeled": "X_labeled",
    "label": "y",
    "seed": "random_state",
    "weight": "sample_weight",
}
_OUTPUT_PARAMETERS = {flag: flag.replace("-", "_") for flag in advice.OUTPUT_FLAGS}
_WORDING = advice.for_estimator(_PARAMETERS)


@documented(Options)
class ShiftClassifier(ClassifierMixin, TransformerMixin, ShiftEstimator):
    """An ensemble of learners that is fitted to a source, and adapted to a target where the evidence allows.

    It runs the tasks of `dshift.select` on threads, and writes no file until `save` is called. After Bhattacharjee,
    Rittler and Chaudhuri, "Beyond Discrepancy: A Closer Look at the Theory of Distribution Shift".

    Example:
        model = ShiftClassifier(random_state=0).fit(X, y, X_target=U, domains=sites)
        model.predict(U), model.result_.verdict

    Attributes:
        classes_: The label values.
        result_: What `dshift.select` writes to `result.json`: the verdict, the candidates, the warnings.

    Args:
        random_state: Fixes every random choice.
    """

    _result_type = SelectResult
    _policy = DEFAULT_POLICY  # an ablation in benchmarks/ sets another

    @entry_point()
    def __init__(
        self,
        candidates: str | Sequence[str] = Options.candidates,
        *,
        domain: str | None = Options.domain,
        time: str | None = Options.time,
        group: str | None = Options.group,
        scores: Mapping[Any, str] | None = Options.scores,
        decisions: str | None = Options.decisions,
        layer: str | None = Options.layer,
        ignore: Sequence[str] = Options.ignore,
        categorical: Sequence[str] = Options.categorical,
        text: Sequence[str] = Options.text,
        image: Sequence[str] = Options.image,
        encoders: Sequence[str] = Options.encoders,
        cache: Any = Options.cache,
        budget: float | None = Options.budget,
        decide: str = Options.decide,
        adapt: str = Options.adapt,
        rule: str = Options.rule,
        k: int | None = Options.k,
        engine: str = Options.engine,
        scale: str = Options.scale,
        committee: int | None = Options.committee,
        exhaustive: bool = Options.exhaustive,
        reweight: bool = Options.reweight,
        examples: bool = Options.examples,
        random_state: Any = Options.seed,
    ) -> None:
        self.candidates = candidates
        self.domain = domain
        self.time = time
        self.group = group
        self.scores = scores
        self.decisions = decisions
        self.layer = layer
        self.ignore = ignore
        self.categorical = categorical
        self.text = text
        self.image = image
        self.encoders = encoders
        self.cache = cache
        self.budget = budget
        self.decide = decide
        self.adapt = adapt
        self.rule = rule
        self.k = k
        self.engine = engine
        self.scale = scale
        self.committee = committee
        self.exhaustive = exhaustive
        self.reweight = reweight
        self.examples = examples
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One of an earlier release lacks the later parameters, which get their defaults."""
        super().__setstate__(ShiftClassifier().get_params() | state)

    def __sklearn_tags__(self) -> Tags:
        """Declare that `transform` gives 32-bit floats."""
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @public(wording=_WORDING)
    def fit(
        self,
        X: Any,
        y: Any,
        X_target: Any = None,
        X_labeled: Any = None,
        y_labeled: Any = None,
        domains: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Learn from the source, and adapt to the target.

        Args:
            X: The source's rows: a frame, an array, a path or an AnnData.
            y: Their labels, or the name of the column of `X` that has them.
            X_target: Unlabelled rows of the target.
            X_labeled: Labelled rows of the target.
            y_labeled: Their labels.
            domains: Each source row's site, subject or period.
            sample_weight: How much each source row counts.
            groups: Each source row's customer or patient, whose rows are held out together.
        """
        y_names_a_column = isinstance(y, str)
        if (X_labeled is None) != (y_labeled is None) and not (y_names_a_column and y_labeled is None):
            raise InputError("X_labeled and y_labeled go together. Pass both, or neither.")
        source = self._validate_source(X)
        labels = None
        if y_names_a_column:  # X holds the labels, and the rows that come later need not
            self.__dict__.pop("n_features_in_", None)
        else:
            labels = validate_labels(y)
            if not needs_own_reader(source):
                check_consistent_length(source, labels)
            source = (source, labels)
        target = None if X_target is None else self._validate_rows(X_target)
        labeled = None if X_labeled is None else self._validate_rows(X_labeled)
        if y_labeled is not None:
            labeled = (labeled, validate_labels(y_labeled))

        options = self._select_options()
        beside = {}
        for option, values in self._columns_given_to_fit(domains, groups, sample_weight, labels).items():
            options[option] = GIVEN_COLUMNS[option]
            beside[GIVEN_COLUMNS[option]] = values
        label = y if y_names_a_column else GIVEN_LABELS_COLUMN
        with run_in_memory() as run:
            request = open_request(source, label, target, labeled, None, beside=beside, **options)
            select_pipeline.select(replace(request, policy=self._policy), run, IN_PROCESS, False, None)
            self._model = Model(run.location, self.cache)
            self._model._detach()

        self.result_ = _reworded(self._model.result)
        self.classes_ = self._model.classes if labels is None else _in_type_of_labels(self._model.classes, labels)
        self._label_name = y.name if class_has(y, "name") and isinstance(y.name, str) else None
        return self

    def _select_options(self) -> dict[str, Any]:
        """Return the parameters as the options of `select`, with each column's position replaced by its name."""
        options = self.get_params()
        options["seed"] = as_seed(options.pop("random_state"))
        for name in ("ignore", "categorical", "text", "image"):
            options[name] = self._resolve_columns(options[name])
        for name in ("domain", "time", "group", "decisions"):
            if options[name] is not None:
                options[name] = self._resolve_columns([options[name]])[0]
        if isinstance(scores := options["scores"], Mapping):
            options["scores"] = dict(zip(scores, self._resolve_columns(list(scores.values())), strict=True))
        return options

    def _columns_given_to_fit(
        self, domains: Any, groups: Any, sample_weight: Any, labels: Array | None
    ) -> dict[str, pa.Array]:
        """Return the values that `fit` was given for each source row, by the option that would name their column."""
        columns = {}
        for option, values in {"domain": domains, "group": groups}.items():
            if values is None:
                continue
            if getattr(self, option) is not None:
                raise InputError(f"Give the {option}s once: as the parameter `{option}`, or as `{option}s` in fit.")
            is_series = class_has(values, "iloc") and values.ndim == 1
            columns[option] = to_arrow_column(values if is_series else column_or_1d(materialise(values)))
        if isinstance(sample_weight, numbers.Number) and labels is not None:  # as scikit-learn allows
            sample_weight = np.full(len(labels), sample_weight)
        if sample_weight is not None:
            columns["weight"] = to_arrow_column(_validate_weights(sample_weight))
        return columns

    @public(wording=_WORDING)
    def predict(self, X: Any) -> Array:
        """Return each row's label, by `decide`."""
        proba = self.predict_proba(X)
        return self.classes_[self._model._decide(proba)]

    @public(wording=_WORDING)
    def predict_proba(self, X: Any) -> Array:
        """Return each row's probability of each class, in the order of `classes_`."""
        check_is_fitted(self)
        return self._model.predict_proba(self._validate_rows(X))

    @public(OutputOptions, advice.for_estimator(_PARAMETERS | _OUTPUT_PARAMETERS))
    def predict_frame(self, X: Any, **options: Any) -> "pd.DataFrame":
        """Return a pandas frame of `prediction`, `confidence` and `supported`, and whatever the options add."""
        check_is_fitted(self)
        frame = self._model.predict_frame(self._validate_rows(X), **options)
        if has_mixed_types(self.classes_):
            frame["prediction"] = _restore_mixed_types(frame["prediction"], self.classes_)
        return frame

    @public(wording=_WORDING)
    def transform(self, X: Any, side: Literal["source", "target"] = "target") -> Array:
        """Return the rows' coordinates in the space that the source and the target share.

        Args:
            side: "source" for rows of the source, which are never adapted.
        """
        check_is_fitted(self)
        return self._model.transform(self._validate_rows(X), side=side)

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Array:
        """Fit, and return the source's own coordinates.

        Args:
            X: The source's rows.
            y: Their labels.
            fit_params: As `fit` takes them.
        """
        return self.fit(X, y, **fit_params).transform(X, side="source")

    @public(wording=_WORDING)
    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return a name for each column that `transform` gives.

        Args:
            input_features: Not used.
        """
        check_is_fitted(self)
        width = self.result_.get("dimensions") or self.result_["candidates"][0]["dimensions"]
        return np.array([f"shiftclassifier{i}" for i in range(width)], object)

    @public(wording=_WORDING)
    def neighbors(self, X: Any, k: int = 5) -> Array:
        """Return the positions in the source of each row's nearest rows, nearest first.

        Args:
            k: How many to find for each row.
        """
        check_is_fitted(self)
        return self._model.neighbors(self._validate_rows(X), k)

    @public(wording=_WORDING)
    def check(self, X: Any, exempt: Sequence[str] = ()) -> CheckResult:
        """Return the batch's `status`, its estimated `target_error`, and the `columns` that moved, worst first."""
        check_is_fitted(self)
        rows = materialise(X)
        is_empty = hasattr(rows, "shape") and rows.shape[0] == 0  # a broken batch, which scikit-learn would refuse
        if not is_empty:
            rows = self._validate_rows(rows)
        return self._model.check(rows, exempt=self._resolve_columns(exempt))

    @public(wording=_WORDING)
    def realign(self, X: Any) -> Self:
        """Return a copy that repairs this batch's bad columns, and adapts to it where the evidence allows.

        Its `result_` has the `repairs`, the `avoided_columns`, and the `target_error` on this batch.
        """
        check_is_fitted(self)
        realigned = copy.copy(self)
        realigned._model = self._model.realign(self._validate_rows(X))
        realigned.result_ = _reworded(realigned._model.result)
        return realigned

    @public(wording=advice.for_estimator({"out": "folder", "overwrite": "overwrite"}))
    def save(self, folder: Path, *, overwrite: bool = False) -> Model:
        """Save the fitted estimator as a run, with its report, and return the run's model.

        The commands, `dshift.load` and `dshift.mlflow` take the run as if `select` had written it, and it gives the
        same probabilities. It matches columns by name, and an array's are called `column0`, `column1` and so on. It
        looks for late labels in the column that `y` named or was named after, or else in `label`.

        Args:
            folder: The run's folder: a path or a URL.
            overwrite: Replace a run of other inputs, or one that has been updated since. `rollback` can restore it.
        """
        check_is_fitted(self)
        run = RunFolder(Location.of(folder))
        save_run(self._with_named_label(self._model._snapshot()), run, overwrite)
        if has_mixed_types(self.classes_):
            advice.warn("The labels mix text with other values, and the saved run gives them all as text.")
        return Model(folder, self.cache)

    def _with_named_label(self, snapshot: ModelSnapshot) -> ModelSnapshot:
        """Give labels that came as values a name that a file's column can have, unless another column has that."""
        name = getattr(self, "_label_name", None) or "label"  # an earlier release kept none
        taken = {str(column).casefold() for column in (*self._fitted_columns, *snapshot.fitted.schema.columns)}
        if snapshot.fitted.label != GIVEN_LABELS_COLUMN or name.casefold() in taken:
            return snapshot
        settings = snapshot.result["settings"] | {"label": name}
        fitted = replace(snapshot.fitted, label=name)
        return replace(snapshot, fitted=fitted, result=snapshot.result | {"settings": settings})


def _validate_weights(sample_weight: Any) -> Array:
    """Return sample weights as a 1-D array of floats that are zero or more."""
    weights = check_array(
        materialise(sample_weight),
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.ndim != 1:
        raise InputError(f"sample_weight must have one value for each row, and not the shape {weights.shape}.")
    return weights


def _in_type_of_labels(classes: Array, labels: Array) -> Array:
    """Return the model's classes in the type that the labels were given in, if that can hold them all."""
    if has_mixed_types(labels):
        return _restore_mixed_types(classes, labels)
    converted = classes.astype(str if labels.dtype.kind == "U" else labels.dtype)
    return converted if np.array_equal(converted, classes) else classes  # the target's labels may add a class


def _restore_mixed_types(texts: Any, labels: Array) -> Array:
    """Return labels of mixed types as they were given, from the text by which the model knows them."""
    label_of_text = {str(label): label for label in labels}
    return np.array([label_of_text.get(text, text) for text in texts], object)


def _reworded(result: SelectResult) -> SelectResult:
    """Return a result whose warnings name the estimator's parameters."""
    return result.updated(warnings=[_WORDING(warning) for warning in result["warnings"]])
