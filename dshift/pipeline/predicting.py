"""`predict`: label a table a part to a task, then join the parts into one output."""

import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import spans
from dshift.errors import InputError, as_names, listing
from dshift.io import model_file, outputs
from dshift.io.location import Location
from dshift.io.model_file import LearnedModel, SavedModel
from dshift.io.run_folder import RunFolder
from dshift.io.schema import Encoded
from dshift.io.table import Table
from dshift.pipeline.execution.attempt import do_once, refuse_changed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.execution.held import held
from dshift.pipeline.predictor import LearnedPredictor, VotingPredictor, predictor_of, reader_of
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.settings import fingerprint_of, versions

OUTPUTS = ("prediction", "confidence", "supported")
RECEIPT_FORMAT = 1


def kept_columns(table: Table, keep: Sequence[str]) -> list[str]:
    names = list(
        dict.fromkeys(
            [*([table.key] if table.key else []), *(table.require(name, "given to --keep") for name in as_names(keep))]
        )
    )
    if clash := [name for name in names if name in OUTPUTS or name in table.embeddings]:
        raise InputError(
            f"--keep {listing(clash)} is an embedding, or has the name of an output column. Leave it out, or rename it."
        )
    return names


def output_schema(model: SavedModel | LearnedModel, table: Table, keep: Sequence[str]) -> pa.Schema:
    own = zip(OUTPUTS, (pa.array(model.classes.values).type, pa.float64(), pa.bool_()), strict=True)
    return pa.schema([*((name, table.types[name]) for name in keep), *own])


def as_table(
    predictor: VotingPredictor | LearnedPredictor,
    table: Table,
    encoded: Encoded,
    keep: Sequence[str],
    schema: pa.Schema,
) -> pa.Table:
    pieces = [
        (found.codes, found.confidence.round(6), found.supported) for found in predictor.predictions(table, encoded)
    ]
    codes, confidence, supported = map(np.concatenate, zip(*pieces, strict=True))
    columns = [
        *(encoded.batch.others[name] for name in keep),
        predictor.model.classes.decode(codes),
        confidence,
        supported,
    ]
    return pa.table(columns, schema.names).cast(schema)


@dataclass(frozen=True)
class _Labelling:
    model: Location
    table: Table
    keep: list[str]
    schema: pa.Schema
    memory: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def part(self, span: tuple[int, int], out: Location) -> tuple[int, dict[str, int], dict[str, int]]:
        """Write one part. Returns its unsupported rows, and its imputed and unseen cells."""
        predictor = held(
            "bulk",
            self.token,
            lambda: predictor_of(model_file.load_model(self.model), reader_of(self.model), lambda: self.memory),
        )
        unsupported, imputed, unseen = [], Counter[str](), Counter[str]()

        def tables() -> Iterator[pa.Table]:
            others = [*self.keep, *predictor.other_columns(self.table)]
            for encoded in predictor.model.schema.read(self.table, span, others):
                labelled = as_table(predictor, self.table, encoded, self.keep, self.schema)
                unsupported.append(len(labelled) - int(np.sum(labelled["supported"].to_numpy())))
                imputed.update(encoded.imputed)
                unseen.update(encoded.unseen)
                yield labelled

        outputs.write_tables(out, self.schema, [pa.concat_tables(tables())], span[1] - span[0])
        return sum(unsupported), dict(imputed), dict(unseen)


def receipt_of(out: Location) -> Location:
    return out.sibling(f"{out.name}.json")


def predict(
    run: RunFolder,
    result: dict[str, Any],
    table: Table,
    out: Location,
    keep: Sequence[str],
    options: ClusterOptions,
    overwrite: bool | None = None,
) -> dict[str, Any]:
    """A job sets `overwrite`, and gets a receipt beside the output by which a rerun knows that it is done."""
    folder = run.model(result["fingerprint"])
    model = model_file.load_model(folder)
    outputs.check_output(out)
    if out == table.location or str(out) in (given["url"] for given in result["inputs"].values()):
        raise InputError(f"--out {out} is the input, or a table that the run was made from. Choose another path.")
    survey.refuse_empty(table)
    model.schema.spellings(table)
    keep = kept_columns(table, keep)
    fingerprint = fingerprint_of("predict", folder.name, table.fingerprint(), table.reading, keep)
    beside = RunFolder(out.sibling(f".{out.name}.dshift"))

    def finished() -> dict[str, Any] | None:
        if overwrite is None or not (receipt_of(out).exists() and out.exists()):
            return None
        receipt = receipt_of(out).read_json()
        same = receipt.get("fingerprint") == fingerprint and receipt.get("output") == out.fingerprint()
        return receipt if same else None

    def work(executor: Executor, scratch: Location) -> dict[str, Any]:
        executor.backend.require([folder])
        rows = staged(executor, table, scratch / "input")
        labelling = _Labelling(folder, rows, keep, output_schema(model, rows, keep), executor.backend.memory)
        receipt = {"format": RECEIPT_FORMAT, "fingerprint": fingerprint, "model": folder.name}
        receipt |= _label(executor, labelling, table, scratch, out) | {
            "versions": versions(),
            "timings": executor.timings,
        }
        if overwrite is not None:
            receipt_of(out).write_json(receipt | {"output": out.fingerprint()})
        for file in (out, receipt_of(out)):
            file.remove_drafts()
        return receipt

    if overwrite is False and out.exists() and not beside.work(fingerprint).exists() and not finished():
        raise InputError(f"{out} holds predictions for other inputs. Choose another path, or set overwrite.")
    if isinstance(model, LearnedModel):
        cells = table.rows * (model.schema.load + len(model.classes)) // 50
    else:
        cells = 10 * table.rows * len(model.members) + sum(map(len, model.rows)) * 10_000
    return do_once(work, finished, beside, fingerprint, [table], options, cells, out)


def _label(executor: Executor, labelling: _Labelling, given: Table, work: Location, out: Location) -> dict[str, Any]:
    rows = labelling.table.rows
    size = min(2**18, max(2**12, 1 << (rows // 64).bit_length()))
    files = {span: work / "parts" / f"{span[0]}.parquet" for span in spans(rows, size)}
    tasks = {str(span[0]): partial(labelling.part, span, file) for span, file in files.items()}
    counted = executor.map(f"Labelling {rows:,} rows", tasks, work / "counts")
    refuse_changed([given])
    executor.one("Writing predictions", partial(outputs.join_files, out, labelling.schema, list(files.values()), rows))
    imputed, unseen = survey.total_cells([part[1:] for part in counted])
    return {
        "rows": rows,
        "unsupported_share": sum(part[0] for part in counted) / max(rows, 1),
        "warnings": survey.cell_notices(labelling.table.name, rows, imputed, unseen, True),
    }
