"""`predict`: check a table, label it a part to a task, then join the parts into one output."""

import hashlib
import itertools
import logging
import math
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import spans
from dshift.errors import InputError, UnusableBatchError
from dshift.io import records
from dshift.io.columns.read_counts import ReadCounts
from dshift.io.location import Location
from dshift.io.storage import model_file, outputs, overwriting, part_folder
from dshift.io.storage.history import History
from dshift.io.storage.model_file import FittedModel
from dshift.io.storage.run_folder import RunFolder, base_of, inputs_of
from dshift.io.table import Table
from dshift.kinds import registry
from dshift.kinds.cells import h5ad_output
from dshift.pipeline import checking, realigning
from dshift.pipeline.batch_sample import BatchSample, BatchSampler, save_sample
from dshift.pipeline.decision_rules import rule_mark
from dshift.pipeline.execution.attempt import do_once, refuse_changed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.execution.held import held
from dshift.pipeline.lacking import padded
from dshift.pipeline.output_columns import NONE_ACCEPTED, Columns, none_accepted
from dshift.pipeline.predictor import Predictor
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.settings import fingerprint_of, versions

RECEIPT_FORMAT = 1
PART_ROWS, PART_CELLS = 2**16, 2**22  # of the output
MOST_PARTS = 256  # unless there are workers for more, or they would be too large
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

    def part(self, span: tuple[int, int], out: Location, sample: Location | None) -> tuple[int, ReadCounts]:
        """Write one part, and its share of the batch's sample. Returns its unsupported rows, and its odd cells."""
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
            picked += [sampler.pick(encoded)] if sample else []
            counts += encoded.counts
        whole = pa.concat_tables(tables)
        _write_part(out, whole)
        if sample:
            records.save(sample, BatchSample.joined(picked))
        return len(whole) - pc.sum(whole["supported"]).as_py(), counts

    def check(
        self, result: dict[str, Any], exempt: Sequence[str], samples: list[Location], realigned: Location | None
    ) -> dict[str, Any]:
        """With `realigned`, the model is first fitted to the batch, and saved there."""
        predictor, model, sample = self.predictor(), None, BatchSample.load(samples)
        if realigned:
            model = realigning.realign(predictor.model, sample, self.table.rows)
            model_file.save_model(realigned, model)
        columns = self.columns.decided(model or predictor.model)
        checked = checking.check(predictor, result, self.table, sample, exempt, model, columns.decision)
        return (
            checked
            | {"notes": [*checked["notes"], *columns.decision.notices]}
            | ({"promise": asdict(columns.promise)} if columns.promise else {})
        )


def _write_part(file: Location, part: pa.Table) -> None:
    if file.name.endswith(".parquet"):
        outputs.write_tables(file, part.schema, [part], len(part))
    else:
        outputs.write_part(file, part)


def _withdraw(file: Location, out: Location) -> None:
    """Copy a part, with no row accepted."""
    part = outputs.read_back(file) if file.name.endswith(".parquet") else next(outputs.read_parts([file]))
    _write_part(out, none_accepted(part))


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
    exempt: Sequence[str] = ()
    as_folder: bool = False  # whether `out` is to be a folder of Parquet files
    monitored: bool = False  # whether a gate waits for the batch's status


def receipt_of(out: Location) -> Location:
    return out.sibling(f"{out.name}.json")


def batch_name(fingerprint: str, *of_pictures: str) -> str:
    """By which a history knows a table of this fingerprint."""
    return hashlib.sha256("".join([fingerprint, *of_pictures]).encode()).hexdigest()[:20]


