"""scikit-learn estimators. They run the cluster job's own tasks, on threads of this process."""

import contextlib
import copy
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import _safe_indexing, check_array, check_random_state, column_or_1d, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_sample_weight,
    check_consistent_length,
    check_is_fitted,
    has_fit_parameter,
    validate_data,
)

from dshift.api import request_of
from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.frames import arrow_column
from dshift.io.inputs import GIVEN_LABELS, open_table
from dshift.io.joined import WiderTable
from dshift.io.location import Location
from dshift.io.outputs import read_back
from dshift.io.run_folder import RunFolder
from dshift.model import Model
from dshift.options import Options
from dshift.pipeline import reweighting, selecting
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.settings import Settings

GIVEN_DOMAINS, GIVEN_WEIGHTS = "(domains)", "(sample_weight)"
_IN_PROCESS = ClusterOptions(in_process=True)
_NUMBERS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


@contextlib.contextmanager
def _run_in_memory() -> Iterator[RunFolder]:
    location = Location(f"memory://dshift-{uuid.uuid4().hex}")
    try:
        yield RunFolder(location)
    finally:
        location.remove()


def _seed(random_state: Any) -> int:
    return int(
        random_state if isinstance(random_state, int | np.integer) else check_random_state(random_state).randint(2**31)
    )


def _is_frame(rows: Any) -> bool:
    return hasattr(rows, "columns") and all(isinstance(name, str) for name in rows.columns)


def _eager(rows: Any) -> Any:
    """What scikit-learn's own checks can measure."""
    if hasattr(rows, "column_names"):  # an Arrow table
        return rows.to_pandas()
    return rows.collect() if hasattr(rows, "collect") else rows


def _labels(y: Any) -> Array:
    """With None for each missing one."""
    import pandas as pd

    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    missing = pd.isna(y)
    check_classification_targets(np.array(y[~missing].tolist()) if y.dtype == object else y[~missing])
    if y.dtype == object:
        y = y.copy()
        y[missing] = None
    return y


