"""Writing up a run's findings as its `SelectResult`. No task runs here, and nothing is decided but the verdict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from dshift.adaptation.strategies import NO_ADAPTATION, STEP_DESCRIPTIONS, STRATEGIES
from dshift.arrays import Array
from dshift.data.store import runs
from dshift.errors import quoted_list
from dshift.methods.shift_diagnosis import CONDITIONAL_SHIFT, COVARIATE_SHIFT, NO_SHIFT, alignment_raises_coverage
from dshift.monitor.findings import LOSSES
from dshift.pipeline.prediction.repair_reports import avoided_columns
from dshift.pipeline.selection.budget import Budget
from dshift.pipeline.selection.findings import Findings
from dshift.pipeline.selection.fits import WHOLE_SOURCE, MapKey
from dshift.pipeline.selection.intake import Intake
from dshift.pipeline.selection.ranking import OUT_BY_COVERAGE
from dshift.pipeline.selection.saving import SavedModel
from dshift.pipeline.selection.verdict import NO_CANDIDATE_FITS, VerdictInputs, judge
from dshift.pipeline.selection.views import ColumnViews
from dshift.results import selection as results
from dshift.results.common import InputRecord, TargetError
from dshift.runtime.executor import JobCosts
from dshift.settings import package_versions

MAX_LISTED_DOMAINS = 100
MAX_LISTED_COLUMNS = 25
MAX_BAD_COLUMN_WARNINGS = 3


@dataclass(frozen=True)
class RunRecord:
    """What a result says of the run itself.

    Attributes:
        fingerprint: A hash of its inputs and options.
        inputs: A description of each table, by role.
        started: When it started, in ISO format.
        budget: The size of its fits.
        sample_sizes: The most rows that it sampled of each table.
        missing_values: The count of those in each column of each table.
        reading_notices: What else was amiss in the tables.
        costs: What its tasks cost.
    """

    fingerprint: str
    inputs: dict[str, InputRecord]
    started: str
    budget: Budget
    sample_sizes: Mapping[str, int]
    missing_values: dict[str, dict[str, int]]
    reading_notices: list[str]
    costs: JobCosts


def summarise(
    run: RunRecord, intake: Intake, findings: Findings, saved: SavedModel, columns: ColumnViews
) -> results.SelectResult:
    """Return the content of `result.json`."""
    settings = findings.search.settings
    metrics = findings.stack.metrics
    members = _members(findings)
    drifts = [results.ColumnDrift.from_dict(drift) for drift in columns.drifts]
    verdict = judge(_verdict_inputs(findings, saved), findings.search.policy.verdict)
    caveats = _caveats(findings, intake, some_candidate_fits=verdict.name != NO_CANDIDATE_FITS)
    rare_class = _rare_class(findings, intake)
    column_scatter = results.Scatter.from_dict(columns.scatter) if columns.scatter else None
    result = results.SelectResult(
        format=runs.FORMAT,
        kind="select",
        fingerprint=run.fingerprint,
        rule=settings.rule,
        selected=results.SelectedMap(name=members[0].name, columns=members[0].columns, k=members[0].k),
        verdict=verdict.name,
        verdict_reason=" ".join([verdict.reason, *caveats]),
        disagreement=float(findings.disagreements.max()) if findings.outcomes else None,
        target_error=TargetError(**asdict(saved.error)),
        shift=_shift(findings, intake, drifts) if findings.outcomes else None,
        quality=results.Quality(
            rows=metrics.rows,
            accuracy=metrics.accuracy,
            baseline=metrics.baseline,
            auc=metrics.auc,
            ties_with_guessing=metrics.ties_with_guessing,
        ),
        committee=members,
        candidates=[_candidate(findings, index) for index in findings.ranking.order],
        classes=_classes(findings, intake),
        rare_class=None if rare_class is None else intake.classes.values[rare_class],
        validation=_validation(findings),
        budget=results.BudgetSpent(**asdict(run.budget)),
        decision=saved.decisions,
        importances=[results.Importance(name=name, importance=share) for name, share in saved.importances.items()],
        repairs=saved.repairs,
        avoided_columns=avoided_columns(saved.repairs),
        warnings=_warnings(run, intake, findings, saved, columns.leaks),
        dimensions=saved.dimensions,
        views=results.Views(
            before=saved.before or column_scatter,
            shifts=drifts[:MAX_LISTED_COLUMNS],
            after=saved.after,
            neighbors=saved.neighbors,
        ),
        imputed=run.missing_values,
        rows={role: rows.usable_rows for role, rows in intake.tables.items()},
        weighting=intake.weighting,
        genes=intake.modality_results.get("genes"),
        encoders=intake.modality_results.get("encoders", []),
        inputs=run.inputs,
        settings=settings.to_record(),
        versions=package_versions(),
        started=run.started,
        timings=run.costs.timings,
        stages=run.costs.stages,
    )
    return result.updated(monitored=saved.monitored) if saved.monitored else result


def _verdict_inputs(findings: Findings, saved: SavedModel) -> VerdictInputs:
    """Gather what the verdict goes by."""
    search = findings.search
    ranking = findings.ranking
    reducer = findings.reducer
    fits_source = reducer.as_good_as(min(ranking.evidence, key=lambda each: each.source_loss), ranking.evidence)
    fits_source[ranking.best] = True
    domains = zip(findings.domains, findings.outcomes, strict=True)
    undecidable_share = sum(domain.share for domain, outcome in domains if outcome.undecidable)
    return VerdictInputs(
        is_informative=findings.stack.is_informative,
        error=saved.error,
        has_target=bool(findings.outcomes),
        labels=findings.target_labels,
        mistakes=findings.target_mistakes,
        has_learned_maps=search.learns_maps,
        shift_is_undecidable=undecidable_share > search.policy.verdict.max_disagreement,
        one_candidate_fits=fits_source.sum() == 1 and not search.settings.has_auto_candidates,
        is_adapted=any(outcome.steps for outcome in findings.outcomes),
        target_ruled_one_out=bool((fits_source & (np.array(ranking.statuses) == OUT_BY_COVERAGE)).any()),
        target_is_uncovered=search.request.is_plain_vote and not reducer.covers_target(ranking.evidence[ranking.best]),
        target_lost_a_column=any(fault in LOSSES for fault in saved.faults.values()),
        disagreement=float(findings.disagreements.max()),
    )


def _caveats(findings: Findings, intake: Intake, some_candidate_fits: bool) -> list[str]:
    """Return sentences on whatever the held-out metrics should make a user wary of."""
    if intake.rule.kind != "accuracy":  # such a rule gives up accuracy, so guessing is no yardstick for it
        return []
    metrics = findings.stack.metrics
    rare = _rare_class(findings, intake)
    if some_candidate_fits and rare is not None and metrics.aucs[rare]:
        name = intake.classes.values[rare]
        share = intake.class_sizes[rare] / sum(intake.class_sizes)
        return [f"{name!r} is {share:.1%} of the source, and is ranked with an AUC of {metrics.aucs[rare]:.2f}."]

    caveats = []
    if some_candidate_fits and metrics.ties_with_guessing:
        ranks = f" Its probabilities rank rows with an AUC of {metrics.auc:.2f}." if metrics.auc else ""
        caveats.append(
            f"On held-out source rows it is right {metrics.accuracy:.1%} of the time, which does not clearly beat "
            f"always guessing the commonest class ({metrics.baseline:.1%}).{ranks}"
        )
    if metrics.never_predicted:
        names = quoted_list(intake.classes.values[code] for code in metrics.never_predicted)
        caveats.append(f"On held-out source rows it never predicts {names}.")
    return caveats


def _rare_class(findings: Findings, intake: Intake) -> int | None:
    """Return the class that the decision rule names; or the lesser of two, if accuracy would say little of it."""
    sizes = intake.class_sizes
    if intake.rule.names_a_class:
        return intake.rule.code
    if len(sizes) == 2 and min(sizes) < findings.search.policy.verdict.rare_class_share * sum(sizes):
        return int(np.argmin(sizes))
    return None


def _shift(findings: Findings, intake: Intake, drifts: Sequence[results.ColumnDrift]) -> results.Shift:
    """Return the kind of shift that most of the target's rows show, and the columns that moved."""
    shares = defaultdict[str, float](float)
    for domain, outcome in zip(findings.domains, findings.outcomes, strict=True):
        shares[outcome.shift] += domain.share
    kind = max(shares, key=shares.__getitem__)
    columns = [drift.name for drift in drifts if drift.moved and drift.name not in findings.folds.unusable]
    inputs = findings.candidates[findings.ranking.best].layout.names

    # The ensemble sees no shift in a column that it does not read.
    avoided = _avoids_a_drift(findings) and set(columns[:1]).isdisjoint(inputs)
    if kind in (NO_SHIFT, COVARIATE_SHIFT) and avoided:
        kind = CONDITIONAL_SHIFT
    elif kind == NO_SHIFT and columns:
        kind = COVARIATE_SHIFT
    if kind != NO_SHIFT and not drifts:  # no column could be tested alone, as with a text or an embedding
        columns = list(dict.fromkeys(intake.features.schema.by_name[name].column for name in inputs))
    return results.Shift(kind=kind, columns=columns, avoided=avoided)