def predict(asked: Order, options: ClusterOptions, overwrite: bool | None = None) -> dict[str, Any]:
    """A job sets `overwrite`, and gets a receipt beside the output by which a rerun knows that it is done."""
    table, out, folder = asked.table, asked.out, asked.run.model(asked.result["fingerprint"])
    model = asked.changed_model or model_file.load_model(folder)
    _refuse_output(asked, overwrite)
    asked = replace(asked, exempt=checking.exempted(asked.exempt, model, table))
    columns = _refuse_early(asked, model)
    given: dict[str, Any] = {"fingerprint": table.fingerprint(), "reading": table.reading and vars(table.reading)}
    given["url"] = str(table.location) if table.location else None
    later: dict[str, Any] = {
        "probabilities": columns.probabilities,
        "unassigned": columns.unassigned,
        "realign": asked.realign,
    }
    later |= {"decide": columns.decide, "accept": columns.accept, "explain": columns.explain}
    later["exempt"] = asked.exempt or None
    later["costs"] = rule_mark(columns.decide) or None
    later["model"] = hashlib.sha256(records.to_bytes(model)).hexdigest() if asked.changed_model else None
    used = [{name: value} for name, value in later.items() if value not in (None, False)]  # 0.1's jobs stay finished

    pictures = registry.marks_beside(model.schema, table)

    def fingerprint_under(model_name: str, marks: Sequence[str]) -> str:
        return fingerprint_of("predict", model_name, given["fingerprint"], table.reading, columns.keep, *used, *marks)

    fingerprint, batch = fingerprint_under(folder.name, pictures), batch_name(given["fingerprint"], *pictures)
    beside = RunFolder(out.sibling(f".{out.name}.dshift"))

    def finished() -> dict[str, Any] | None:
        if overwrite is None or not (receipt_of(out).exists() and out.exists()):
            return None
        receipt = receipt_of(out).read_json()
        labelled_by = receipt.get("model", folder.name) if not overwrite and _is_kin(receipt, asked) else folder.name
        marks = pictures if "base" in receipt or overwrite else []  # release 0.4 took none
        same = receipt.get("fingerprint") == fingerprint_under(labelled_by, marks)
        return receipt if same and overwriting.has_mark(out, receipt.get("output")) else None

    def work(executor: Executor, scratch: Location) -> dict[str, Any]:
        executor.backend.require([folder])
        if asked.changed_model:
            model_file.save_model(scratch / "model", model)
        rows = padded(model, staged(executor, table, scratch / "input"))
        labelling = _Labelling(
            scratch / "model" if asked.changed_model else folder,
            folder,
            rows,
            columns,
            executor.backend.memory,
            h5ad_output.is_h5ad(out) and not asked.as_folder,
            asked.cache or scratch / "encoded",
        )
        receipt = {"format": RECEIPT_FORMAT, "fingerprint": fingerprint, "model": folder.name}
        receipt["base"] = base_of(asked.result)
        receipt |= _check_and_label(executor, asked, model, labelling, {"batch": batch, "input": given}, scratch)
        receipt |= {
            "versions": versions(),
        } | executor.finish()
        if overwrite is not None:
            receipt_of(out).write_json(receipt | {"output": overwriting.mark_of(out)})
        for file in (out, receipt_of(out)):
            file.remove_drafts()
        return receipt

    def was_cut_short() -> bool:
        """Whether the output may be this job's own, which lacks its receipt. The model may have changed since."""
        models = {base_of(asked.result), *(asked.run.location / "models").names()}
        return any(beside.work(fingerprint_under(name, pictures)).exists() for name in models)

    if overwrite is False and out.exists() and not finished() and not was_cut_short():
        raise InputError(f"{out} holds predictions for other inputs. Choose another path, or set overwrite.")
    receipt = do_once(work, finished, beside, fingerprint, [table], options, work_of(model, table), out)
    if asked.history and "origin" in receipt:
        noted = receipt["origin"] | {"output": overwriting.mark_of(out), "url": str(out)}
        check = checking.with_history(receipt["check"], asked.history, noted["batch"], model, asked.exempt)
        receipt |= {"check": check, "status": check["status"]}  # a finished job may be rerun for a later date
        asked.history.add_batch(noted["batch"], noted.get("model"), table.name, check, noted)
    return receipt


def _is_kin(receipt: dict[str, Any], asked: Order) -> bool:
    """Whether only updates and rollbacks lie between the receipt's model and the one in force. They unfinish no job."""
    name, base = str(receipt.get("model")), base_of(asked.result)
    if base in (name, receipt.get("base")):
        return True
    if not (asked.run.model(name) / "result.json").exists():
        return False
    return name not in asked.result.get("earlier", ()) or base_of(asked.run.result_of_earlier(name)) == base


def work_of(model: FittedModel, table: Table) -> int:
    """In the cells by which `executor_for` decides whether a cluster is worth starting."""
    deriving = sum(derivation.row_cost for derivation in model.schema.derivations.values())
    voting = 10 * table.rows * len(model_file.source_votes(model.classifier)) + 10_000 * len(model.files) * (
        not model.neighbors
    )
    return table.rows * (model.schema.batch_width + deriving + len(model.classes)) // 50 + voting


def _refuse_output(asked: Order, overwrite: bool | None) -> None:
    out, inputs = asked.out, [*asked.table.locations, *map(Location.of, inputs_of(asked.result))]
    if asked.as_folder:
        outputs.check_folder(out, inputs, bool(overwrite))
    elif h5ad_output.is_h5ad(out):
        h5ad_output.check_output(out, asked.table, inputs, bool(overwrite))
    else:
        outputs.check_output(out, (".parquet", ".csv", ".zarr", h5ad_output.ENDING, "/"), inputs, bool(overwrite))
    if overwrite is not None:
        overwriting.refuse_to_replace(receipt_of(out), lambda file: b'"unsupported_share"' in file.read())
    if asked.history:
        asked.history.refuse_inputs(inputs)


