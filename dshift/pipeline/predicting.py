"""`predict`: check a table, label it a part to a task, then join the parts into one output."""

import hashlib
import logging
import uuid
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import spans
from dshift.errors import InputError
from dshift.io import records
from dshift.io.columns.read_counts import ReadCounts
from dshift.io.location import Location
from dshift.io.rows import Block
from dshift.io.storage import model_file, outputs, overwriting
from dshift.io.storage.history import History
from dshift.io.storage.model_file import FittedModel
from dshift.io.storage.run_folder import RunFolder, inputs_of
from dshift.io.table import Table
from dshift.kinds.cells import h5ad_output
from dshift.pipeline import checking
from dshift.pipeline.batch_sample import BatchSampler, sample_batch
from dshift.pipeline.decision_rules import rule_mark
from dshift.pipeline.execution.attempt import do_once, refuse_changed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.execution.held import held
from dshift.pipeline.output_columns import Columns
from dshift.pipeline.predictor import Predictor
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.settings import fingerprint_of, versions

RECEIPT_FORMAT = 1
PART_ROWS, PART_CELLS = 2**16, 2**22  # of the output
PART_SECONDS = 10  # of encoding


@dataclass(frozen=True)
class _Labelling:
    model: Location
    files: Location  # where the model's other files are
    table: Table
    columns: Columns
    memory: int
    with_space: bool  # whether each row's place in the shared space is written too
    cache: Location  # of what encoders give
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def predictor(self) -> Predictor:
        def load() -> Predictor:
            model = model_file.load_model(self.model).caching(self.cache)
            return Predictor(model, model_file.reader_of(self.files), lambda: self.memory)

        return held("bulk", (self.token, self.model), load)

    def part(self, span: tuple[int, int], out: Location) -> tuple[Block, int, ReadCounts]:
        """Write one part. Returns its share of the batch's sample, its unsupported rows, and its odd cells."""
        predictor, tables, counts = self.predictor(), list[pa.Table](), ReadCounts()
        columns = held("columns", (self.token, self.model), lambda: self.columns.decided(predictor.model))
        schema, sampler, picked = predictor.model.schema, BatchSampler.of(predictor.model, self.table), []
        others = [*map(self.table.as_stored, self.columns.keep), *predictor.other_columns(self.table), *sampler.domains]
        for encoded in schema.read(self.table, span, others):
            labelled = pa.concat_tables(columns.labelled(predictor, self.table, encoded))
            if self.with_space:
                places = predictor.transform(self.table, encoded, "target")
                labelled = labelled.append_column(
                    h5ad_output.SPACE, pa.FixedSizeListArray.from_arrays(places.ravel(), places.shape[1])
                )
            tables.append(labelled)
            picked.append(sampler.pick(encoded))
            counts += encoded.counts
        whole = pa.concat_tables(tables)
        outputs.write_part(out, whole)
        return Block.joined(picked), len(whole) - pc.sum(whole["supported"]).as_py(), counts

    def check(self, result: dict[str, Any], sample: Block, realigned: Location | None) -> dict[str, Any]:
        """With `realigned`, the model is first fitted to the batch, and saved there."""
        predictor, model = self.predictor(), None
        if realigned:
            model = checking.realign(predictor.model, sample, self.table.rows)
            model_file.save_model(realigned, model)
        columns = self.columns.decided(model or predictor.model)
        checked = checking.check(predictor, result, self.table, sample, model, columns.decision)
        return (
            checked
            | {"notes": [*checked["notes"], *columns.decision.notices]}
            | ({"promise": asdict(columns.promise)} if columns.promise else {})
        )


@dataclass(frozen=True)
class Order:
    """What the user asked of `predict`."""

    run: RunFolder
    result: dict[str, Any]
    table: Table
    out: Location
    columns: Columns
    realign: bool = False
    history: History | None = None
    changed_model: FittedModel | None = None  # one that was realigned in memory, in place of the run's
    cache: Location | None = None


def receipt_of(out: Location) -> Location:
    return out.sibling(f"{out.name}.json")


def batch_name(fingerprint: str) -> str:
    """By which a history knows a table of this fingerprint."""
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:20]


def predict(asked: Order, options: ClusterOptions, overwrite: bool | None = None) -> dict[str, Any]:
    """A job sets `overwrite`, and gets a receipt beside the output by which a rerun knows that it is done."""
    table, out, folder = asked.table, asked.out, asked.run.model(asked.result["fingerprint"])
    model = asked.changed_model or model_file.load_model(folder)
    _refuse_output(asked, overwrite)
    columns = _refuse_early(asked, model)
    given = {"fingerprint": table.fingerprint(), "reading": table.reading and vars(table.reading)}
    given["url"] = str(table.location) if table.location else None
    later: dict[str, Any] = {
        "probabilities": columns.probabilities,
        "unassigned": columns.unassigned,
        "realign": asked.realign,
    }
    later |= {"decide": columns.decide, "accept": columns.accept, "explain": columns.explain}
    later["costs"] = rule_mark(columns.decide) or None
    later["model"] = hashlib.sha256(records.to_bytes(model)).hexdigest() if asked.changed_model else None
    used = [{name: value} for name, value in later.items() if value not in (None, False)]  # 0.1's jobs stay finished
    fingerprint = fingerprint_of("predict", folder.name, given["fingerprint"], table.reading, columns.keep, *used)
    beside = RunFolder(out.sibling(f".{out.name}.dshift"))

    def finished() -> dict[str, Any] | None:
        if overwrite is None or not (receipt_of(out).exists() and out.exists()):
            return None
        receipt = receipt_of(out).read_json()
        same = receipt.get("fingerprint") == fingerprint and receipt.get("output") == out.fingerprint()
        return receipt if same else None

    def work(executor: Executor, scratch: Location) -> dict[str, Any]:
        executor.backend.require([folder])
        if asked.changed_model:
            model_file.save_model(scratch / "model", model)
        rows = staged(executor, table, scratch / "input")
        labelling = _Labelling(
            scratch / "model" if asked.changed_model else folder,
            folder,
            rows,
            columns,
            executor.backend.memory,
            h5ad_output.is_h5ad(out),
            asked.cache or scratch / "encoded",
        )
        receipt = {"format": RECEIPT_FORMAT, "fingerprint": fingerprint, "model": folder.name}
        receipt |= _check_and_label(executor, asked, model, labelling, given, scratch)
        receipt |= {"versions": versions(), "timings": executor.timings, "stages": executor.stages}
        if overwrite is not None:
            receipt_of(out).write_json(receipt | {"output": out.fingerprint()})
        for file in (out, receipt_of(out)):
            file.remove_drafts()
        return receipt

    if overwrite is False and out.exists() and not beside.work(fingerprint).exists() and not finished():
        raise InputError(f"{out} holds predictions for other inputs. Choose another path, or set overwrite.")
    receipt = do_once(work, finished, beside, fingerprint, [table], options, work_of(model, table), out)
    if asked.history and "origin" in receipt:
        noted = receipt["origin"] | {"output": out.fingerprint()}
        asked.history.add_batch(noted["batch"], table.name, receipt["check"], noted)
    return receipt