def _avoids_a_drift(findings: Findings) -> bool:
    """Return whether a candidate that fits the source was put out by a drift that does not touch φ̂."""
    policy = findings.search.policy
    ranking = findings.ranking
    best = ranking.evidence[ranking.best]
    if (best.coverage or 0) < policy.ranking.full_coverage:
        return False
    fits_source = findings.reducer.as_good_as(best, ranking.evidence)
    for other, fits, status in zip(ranking.evidence, fits_source, ranking.statuses, strict=True):
        has_drifted = alignment_raises_coverage(other.coverage or 0, other.aligned_coverage or 0, policy.shift)
        if fits and status == OUT_BY_COVERAGE and has_drifted:
            return True
    return False


def _members(findings: Findings) -> list[results.Member]:
    """Describe the ensemble's members, with φ̂ first."""
    members = []
    for index, weight in zip(findings.stack.members, findings.stack.shares, strict=True):
        candidate = findings.candidates[index]
        evidence = findings.ranking.evidence[index]
        final = findings.votes.get(MapKey(index, WHOLE_SOURCE, aligned=False))
        audit = final.audit if final else evidence.audit
        members.append(
            results.Member(
                name=candidate.name,
                columns=candidate.columns,
                k=final.vote.k if final else evidence.k,
                weight=float(weight),
                engine=audit.engine if audit else "exact",
                audit=results.IndexAudit(**asdict(audit)) if audit else None,
            )
        )
    return members


