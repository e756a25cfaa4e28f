"""Write a sample of a model of cells into a new folder. Run it from the repository's root, with `python -m`."""

import sys
from pathlib import Path

import dshift
from tests.helpers import tissue

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    source, target = tissue(60, 0, genes=40, batches="ab"), tissue(40, 1, types=range(5), genes=40, batches="c")
    target.write_h5ad(folder / "query.h5ad", compression="gzip")
    model = dshift.select(source, "cell_type", target=target, domain="batch", committee=1, out=folder / "run")
    model.predict_frame(target).to_csv(folder / "expected.csv", index=False)
    (folder / "run" / "report.html").unlink()
