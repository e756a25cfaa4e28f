"""Accuracy on sports as `--budget` grows, and the vote beside each map's own scores."""

import argparse
import time
from pathlib import Path

import dshift
from benchmarks.speed.default_path import tables

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    source, target = tables(parser.parse_args().data, "sports")
    for minutes in (0.03, 0.1, 0.3, 1):
        start = time.process_time()
        model = dshift.ShiftClassifier(budget=minutes, ignore=["domain"]).fit(
            source.drop(columns="label"), source.label
        )
        spent, result = (time.process_time() - start) / 60, model.result_
        accuracy = model.score(target, target.label)
        print(
            f"--budget {minutes}: {result['budget']['rows']:,} rows, {spent:.2f} CPU minutes; "
            f"held-out source rows {result['quality']['accuracy']:.1%}, target {accuracy:.1%}",
            flush=True,
        )
    for own in result["candidates"]:
        print(f"{own['name']}: own scores {1 - own['source_error']:.1%}, vote {1 - own['vote_error']:.1%}")
