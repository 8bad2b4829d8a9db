"""The proved accuracy of max-list models, beside what running them gives and what each costs."""

from time import perf_counter
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from analyses.studies.common import span, untrained
from analyses.studies.lab import Lab
from analyses.studies.max_list_proof import Certificate, certify
from analyses.studies.routes import logits_of, right
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, number
from interp.results.intervals import proportion_interval
from tasks.max_list import VALUES, MaxList
from tasks.training.evaluation import evaluate
from tasks.training.runs import Run, model_state

_EXHAUSTED = 4
_SAMPLED = 200_000
_LISTED = 10


def proof_section(lab: Lab, runs: list[Run]) -> Section:
    rows = []
    proofs = []
    for run in runs:
        began = perf_counter()
        proof = _certificate(run)
        proved = sum(proof.counts())
        row = {"length": _width(run), "seed": run.spec.seed, "certified": proved / proof.lists}
        row |= {"lists not covered": proof.lists - proved, "proof, s": perf_counter() - began}
        control = sum(_certificate(untrained(run)).counts()) / proof.lists
        rows.append(row | _by_running(lab, run) | {"certified, untrained": control})
        proofs.append(proof)
    table = pd.DataFrame(rows)
    sentences = [_sentence(own) for _, own in table.groupby("length")]
    weakest = int(table.certified.argmin())
    which = f"Of length {table.length[weakest]}, seed {table.seed[weakest]}, which has the lowest bound."
    gaps, examples = _uncovered(runs[weakest], proofs[weakest], lab.examples(_SAMPLED))
    about = (
        "Certified is a proved lower bound on the share of all lists that the model answers rightly, in float32 too. "
        f"Accuracy is over all lists up to length {_EXHAUSTED}; beyond, over a uniform sample, with a 95% interval."
    )
    views: list[View] = [
        Table("The bound beside the accuracy", table, about),
        figures.lines("Lists that the proof does not cover", gaps, x="maximum", y="share not covered", caption=which),
        Table(
            "Some of those lists", examples, f"{which} From random lists. One that is not covered may still be right."
        ),
    ]
    summary = {"certified": float(table.certified.min())}
    tables = {"certified": table, "not-covered": gaps}
    return Section("A proof from the weights", " ".join(sentences), views, summary=summary, tables=tables)


def _width(run: Run) -> int:
    return cast(MaxList, run.task).width


def _certificate(run: Run) -> Certificate:
    return certify(run.spec.config, model_state(run, torch.device("cpu")).tensors(), _width(run))


def _uniform(run: Run, count: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(VALUES, size=(count, _width(run))))


def _right(run: Run, lists: torch.Tensor) -> torch.Tensor:
    batch = run.task.batch(lists.numpy())
    return right(logits_of(run, batch), batch).bool()


def _by_running(lab: Lab, run: Run) -> dict[str, Any]:
    began = perf_counter()
    if _width(run) <= (2 if lab.quick else _EXHAUSTED):
        found = evaluate(run, exhaustive=True, length=_width(run), device=lab.device)
        count = found.examples
        hits = count - found.wrong
        low = high = np.nan
    else:
        count = lab.examples(_SAMPLED)
        hits = int(_right(run, _uniform(run, count)).sum())
        low, high = proportion_interval(hits, count)
    return {
        "accuracy": hits / count,
        "low": low,
        "high": high,
        "lists run": count,
        "running, s": perf_counter() - began,
    }


def _rounded_down(share: float) -> str:
    return f"{int(share * 10**6) / 10**4:.7g}%"


def _sentence(rows: pd.DataFrame) -> str:
    length = rows.length.iloc[0]
    lists_run = rows["lists run"].iloc[0]
    which = "them all" if lists_run == VALUES ** int(length) else f"{lists_run:,} random ones"
    seconds = [span(rows[column], lambda value: number(value, 2)) for column in ("proof, s", "running, s")]
    return (
        f"Over {counted(len(rows), 'seed')}, at least {span(rows.certified, _rounded_down)} of all {VALUES}^{length} "
        f"lists of length {length} are proved right, in {seconds[0]} s. Running "
        f"{which} takes {seconds[1]} s, and gives "
        f"{span(rows.accuracy, _rounded_down)}."
    )


def _uncovered(run: Run, proof: Certificate, sampled: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Counted exactly for each maximum; and some examples."""
    totals = [(maximum + 1) ** _width(run) - maximum ** _width(run) for maximum in range(VALUES)]
    missing = [total - proved for total, proved in zip(totals, proof.counts(), strict=True)]
    gaps = pd.DataFrame({"maximum": range(VALUES), "lists": totals, "not covered": missing})
    lists = _uniform(run, sampled)
    lists = lists[~proof.covers(lists)][:_LISTED]
    outcomes = _right(run, lists).tolist() if len(lists) else []
    examples = pd.DataFrame({"list": [run.task.show(row) for row in lists.tolist()], "answered rightly": outcomes})
    return gaps.assign(**{"share not covered": gaps["not covered"] / gaps.lists}), examples
