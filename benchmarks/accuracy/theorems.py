"""Both papers' theorems as experiments. Draws one figure, and prints the numbers behind it."""

import argparse
import tempfile
from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

import dshift

NOISE = 0.1  # of the labels, and so the Bayes risk


def panel(name, rows, rng, shifted, noise=NOISE):
    """The first paper's Figure 1. Column 1 is always right."""
    c, u, v = rng.integers(2, size=rows), rng.random(rows), rng.random(rows)
    x = {"a": u + 7 * shifted, "b": u + 4 * c + 12 * shifted, "c": u + 2 * (c ^ shifted)}[name]
    return np.column_stack([x, v + 2 * c]), c ^ (rng.random(rows) < noise)


def convergence(seeds):
    """Theorems 1, 3, 5 and 7: the target risk approaches the Bayes risk."""
    regimes = {
        "φ* given (Theorem 1)": ("c", "auto", "columns:column1"),
        "source only (3)": ("a", "source-margin", "subsets:1"),
        "unlabelled target (5)": ("b", "contraction", "subsets:1"),
        "30 target labels (7)": ("c", "target-risk", "subsets:1"),
    }

    def risk(rows, seed, name, rule, candidates):
        rng = np.random.default_rng([seed, rows])
        source, (T, t) = panel(name, rows, rng, False), panel(name, 5000, rng, True)
        shown = {"contraction": {"X_target": T[:1000]}, "target-risk": {"X_labeled": T[:30], "y_labeled": t[:30]}}
        model = dshift.ShiftClassifier(candidates, rule=rule).fit(*source, **shown.get(rule, {}))
        return 1 - model.score(T[1000:], t[1000:])

    sizes = (20, 50, 150, 500, 2000, 8000)
    curves = {
        title: [np.mean([risk(n, s, *how) for s in range(seeds)]) for n in sizes] for title, how in regimes.items()
    }
    return pd.DataFrame(curves | {"Bayes risk": NOISE}, pd.Index(sizes, name="source rows"))


def twins(seeds):
    """Theorems 4 and 6: two problems show the learner the same data, and have opposite answers."""
    rows = {}
    for title, unlabeled in (("source only (4)", False), ("unlabelled (6)", True)):
        errors, verdicts = [], Counter()
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            source, (T, t) = panel("c", 2000, rng, False, 0), panel("c", 2000, rng, True, 0)
            model = dshift.ShiftClassifier("subsets:1").fit(*source, X_target=T if unlabeled else None)
            errors.append([1 - model.score(T, truth) for truth in (t, 1 - t)])  # in the twin, column 0 is right
            verdicts[model.result_["verdict"]] += 1
        said = ", ".join(f"{verdict} {count}/{seeds}" for verdict, count in verdicts.items())
        rows[f"{title}\n{said}"] = np.mean(errors, axis=0)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["problem", "its twin"])


def labels_needed(seeds):
    """Theorem 7: labels that choose among maps go further than labels that must learn a boundary."""

    def board(rows, rng, shifted):
        """A 4 × 4 checkerboard in columns 4 and 5. In the source, columns 0 to 3 hold two copies of it."""
        X = rng.random((rows, 6))
        X[:, :4] = X[:, :4] if shifted else np.tile(X[:, 4:], 2)
        return X, ((4 * X[:, 4]).astype(int) + (4 * X[:, 5]).astype(int)) % 2

    def errors(labels, seed):
        rng = np.random.default_rng([seed, labels])
        source, (T, t), test = board(6000, rng, False), board(labels, rng, True), board(2000, rng, True)
        chosen = dshift.ShiftClassifier("subsets:2", rule="target-risk").fit(*source, X_labeled=T, y_labeled=t)
        told = KNeighborsClassifier(1).fit(T[:, 4:], t).score(test[0][:, 4:], test[1])
        return 1 - np.array([chosen.score(*test), KNeighborsClassifier(1).fit(T, t).score(*test), told])

    sizes = (4, 8, 16, 32, 128, 512, 2048)
    names = ["Algorithm 1", "1-NN on the target alone", "the same, told the right columns"]
    return pd.DataFrame(
        [np.mean([errors(m, s) for s in range(seeds)], axis=0) for m in sizes],
        pd.Index(sizes, name="target labels"),
        names,
    )


def sampling_cost(seeds):
    """The second paper's step 2: source rows spent on each accepted one."""
    rng, rows = np.random.default_rng(seeds), {}
    for w in (2, 4, 8, 16, 32):
        source, target = (rng.random((200_000, 1)) < share for share in (0.8 / w, 0.8))
        with tempfile.TemporaryDirectory() as out:
            result = dshift.reweight(source, target, discrete="column0", out=out)
        rows[w] = {"measured": result["rows"] / result["accepted_rows"], "w": w, "w², as printed": w**2}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("weight ratio w")


def left_right(seeds, points=1000):
    """The Left/Right instance: labels are coin tosses, so an unseen point cannot be known, shift or no shift."""

    def error(rows, seed, shifted):
        rng = np.random.default_rng([seed, rows])
        side, seen = rng.permutation(points) % 2, rng.integers(points, size=rows)
        target = rng.permutation(points)[: points // 2 if shifted else points]  # w = 2, or 1
        model = dshift.ShiftClassifier("subsets:1", k=1).fit(seen[:, None], side[seen])
        return 1 - model.score(target[:, None], side[target])

    sizes = np.array([30, 100, 300, 1000, 3000, 6000])
    curves = {
        name: [np.mean([error(n, s, flag) for s in range(seeds)]) for n in sizes]
        for name, flag in (("no shift", False), ("w = 2", True))
    }
    curves["½(1 − 1/n)ᵏ"] = (1 - 1 / points) ** sizes / 2
    return pd.DataFrame(curves, pd.Index(sizes, name=f"source rows k, of n = {points} points"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="docs/theorems.png")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    experiments = [
        (convergence, "Target risk approaches the Bayes risk", "target error"),
        (twins, "Twin problems: the errors sum to one", "target error"),
        (labels_needed, "Labels needed", "target error"),
        (sampling_cost, "The cost of rejection sampling", "source rows per accepted row"),
        (left_right, "Left/Right is hard, shift or no shift", "target error"),
    ]
    for ax, (experiment, title, measure) in zip(axes.flat, experiments, strict=False):
        table = experiment(args.seeds)
        print(f"\n{title}\n{table.round(3).to_string()}")
        if experiment is twins:
            table.plot.bar(ax=ax, stacked=True, rot=0)
        else:
            table.plot(
                ax=ax, logx=True, logy=experiment is sampling_cost, style=["o-"] * (table.shape[1] - 1) + ["k--"]
            )
        ax.minorticks_off()
        if experiment is sampling_cost:
            ax.set_xticks(table.index, table.index)
        ax.set(title=title, ylabel=measure)
    axes.flat[-1].remove()
    figure.savefig(args.out, dpi=80)


if __name__ == "__main__":
    main()
