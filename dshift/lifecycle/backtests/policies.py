"""The policies that a backtest compares, the job file of each, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
# A Brier score is as good as the best if it is above that by no more than this share of it, or than this amount.
NEGLIGIBLE_SHARE = 0.01
NEGLIGIBLE_GAIN = 0.0005
MIN_ANSWERED_SHARE = 0.99  # of the labelled rows, for the monitored model's figures to be comparable
HEADER = """\
# The job that a backtest replayed under the policy {policy}.
# To deploy a copy of it, point its paths at your own source, batches, labels and outputs, and name your own key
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
        csv: The options for reading the user's tables.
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


def recommend(policies: Sequence[PolicyMetrics], is_in_sample: bool = False) -> tuple[str, str]:
    """Choose the simplest policy whose Brier score is practically equivalent to the best, and say why.

    A test of significance would not do: a break in the last period gives a large gain that is never significant.

    Args:
        policies: Each policy's metrics.
        is_in_sample: Whether the monitored model's source scores were made on its own training rows.
    """
    monitored = next((policy for policy in policies if policy.name == MONITORED), None)
    own = [policy for policy in policies if policy is not monitored]
    objection = _objection(monitored, own[0], is_in_sample) if monitored else None
    eligible = sorted(own if objection else policies, key=lambda policy: SIMPLEST_FIRST.index(policy.name))
    best = min(eligible, key=lambda policy: policy.brier)
    tolerance = max(NEGLIGIBLE_GAIN, NEGLIGIBLE_SHARE * best.brier)
    chosen = next(policy for policy in eligible if policy.brier <= best.brier + tolerance)

    if chosen is best:
        sentences = [f"It had the lowest Brier score, {best.brier:.4f}, and was right {best.accuracy:.1%} of the time."]
    else:
        sentences = [
            f"Its Brier score of {chosen.brier:.4f} is hardly above the lowest, which was {best.brier:.4f} under "
            f"{best.name}, and it is simpler."
        ]
    if objection:
        sentences.append(f"The monitored model cannot be compared: {objection}.")
    elif monitored:
        other = min(own, key=lambda policy: policy.brier) if chosen is monitored else chosen
        sentences.append(
            f"Switching from the monitored model to {other.name} would have taken the accuracy from "
            f"{monitored.accuracy:.1%} to {other.accuracy:.1%}, and the Brier score from {monitored.brier:.4f} to "
            f"{other.brier:.4f}."
        )
    return chosen.name, " ".join(sentences)


def _objection(monitored: PolicyMetrics, own: PolicyMetrics, is_in_sample: bool) -> str | None:
    """Return why the monitored model's metrics may flatter it beside one of dshift's policies, if they may."""
    if is_in_sample:
        return "its scores before the start were made on its own training rows, and the later ones may be too"
    answered_share = monitored.labelled / own.labelled
    if answered_share < MIN_ANSWERED_SHARE:
        return f"it has no answer for {1 - answered_share:.0%} of the labelled rows"
    return None