def work_of(model: FittedModel, table: Table) -> int:
    """In the cells by which `executor_for` decides whether a cluster is worth starting."""
    deriving = sum(derivation.row_cost for derivation in model.schema.derivations.values())
    voting = 10 * table.rows * len(model_file.source_votes(model.classifier)) + 10_000 * len(model.files) * (
        not model.neighbors
    )
    return table.rows * (model.schema.batch_width + deriving + len(model.classes)) // 50 + voting


def _refuse_output(asked: Order, overwrite: bool | None) -> None:
    out, inputs = asked.out, [*asked.table.locations, *map(Location.of, inputs_of(asked.result))]
    if h5ad_output.is_h5ad(out):
        h5ad_output.check_output(out, asked.table, inputs, bool(overwrite))
    else:
        outputs.check_output(out, (".parquet", ".csv", ".zarr", h5ad_output.ENDING), inputs, bool(overwrite))
    if overwrite is not None:
        overwriting.refuse_to_replace(receipt_of(out), lambda file: b'"unsupported_share"' in file.read())
    if asked.history:
        asked.history.refuse_inputs(inputs)


def _refuse_early(asked: Order, model: FittedModel) -> Columns:
    table = asked.table
    survey.refuse_empty(table)
    model.schema.spellings(table)
    if asked.realign:
        checking.refuse_to_realign(model)
    columns = asked.columns.checked(model, table)
    return columns if asked.realign and model.basis is None else columns.decided(model)


def _check_and_label(
    executor: Executor,
    asked: Order,
    model: FittedModel,
    labelling: _Labelling,
    given: dict[str, Any],
    work: Location,
) -> dict[str, Any]:
    table, schema = labelling.table, labelling.columns.schema(model, labelling.table)
    checker = partial(labelling.check, {key: asked.result[key] for key in ("target_error", "classes")})
    if asked.realign:
        sample = sample_batch(executor, model.caching(labelling.cache), table, work / "sample")
        check = executor.one("Realigning", partial(checker, sample, work / "realigned"), work / "checked")
        labelling = replace(labelling, model=work / "realigned")
    size = min(PART_ROWS, 1 << max(12, (table.rows // 16).bit_length()), 1 << (PART_CELLS // len(schema)).bit_length())
    size = min(size, max(64, int(PART_SECONDS / (model.schema.row_seconds + 1e-9))))
    files = {span: work / "parts" / f"{span[0]}.npz" for span in spans(table.rows, size)}
    tasks = {str(span[0]): partial(labelling.part, span, file) for span, file in files.items()}
    parts = executor.map(f"Labelling {table.rows:,} rows", tasks, work / "counts")
    samples, unsupported, counts = zip(*parts, strict=True)
    if not asked.realign:
        check = executor.one("Checking the batch", partial(checker, Block.in_order(samples), None), work / "checked")
    logging.getLogger("dshift").info(
        "The batch is %s, with an estimated error of %.1f%%",
        check["status"],
        100 * check["target_error"]["estimate"],
        extra={"batch_status": check["status"], "target_error": check["target_error"]["estimate"]},
    )
    refuse_changed([asked.table])
    origin = {
        "batch": batch_name(given["fingerprint"]),
        "label": model.label,
        "input": given,
        "run_inputs": inputs_of(asked.result),
        "target_error": check["target_error"],
    }
    parts_in_order, keep = list(files.values()), labelling.columns.keep
    if not labelling.with_space:
        executor.one(
            "Writing predictions", partial(outputs.join_parts, asked.out, schema, parts_in_order, table.rows, origin)
        )
    elif asked.table.location:
        executor.one(
            "Writing predictions", partial(h5ad_output.write, asked.out, asked.table.location, parts_in_order, keep)
        )
    else:  # only this process has the AnnData
        h5ad_output.write(asked.out, vars(asked.table)["in_memory"], parts_in_order, keep)
    return {
        "rows": table.rows,
        "unsupported_share": sum(unsupported) / max(table.rows, 1),
        "status": check["status"],
        "target_error": check["target_error"],
        "check": check,
        "origin": origin,
        "warnings": [
            *asked.table.notices,
            *model.schema.notices(table),
            *sum(counts, ReadCounts()).notices(table.name, table.rows),
        ],
    }