def _candidate(findings: Findings, index: int) -> results.CandidateEvidence:
    """Describe one candidate's evidence, and what became of it."""
    ranking = findings.ranking
    evidence = ranking.reported[index]
    fate = ranking.statuses[index]
    if index == ranking.best:
        fate = "selected"
    elif index in findings.stack.members:
        fate = "committee"
    elif findings.disagreements[index] > findings.search.policy.verdict.max_disagreement:
        fate = "disagrees"
    return results.CandidateEvidence(
        name=findings.candidates[index].name,
        source_loss=evidence.source_loss,
        source_error=evidence.source_error,
        vote_error=evidence.vote_error,
        source_margin=evidence.source_margin,
        target_margin=evidence.target_margin,
        target_risk=evidence.target_risk,
        coverage=evidence.coverage,
        k=evidence.k,
        rows=evidence.rows,
        indexed_rows=evidence.indexed_rows,
        engine=evidence.audit.engine if evidence.audit else "exact",
        dimensions=evidence.dimensions,
        score=None if np.isnan(ranking.scores[index]) else float(ranking.scores[index]),
        fate=fate,
    )


def _classes(findings: Findings, intake: Intake) -> list[results.ClassSummary]:
    """Describe each class: its held-out metrics in the source, and what the target's rows and labels show of it."""
    metrics = findings.stack.metrics
    labels = findings.target_labels
    mistakes = findings.target_mistakes
    shares = None
    if findings.outcomes:
        predicted = [outcome.predicted_shares for outcome in findings.outcomes]
        shares = np.average(predicted, axis=0, weights=[domain.share for domain in findings.domains])
    return [
        results.ClassSummary(
            label=value,
            source_rows=intake.class_sizes[code],
            source_recall=metrics.recalls[code],
            source_precision=metrics.precisions[code],
            source_auc=metrics.aucs[code],
            target_share=None if shares is None else float(shares[code]),
            target_labels=int(np.sum(labels == code)),
            target_recall=float(np.mean(~mistakes[labels == code])) if code in labels else None,
        )
        for code, value in enumerate(intake.classes.values)
    ]


