"""The policies that a backtest compares, the job file of each, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomli_w

from dshift.data.files.location import Location
from dshift.lifecycle.backtests.feed import KEY, Feed
from dshift.lifecycle.jobs.file import FORMAT
from dshift.lifecycle.retention import DEFAULT_DAYS
from dshift.options import OPTIONS
from dshift.results.backtests import PolicyMetrics
from dshift.settings import Settings

FIXED = "fixed"
UPDATED = "updated"
REALIGNED = "updated-realigned"
MONITORED = "monitored"
SIMPLEST_FIRST = (MONITORED, FIXED, UPDATED, REALIGNED)
ACCEPT = 0.9
NEGLIGIBLE_GAIN = 0.0005  # of the Brier score, however steady it is
HEADER = """\
# The job that a backtest replayed under the policy {policy}.
# To deploy it, point its paths at your own source, batches, labels and outputs, and name your own key
# in place of {key}. If keys recur on other nights, set score.date. docs/jobs.md lists the keys.

"""


@dataclass(frozen=True)
class PolicyJob:
    """The job of one policy.

    Attributes:
        policy: The policy's name.
        out: The backtest's folder, in which the policy has one of its own.
        settings: The options of its `select`.
        feed: Its inputs.
        csv: How the table's dates, numbers and missing values are written.
    """

    policy: str
    out: Location
    settings: Settings
    feed: Feed
    csv: dict[str, Any]

    @property
    def folder(self) -> Location:
        """The folder of its run, its predictions and its history."""
        return self.out / self.policy

    def content(self) -> dict[str, Any]:
        """Return the job as parsed TOML, with any credentials that its storage needs."""
        return self._content(vars(self.settings), lambda location: location.secret_url)

    def text(self) -> str:
        """Return the job file, which has no credentials."""
        return HEADER.format(policy=self.policy, key=KEY) + tomli_w.dumps(self._content(self.settings.to_record(), str))

    def _content(self, settings: dict[str, Any], spell: Callable[[Location], str]) -> dict[str, Any]:
        """Return the job's sections, with these settings and each location as `spell` gives it."""
        data = self.out / "data"
        defaults = vars(Settings(None))
        options = {name: settings[name] for name in OPTIONS if settings[name] != defaults[name]}
        content: dict[str, Any] = {
            "format": FORMAT,
            "select": {
                "source": spell(data / f"source{self.feed.ending}"),
                "label": self.feed.label,
                "out": spell(self.folder / "run"),
                **{name: list(value) if isinstance(value, tuple) else value for name, value in options.items()},
            },
            "predict": {
                "input": spell(data / "batches" / f"{{date}}{self.feed.ending}"),
                "out": spell(self.folder / "predictions" / "{date}.parquet"),
                "history": spell(self.folder / "history"),
                "keep": [KEY],
                "probabilities": True,
                "accept": ACCEPT,
                "realign": self.policy == REALIGNED,
            },
            "score": {
                "labels": spell(data / "labels" / "{date}.parquet"),
                "key": KEY,
                "days": max(DEFAULT_DAYS, self.feed.longest_wait),
            },
        }
        if self.policy != FIXED:
            content["update"] = {}
        return content | {"csv": self.csv} if self.csv else content


def recommend(policies: Sequence[PolicyMetrics]) -> tuple[str, str]:
    """Choose the simplest policy whose Brier score is within a standard error of the best, and say why.

    This is the one-standard-error rule, on the periods' paired differences.
    """
    best = min(policies, key=lambda policy: policy.brier)
    for policy in sorted(policies, key=lambda each: SIMPLEST_FIRST.index(each.name)):
        pairs = [(own.brier, other.brier) for own, other in zip(policy.periods, best.periods, strict=True)]
        excess = np.array([own - other for own, other in pairs if own is not None and other is not None])
        standard_error = excess.std(ddof=1) / np.sqrt(len(excess)) if len(excess) > 1 else 0.0
        if excess.mean() <= standard_error + NEGLIGIBLE_GAIN:
            break
    if policy is best:
        reason = f"It had the lowest Brier score, {best.brier:.4f}, and was right {best.accuracy:.1%} of the time."
    else:
        reason = (
            f"Its Brier score of {policy.brier:.4f} is hardly above the lowest, which was "
            f"{best.brier:.4f} under {best.name}, and it is simpler."
        )
    monitored = next((each for each in policies if each.name == MONITORED), policy)
    if monitored is not policy:
        reason += (
            f" The monitored model's was {monitored.brier:.4f}, and switching would have changed the accuracy by "
            f"{100 * (policy.accuracy - monitored.accuracy):+.1f} points."
        )
    return policy.name, reason
