"""`select` and `predict` among three encoders on two workers, beside the time that their own library needs.

Each TABLE has `text`, `label` and `domain`. Its texts are cut into sentences and clauses, and its last domain goes
to the target.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import command, seconds_of

ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
PEER = """
import sys, pandas as pd
from sentence_transformers import SentenceTransformer
texts = pd.read_parquet(sys.argv[1]).text.tolist()
for name in sys.argv[2:]:
    SentenceTransformer(name).encode(texts)
"""


def sentences(file):
    table = pd.read_parquet(file, columns=["text", "label", "domain"])
    return table.assign(
        text=table.text.str.split(r"(?<=[.!?,;:])\s+", regex=True),
        label=file.stem + " " + table.label.astype(str),
        is_target=table.domain == table.domain.max(),
    ).explode("text")


def job(folder, name, truth, *options):
    run, out, cache = folder / name, folder / f"{name}.parquet", ("--cache", folder / "cache", "--workers", 2)
    given = ["--source", folder / "source.parquet", "--target", folder / "target.parquet", "--label", "label"]
    given += ["--domain", "domain", *(word for encoder in ENCODERS for word in ("--encoder", encoder))]
    seconds = seconds_of(command("select", *given, "--out", run, *cache, *options))
    seconds += seconds_of(command("predict", run, folder / "target.parquet", "--out", out, *cache))
    result = json.loads((run / "result.json").read_text())
    kept = [line["name"] for line in result["encoders"] if line["kept"]]
    print(f"{name}: {np.mean(pd.read_parquet(out).prediction == truth):.2%} right, with {kept}", flush=True)
    return seconds, kept, result["timings"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--texts", type=int, default=30_000)
    parser.add_argument("--keep", type=Path, help="leave the files here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, table = args.keep or Path(scratch), pd.concat(map(sentences, args.tables)).drop_duplicates("text")
        table = table[table.text.str.len() >= 8].sample(args.texts, random_state=0, ignore_index=True)
        is_target = table.pop("is_target")
        table.to_parquet(folder / "all.parquet")
        table[~is_target].to_parquet(folder / "source.parquet", index=False)
        table[is_target].drop(columns="label").to_parquet(folder / "target.parquet", index=False)
        ours, kept, stages = job(folder, "raced", truth := table.label[is_target].to_numpy())
        theirs = seconds_of([sys.executable, "-c", PEER, folder / "all.parquet", *kept])
        print(f"{ours:.0f} s, against {theirs:.0f} s to encode alone: {ours / theirs:.2f}x. {stages}", flush=True)
        job(folder, "exhaustive", truth, "--exhaustive")