def _validation(findings: Findings) -> results.Validation:
    """Describe the split, each held-out domain's error, and how each of the target's domains was adapted to."""
    validation = findings.validation
    held_out = []
    for trial in validation.trials:
        before = float(trial.errors[NO_ADAPTATION])
        after = (
            validation.leave_one_out_error(trial, findings.search.policy.adaptation) if findings.outcomes else before
        )
        held_out.append(
            results.HeldOutDomain(domain=trial.domain, rows=trial.rows, error_before=before, error_after=after)
        )

    targets = []
    for domain, outcome in zip(findings.domains[:MAX_LISTED_DOMAINS], findings.outcomes, strict=False):
        error = outcome.error
        targets.append(
            results.AdaptedTarget(
                domain=domain.name or None,
                share=domain.share,
                labels=len(outcome.labels),
                shift=outcome.shift,
                adapted=outcome.steps,
                gain=float(np.nan_to_num(validation.gains[outcome.strategy_index])) if outcome.by_domains else None,
                declined=_declined_steps(outcome.strategy_index, validation.gains) if outcome.by_domains else [],
                target_error=TargetError(estimate=error.estimate, low=error.low, high=error.high, basis=error.basis),
            )
        )
    grouping = findings.folds.grouping
    return results.Validation(
        split=findings.folds.split.kind,
        groups=results.HeldOutGroups.from_dict(grouping) if grouping else None,
        domains=len(findings.folds.domain_keys),
        held_out=sorted(held_out, key=lambda each: each.domain),
        targets=targets,
    )


def _declined_steps(taken: int, gains: Array) -> list[results.DeclinedStep]:
    """Return each step that was not taken, with how the best strategy that has it compares on the held-out domains."""
    declined = []
    for step, description in STEP_DESCRIPTIONS.items():
        own_gains = gains[[step in strategy for strategy in STRATEGIES]]
        if step not in STRATEGIES[taken] and not np.isnan(own_gains).all():
            gain = float(np.nanmax(own_gains) - np.nan_to_num(gains[taken]))
            declined.append(results.DeclinedStep(step=description, gain=gain))
    return declined


def _warnings(
    run: RunRecord, intake: Intake, findings: Findings, saved: SavedModel, leaks: Mapping[str, float]
) -> list[str]:
    """Return all that the user should be warned of."""
    warnings = []
    settings = findings.search.settings
    innocent = {*findings.folds.unusable, *(settings.scores or {}).values(), settings.decisions}
    if leaks := {name: accuracy for name, accuracy in leaks.items() if name not in innocent}:
        warnings.append(
            f"Possible leak: {quoted_list(leaks)} alone predicts the label almost perfectly "
            f"({max(leaks.values()):.1%}). If it would not be known when a prediction is needed, pass it to --ignore."
        )
    for audit in (final.audit for final in findings.votes.values() if final.audit):
        if audit.engine != audit.tried:
            warnings.append(
                f"{audit.tried} agreed with exact votes on {audit.agreement:.1%} of rows, at recall "
                f"{audit.recall:.2f}, so the model searches exactly."
            )
        elif not findings.outcomes:
            warnings.append(
                f"{audit.engine} was audited on source rows alone. Give --target to audit it on shifted ones."
            )

    source_rows = intake.tables["source"].usable_rows
    could_use_more = any(findings.candidates[index].head.learns_in_parts for index in findings.stack.members)
    if could_use_more and run.budget.rows < source_rows:
        warnings.append(
            f"The budget bought {run.budget.rows:,} of the source's {source_rows:,} rows. A larger --budget would "
            "learn from more."
        )
    if "labeled" in intake.tables and intake.tables["labeled"].usable_rows > run.sample_sizes["labeled"]:
        used = run.sample_sizes["labeled"]
        warnings.append(f"A random {used:,} of the target's labels were used. Give so many to `dshift update`.")
    for modality in intake.modalities:
        warnings += modality.warnings(saved.unsupported_share)

    of_bad_columns = []
    for what, fault in list(saved.faults.items())[:MAX_BAD_COLUMN_WARNINGS]:
        if fault in LOSSES:
            of_bad_columns.append(
                f"In the target, {what}, and the model leans on that column. If it is not yet filled in when a "
                "prediction is needed, --ignore it. If the target is meant to be so, some --target-labeled would show "
                "what that costs."
            )
        elif saved.repairs:
            of_bad_columns.append(f"In the target, {what}.")
    of_bad_columns += [repair.what for repair in saved.repairs[:MAX_BAD_COLUMN_WARNINGS]]
    return [
        *dict.fromkeys(warnings),
        *findings.folds.notices,
        *of_bad_columns,
        *saved.decisions.notices,
        *run.reading_notices,
        *intake.notices,
    ]