def _refuse_early(asked: Order, model: FittedModel) -> Columns:
    table = asked.table
    try:
        survey.refuse_empty(table)
        model.schema.spellings(padded(model, table))
    except InputError as error:
        if not ((asked.history or asked.monitored) and (check := checking.of_unusable(model, asked.result, table))):
            raise
        if asked.history:
            asked.history.add_batch(batch_name(table.fingerprint()), asked.result["fingerprint"], table.name, check)
        raise UnusableBatchError(f"The batch is broken, and was not labelled. {error}") from error
    if asked.realign:
        realigning.refuse_to_realign(model)
    columns = asked.columns.checked(model, table)
    return columns if asked.realign and model.basis is None else columns.decided(model)


def _parts(table: Table, model: FittedModel, columns: int, slots: int) -> list[tuple[int, int]]:
    """Enough to keep every worker busy. A row group is read from its start, so parts end where the groups do, unless
    there would then be too few."""
    most = min(
        1 << (PART_CELLS // columns).bit_length(), max(64, int(PART_SECONDS / (model.schema.row_seconds + 1e-9)))
    )
    size = min(most, max(4096, min(table.rows // 16, PART_ROWS), table.rows // max(MOST_PARTS, 8 * slots)))
    if table.cuts is None:
        return list(spans(table.rows, size))
    cuts = np.unique(table.cuts[np.searchsorted(table.cuts, [*range(0, table.rows, size), table.rows])]).tolist()
    largest = min(most, max(2 * size, table.rows // (slots * (4 if table.location and table.location.local else 1))))
    parts = list[tuple[int, int]]()
    for start, stop in itertools.pairwise(cuts):
        parts += spans(stop, math.ceil((stop - start) / math.ceil((stop - start) / largest)), start)
    return parts


def _check_and_label(
    executor: Executor,
    asked: Order,
    model: FittedModel,
    labelling: _Labelling,
    identity: dict[str, Any],
    work: Location,
) -> dict[str, Any]:
    table, schema = labelling.table, labelling.columns.schema(model, labelling.table)
    outputs.check_names(asked.out, schema.names)
    checker = partial(labelling.check, {key: asked.result[key] for key in ("target_error", "classes")}, asked.exempt)
    if asked.realign:
        sample = save_sample(executor, model.caching(labelling.cache), table, work / "sample")
        check = executor.one("Realigning", partial(checker, sample, work / "realigned"), work / "checked")
        labelling = replace(labelling, model=work / "realigned")
    ending, parts = "parquet" if asked.as_folder else "npz", _parts(table, model, len(schema), executor.backend.slots)
    files = {span: work / "parts" / "{}-{}.{}".format(*span, ending) for span in parts}
    samples = {} if asked.realign else {span: work / "sample" / "{}-{}.npz".format(*span) for span in files}
    tasks = {file.name: partial(labelling.part, span, file, samples.get(span)) for span, file in files.items()}
    unsupported, counts = zip(*executor.map(f"Labelling {table.rows:,} rows", tasks, work / "counts"), strict=True)
    if not asked.realign:
        check = executor.one("Checking the batch", partial(checker, list(samples.values()), None), work / "checked")
    check = checking.with_history(check, asked.history, identity["batch"], model, asked.exempt)
    if check["status"] == "broken" and "promise" in check:
        check["promise"] |= {"share": 0.0, "note": NONE_ACCEPTED}
        withdrawn = {span: work / "unaccepted" / file.name for span, file in files.items()}
        executor.map(
            "Accepting no row", {str(span): partial(_withdraw, files[span], withdrawn[span]) for span in files}
        )
        files = withdrawn
    logging.getLogger("dshift").info(
        "The batch is %s, with an estimated error of %.1f%%",
        check["status"],
        100 * check["target_error"]["estimate"],
        extra={"batch_status": check["status"], "target_error": check["target_error"]["estimate"]},
    )
    refuse_changed([asked.table])
    origin = identity | {
        "model": asked.result["fingerprint"],
        "label": model.label,
        "run_inputs": inputs_of(asked.result),
        "target_error": check["target_error"],
    }
    parts_in_order, keep = list(files.values()), labelling.columns.keep
    if asked.as_folder:
        executor.one("Publishing the parts", partial(part_folder.publish, asked.out, parts_in_order, origin))
    elif not labelling.with_space:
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
            *dict.fromkeys([*asked.table.notices, *table.notices]),
            *model.schema.notices(table),
            *sum(counts, ReadCounts()).notices(table.name, table.rows),
        ],
    }
