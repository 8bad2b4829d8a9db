"""Whether a list is sorted: trained on 8 to 16 values and tested on up to 256, under six kinds of position."""

from collections.abc import Mapping
from typing import Any, cast, get_args

import pandas as pd

from analyses.studies.claims import claims_section
from analyses.studies.common import behaviour, for_testing, tally, training_curves
from analyses.studies.is_sorted_positions import attention_section, embeddings_section, order_evidence
from analyses.studies.lab import Lab
from analyses.studies.phrases import would_settle
from analyses.studies.routes import logits_of
from analyses.studies.samples import from_counts
from interp.models.tokens import unpadded
from interp.report import figures
from interp.report.findings import agreeing
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, listed, percent
from interp.results import verdicts
from tasks.is_sorted import TRAINED, VERDICTS, IsSorted, Positions
from tasks.registry import configure
from tasks.training.evaluation import evaluate
from tasks.training.runs import Run

LENGTHS = (8, 16, 32, 64, 128, 256)
NEGATIVES = ("shuffled", "one-swap")
FAILURE_LENGTH = 64
HOLDS = 0.95
"""A scheme holds at a length if every seed is shown to be this accurate there."""
_DRAWN = 200
_JUDGED = 1000
"""Lists for a point of a curve, and for a verdict: even 200 right answers are too few for one."""

Runs = Mapping[tuple[str, int], Run]
"""By scheme and seed."""


def study(lab: Lab) -> list[Section]:
    lab, tested = for_testing(lab, "length", "negatives")
    asked = cast(IsSorted, configure("is-sorted", {**lab.settings, **tested})[0])
    schemes = [asked.positions] if "positions" in lab.settings else get_args(Positions)
    lengths = [16, 64] if lab.quick else list(LENGTHS)
    if asked.length:
        lengths = sorted({TRAINED[-1], asked.length})
    negatives: list[str] = [asked.negatives] if "negatives" in tested else list(NEGATIVES)
    runs = {(scheme, seed): lab.train("is-sorted", seed, positions=scheme) for scheme in schemes for seed in lab.seeds}
    first = {scheme: runs[scheme, lab.seeds[0]] for scheme in schemes}
    sections = [
        _extrapolation(lab, runs, lengths, negatives),
        claims_section(runs.values(), lambda run: order_evidence(run, lab.examples(400))),
        _training(lab, first),
        _failures(lab, first, negatives),
    ]
    if "learned" in first:
        sections.append(embeddings_section(first["learned"]))
    sections.append(attention_section(first, lengths, lab.examples(40)))
    return sections


def _accuracies(
    lab: Lab, runs: Runs, lengths: list[int], negatives: list[str], examples: int
) -> tuple[pd.DataFrame, list[str]]:
    """Also each scheme's warnings about its longest lists."""
    rows = []
    warnings = {}
    for (scheme, seed), run in runs.items():
        for kind in negatives:
            for length in lengths:
                found = evaluate(run, examples=lab.examples(examples), device=lab.device, length=length, negatives=kind)
                rows.append({"positions": scheme, "negatives": kind, "length": length, "seed": seed, **tally(found)})
                warnings[scheme] = found.warnings
    return pd.DataFrame(rows), [warning for found in warnings.values() for warning in found]


def _extrapolation(lab: Lab, runs: Runs, lengths: list[int], negatives: list[str]) -> Section:
    table, warnings = _accuracies(lab, runs, lengths, negatives, _DRAWN)
    judged, _ = _accuracies(lab, runs, sorted({TRAINED[-1], lengths[-1]}), negatives, _JUDGED)
    keys = ["negatives", "positions", "length"]
    cells = table.groupby(keys, sort=False).accuracy.agg(accuracy="mean", low="min", high="max").reset_index()
    band = f"The mean of {counted(len(lab.seeds), 'seed')}, in a band from the lowest to the highest."
    views: list[View] = [
        figures.lines(f"On {kind} negatives", own, x="length", y="accuracy", by="positions", log_x=True, caption=band)
        for kind, own in cells.groupby("negatives", sort=False)
    ]
    wide = cells.pivot(index=["negatives", "positions"], columns="length", values="accuracy").reset_index()
    caption = f"Training lists have {TRAINED[0]} to {TRAINED[-1]} values. Half of the test lists are sorted."
    views += [
        Table("Mean accuracy by length", wide, caption),
        Table("Every seed", table),
        Table("The larger samples behind the finding", judged),
    ]
    tables = {"accuracy": table, "judged": judged}
    return Section("Accuracy against length", where_schemes_hold(judged), views, warnings, tables=tables)


def where_schemes_hold(table: pd.DataFrame) -> str:
    sentences = [f"A scheme holds if every seed is over {HOLDS:.0%} accurate."]
    for (kind, length), rows in table.groupby(["negatives", "length"], sort=False):
        sentences.append(f"At length {length} with {kind} negatives, {_holding(rows, len(table))}.")
    return " ".join(sentences)


def _holding(rows: pd.DataFrame, looked_at: int) -> str:
    accuracy = from_counts(rows.examples - rows.wrong, rows.examples)
    shown = verdicts.judge(accuracy, looked_at)
    schemes = rows.assign(above=shown.above(HOLDS), below=shown.below(HOLDS)).groupby("positions", sort=False)
    holds = schemes.above.all()
    fails = schemes.below.any()
    unclear = ~holds & ~fails
    if fails.all():
        return "no scheme holds"
    clauses = []
    if holds.any():
        clauses.append(f"{_schemes(holds)} {agreeing(holds[holds], 'holds', 'hold')}")
    if fails.any():
        clauses.append(f"{_schemes(fails)} {agreeing(fails[fails], 'fails', 'fail')}")
    if unclear.any():
        open_rows = accuracy.take(rows.positions.map(unclear).to_numpy())
        needed = verdicts.examples_needed(open_rows, lambda shown: shown.apart_from(HOLDS), looked_at)
        clauses.append(f"{_schemes(unclear)} {agreeing(unclear[unclear], 'is', 'are')} unclear{would_settle(needed)}")
    return "; ".join(clauses)


def _schemes(chosen: pd.Series) -> str:
    return listed(f"“{name}”" for name in chosen.index[chosen])


def _training(lab: Lab, runs: Mapping[str, Run]) -> Section:
    found = {scheme: evaluate(run, examples=lab.examples(2000), device=lab.device) for scheme, run in runs.items()}
    best = max(found, key=lambda scheme: found[scheme].accuracy)
    finding = (
        f"On lists of {TRAINED[0]} to {TRAINED[-1]} values with shuffled negatives, the test accuracy of seed "
        f"{lab.seeds[0]} is {listed(f'{percent(each.accuracy)} for “{scheme}”' for scheme, each in found.items())}. "
        f"The predictions and errors shown are those of “{best}”."
    )
    views = [*training_curves(runs), *behaviour(runs[best], found[best])]
    return Section("At the trained lengths", finding, views, tables={"errors": found[best].errors})


def _failures(lab: Lab, runs: Mapping[str, Run], negatives: list[str]) -> Section:
    table = pd.DataFrame(
        {"positions": scheme, "negatives": kind, **row}
        for scheme, run in runs.items()
        for kind in negatives
        for row in _verdicts(run, kind, lab.examples(200))
    )
    wrong = table[table.output != table.answer]
    schemes = table.assign(
        wrong=table.output != table.answer,
        said=table.output == VERDICTS[1],
        sure=table.confidence.where(table.output != table.answer),
    ).groupby("positions", sort=False)
    overview = pd.DataFrame(
        {
            "examples": schemes.size(),
            "wrong": schemes.wrong.sum(),
            "share called sorted": schemes.said.mean(),
            "confidence when wrong": schemes.sure.mean(),
        }
    )
    clauses = []
    for scheme, count, missed, _, confidence in overview.itertuples():
        clause = f"“{scheme}” is wrong on {percent(missed / count)}"
        if missed:
            clause += f", with mean confidence {percent(confidence)}"
        clauses.append(clause)
    finding = (
        f"For seed {lab.seeds[0]}, on {listed(negatives)} negatives and as many sorted lists, {'; '.join(clauses)}."
    )
    surest = wrong.sort_values("confidence", ascending=False, kind="stable").groupby("positions").head(4)
    caption = "Confidence is the probability that the model gives its own verdict, so it is at least one half."
    views = [Table("Verdicts", overview.reset_index(), caption), Table("Each scheme's surest mistakes", surest)]
    return Section(f"Failures at length {FAILURE_LENGTH}", finding, views, tables={"failures": wrong})


def _verdicts(run: Run, negatives: str, examples: int) -> list[dict[str, Any]]:
    task = run.task_with(length=FAILURE_LENGTH, negatives=negatives)
    batch = task.data("test", examples)
    confidences, outputs = logits_of(run, batch)[:, 0].double().softmax(1).max(1)
    return [
        {
            "answer": VERDICTS[answer],
            "output": VERDICTS[verdict],
            "confidence": float(sure),
            "input": task.show(unpadded(row)),
        }
        for row, answer, verdict, sure in zip(batch.inputs, batch.answers[:, 0], outputs, confidences, strict=True)
    ]