class _ShiftEstimator(BaseEstimator):
    def _rows(self, rows: Any, reset: bool = False) -> Any:
        """Frames keep their types and are matched by name; arrays are matched by position."""
        rows = _eager(rows)
        if not _is_frame(rows) or not (reset or hasattr(self, "feature_names_in_")):
            numbers = validate_data(self, rows, reset=reset, **_NUMBERS)
            if not hasattr(self, "feature_names_in_"):
                return numbers
            return dict(zip(self.feature_names_in_, check_array(numbers, ensure_all_finite=False).T, strict=True))
        return (
            validate_data(self, rows, skip_check_array=True) if reset and not hasattr(rows, "map_partitions") else rows
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class ShiftClassifier(ClassifierMixin, TransformerMixin, _ShiftEstimator):
    """k-NN under the feature map that best lines a source up with its target.

    After Bhattacharjee, Rittler and Chaudhuri, "Beyond Discrepancy: A Closer Look at the Theory of
    Distribution Shift". The parameters are the options of `dshift select`, with `random_state` for `--seed`.

    Attributes:
        classes_: The label values.
        result_: What `dshift select` writes to `result.json`: the verdict, the candidates, the warnings.
    """

    def __init__(
        self,
        candidates: str | Sequence[str] = Options.candidates,
        *,
        domain: str | None = Options.domain,
        time: str | None = Options.time,
        ignore: Sequence[str] = Options.ignore,
        categorical: Sequence[str] = Options.categorical,
        budget: float | None = Options.budget,
        rule: str = Options.rule,
        k: int | None = Options.k,
        engine: str = Options.engine,
        scale: str = Options.scale,
        committee: int | None = Options.committee,
        exhaustive: bool = Options.exhaustive,
        reweight: bool = Options.reweight,
        random_state: Any = Options.seed,
    ) -> None:
        self.candidates = candidates
        self.domain = domain
        self.time = time
        self.ignore = ignore
        self.categorical = categorical
        self.budget = budget
        self.rule = rule
        self.k = k
        self.engine = engine
        self.scale = scale
        self.committee = committee
        self.exhaustive = exhaustive
        self.reweight = reweight
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks the later parameters."""
        super().__setstate__(ShiftClassifier().get_params() | state)

    def fit(
        self,
        X: Any,
        y: Any,
        X_target: Any = None,
        X_labeled: Any = None,
        y_labeled: Any = None,
        domains: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """`X` and `y` are the source, with a domain and a weight for each row if you have them.

        `X_target` is unlabelled target rows, and `X_labeled` and `y_labeled` are labelled ones.
        """
        if (X_labeled is None) != (y_labeled is None):
            raise InputError("X_labeled and y_labeled go together. Pass both, or neither.")
        X, y = self._rows(X, reset=True), _labels(y)
        check_consistent_length(X, y)
        target = None if X_target is None else self._rows(X_target)
        labeled = None if X_labeled is None else (self._rows(X_labeled), _labels(y_labeled))
        settings = self.get_params()
        settings["seed"] = _seed(settings.pop("random_state"))
        for option in ("ignore", "categorical"):
            settings[option] = [
                self._name(column) for column in np.array(settings[option], object).ravel() if column is not None
            ]
        settings |= {
            option: self._name(settings[option]) for option in ("domain", "time") if settings[option] is not None
        }
        beside = {}
        if domains is not None:
            if self.domain is not None:
                raise InputError("Give the domains once: as the parameter `domain`, or as `domains` in fit.")
            settings["domain"], beside[GIVEN_DOMAINS] = GIVEN_DOMAINS, arrow_column(column_or_1d(domains))
        if sample_weight is not None:
            weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
            settings["weight"], beside[GIVEN_WEIGHTS] = GIVEN_WEIGHTS, arrow_column(weights)
        source = WiderTable(open_table((X, y), "source"), beside) if beside else open_table((X, y), "source")
        with _run_in_memory() as run:
            request = request_of(source, GIVEN_LABELS, target, labeled, None, **settings)
            selecting.select(request, run, _IN_PROCESS, False, None)
            self._model = Model(run.location.url)
            self._model._detach()
        self.result_ = self._model.result
        classes = self._model.classes
        narrowed = classes.astype(str if y.dtype.kind == "U" else y.dtype)
        self.classes_ = narrowed if np.array_equal(narrowed, classes) else classes  # the target may add a class
        return self

    def _name(self, column: str | int) -> str:
        """Of a column that is given by its name or by its position."""
        if isinstance(column, str):
            return column
        return (
            self.feature_names_in_[column]
            if hasattr(self, "feature_names_in_")
            else f"column{range(self.n_features_in_)[column]}"
        )

    def predict(self, X: Any) -> Array:
        codes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[codes]

    def predict_proba(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._model.predict_proba(self._rows(X))

    def transform(self, X: Any, side: Literal["source", "target"] = "target") -> Array:
        """Rows of that side under φ̂."""
        check_is_fitted(self)
        return self._model.transform(self._rows(X), side=side)

    def check(self, X: Any) -> dict[str, Any]:
        """The batch's `status`, its `target_error`, and the `columns` that moved, worst first."""
        check_is_fitted(self)
        return self._model.check(X if getattr(X, "shape", (1,))[0] == 0 else self._rows(X))

    def realign(self, X: Any) -> Self:
        """A copy whose target side is fitted to this batch, with no new search."""
        check_is_fitted(self)
        realigned = copy.copy(self)
        realigned._model = self._model.realign(self._rows(X))
        return realigned

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Array:
        """`X` is the source, so it goes through the source's side."""
        return self.fit(X, y, **fit_params).transform(X, side="source")

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array([f"shiftclassifier{i}" for i in range(self.result_["candidates"][0]["dimensions"])], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _wrapped_has(method: str) -> Any:
    return available_if(lambda self: hasattr(self.estimator, method))


class ReweightedClassifier(MetaEstimatorMixin, ClassifierMixin, _ShiftEstimator):
    """Any classifier, trained on the source made to look like the target.

    After Pagnoni, Gramatovici and Liu, "PAC Learning Guarantees Under Covariate Shift".

    Args:
        estimator: The classifier to train.
        method: "rejection" trains on the accepted rows; "weights" passes every row with a `sample_weight`;
            "auto" takes weights where the classifier's `fit` has them.
        discrete: Names or positions of the columns in whose cells to count. By default a classifier
            estimates the ratio in every column.

    Attributes:
        estimator_: The trained classifier.
        weights_, accepted_: For each source row.
        result_: The diagnostics of `dshift reweight`, or None if `fit` was given no target.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        method: str = "auto",
        discrete: Sequence[str | int] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.discrete = discrete
        self.random_state = random_state

    def fit(self, X: Any, y: Any, X_target: Any = None) -> Self:
        """With no `X_target` there is no shift to correct, and every weight is one."""
        weighable = has_fit_parameter(self.estimator, "sample_weight")
        if self.method not in ("auto", "rejection", "weights") or (self.method == "weights" and not weighable):
            raise InputError(
                "method must be 'auto', 'rejection' or, if the estimator's fit takes sample_weight, 'weights'; "
                f"not {self.method!r}."
            )
        rows, y = self._rows(X, reset=True), _labels(y)
        check_consistent_length(rows, y)
        self.weights_, self.accepted_, self.result_ = np.ones(len(y)), np.ones(len(y), bool), None
        if X_target is not None:
            source, target = open_table((rows, y), "source"), open_table(self._rows(X_target), "target")
            names = dict(enumerate(list(source.types)[:-1]))
            discrete = [names.get(name, str(name)) for name in np.array(self.discrete or (), object).ravel()]
            settings = Settings(GIVEN_LABELS, seed=_seed(self.random_state))
            with _run_in_memory() as run:
                self.result_ = reweighting.reweight(source, target, settings, discrete, None, run, _IN_PROCESS, False)
                written = read_back(run.location / "weights.parquet")
            self.weights_, self.accepted_ = written["weight"].to_numpy(), written["accepted"].to_numpy()
        if weighable and self.method != "rejection":
            self.estimator_ = clone(self.estimator).fit(rows, y, sample_weight=self.weights_)
        else:
            self.estimator_ = clone(self.estimator).fit(
                _safe_indexing(rows, np.flatnonzero(self.accepted_)), y[self.accepted_]
            )
        self.classes_ = self.estimator_.classes_
        return self

    def _call(self, method: str, X: Any) -> Array:
        check_is_fitted(self)
        names = list(getattr(self, "feature_names_in_", ()))
        by_name = names and _is_frame(X) and set(names) <= set(X.columns)
        return getattr(self.estimator_, method)(X[names] if by_name else X)

    def predict(self, X: Any) -> Array:
        return self._call("predict", X)

    @_wrapped_has("predict_proba")
    def predict_proba(self, X: Any) -> Array:
        return self._call("predict_proba", X)

    @_wrapped_has("decision_function")
    def decision_function(self, X: Any) -> Array:
        return self._call("decision_function", X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags
