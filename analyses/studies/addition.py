"""Three-digit addition: which heads each digit and each kind of carry needs, their roles, and how many can go."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from analyses.ablate import ablate_heads
from analyses.common.ablation import Ablation
from analyses.common.evaluator import Evaluator
from analyses.pruning import prune_heads
from analyses.studies.addition_attention import attention_section, by_carry_class
from analyses.studies.addition_carry import Carries, carry_section
from analyses.studies.addition_circuit import DIGITS, circuit_section
from analyses.studies.addition_roles import Roles, roles_section
from analyses.studies.claims import Support, claims_section
from analyses.studies.common import accuracy_section, analysis_section, span
from analyses.studies.lab import Lab
from analyses.studies.phrases import leader, points
from analyses.studies.routes import heads_of
from analyses.studies.samples import exceeds
from interp.data.batch import Batch
from interp.report import figures
from interp.report.findings import named
from interp.report.section import Section
from interp.report.views import Figure, Table
from interp.report.words import counted, percent
from interp.results.effects import Effects
from tasks.addition import CARRY_CLASSES
from tasks.training.runs import Run

WHOLE = "whole answer"
NOTHING = "nothing"
_JUDGED_ALONE = 5000
"""Sums enough to show that a head which loses a few of them costs under 1%."""


def study(lab: Lab) -> list[Section]:
    runs = {seed: lab.train("addition", seed) for seed in lab.seeds}
    run = runs[lab.seeds[0]]
    test = run.task.data("test", lab.examples(1000))
    each_class = lab.examples(800) // len(CARRY_CLASSES)
    balanced, classes = by_carry_class(run, "test", each_class)
    carries = Carries.of(lab, list(runs.values()))
    roles = {seed: Roles.of(lab, each) for seed, each in runs.items()}

    def evidence(each: Run) -> Support:
        return carries.evidence(each) | roles[each.spec.seed].evidence(trained=each.step > 0)

    return [
        accuracy_section(lab, runs, 50_000),
        claims_section(runs.values(), evidence),
        carry_section(carries),
        analysis_section("Each head ablated", "heads", run, lambda: ablate_heads(run.model, test)),
        _by_digit_and_carry(run, balanced, classes, test),
        roles_section(lab, run, roles[run.spec.seed]),
        attention_section(run, each_class),
        _pruning(lab, runs),
        circuit_section(lab, run, roles[run.spec.seed]),
    ]


def _by_digit_and_carry(run: Run, batch: Batch, classes: np.ndarray, reference: Batch) -> Section:
    hits = _hits_under_ablation(run, batch, reference)
    names = list(map(str, heads_of(run)))
    drops = {digit: Effects.of(own[0] - own[1:], names, of_accuracy=True) for digit, own in hits.items()}
    by_digit = pd.DataFrame({digit: drops[digit].mean for digit in DIGITS}, names)
    by_carry = pd.DataFrame({carry: drops[WHOLE].among(classes == carry).mean for carry in CARRY_CLASSES}, names)
    table = _accuracy_table([NOTHING, *names], hits, classes)
    looked_at = len(DIGITS) * len(names)
    costliest = "; ".join(f"for the {digit}, {leader(drops[digit], points, looked_at)}" for digit in DIGITS)
    finding = f"Seed {run.spec.seed}. The costliest head to ablate is, {costliest}. {cascades(drops[WHOLE], classes)}"
    about = (
        f"Mean ablation, with answers generated freely, on {len(batch):,} test sums in which the four carry classes "
        "are equally common. Cascade 1 and 2 carry through one and two columns that sum to 9."
    )
    views = [
        _drop_map("By output digit", by_digit, "digit", about),
        _drop_map("By carry class", by_carry, "carry class", "The drop in whole-answer accuracy."),
        Table("Accuracy by digit and carry class", table),
    ]
    return Section("By digit and carry", finding, views, tables={"digits-and-carries": table})


def _hits_under_ablation(run: Run, batch: Batch, reference: Batch) -> dict[str, np.ndarray]:
    """For each digit, and for the whole answer, `[ablation, sum]`: first with nothing ablated, and then each head.

    Digits are generated freely: a forced digit would tell the model what was carried.
    """
    heads = heads_of(run)
    ablation = Ablation.prepare(Evaluator.of(run.model, batch, None, "auto", 0), heads, "mean", reference=reference)
    outputs = [ablation.outputs([]), *(ablation.outputs([head]) for head in heads)]
    matches = np.array([(output == batch.answers).numpy() for output in outputs], dtype=float)
    return {digit: matches[:, :, place] for place, digit in enumerate(DIGITS)} | {WHOLE: matches.min(2)}


def _accuracy_table(ablated: list[str], hits: Mapping[str, np.ndarray], classes: np.ndarray) -> pd.DataFrame:
    tables = []
    for digit, carry in product(hits, CARRY_CLASSES):
        own = hits[digit][:, classes == carry]
        shares = Effects.of(own, ablated, of_share=True).table
        tables.append(shares.assign(digit=digit, carry=carry, examples=own.shape[1]))
    table = pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
    table = table.rename(columns={"component": "ablated", "effect": "accuracy"})
    return table[["ablated", "digit", "carry", "examples", "accuracy", "low", "high"]]


def cascades(drops: Effects, classes: np.ndarray) -> str:
    """Which heads a cascade needs more than a sum with no carry does."""
    cascading = drops.among(np.isin(classes, CARRY_CLASSES[2:]))
    plain = drops.among(classes == CARRY_CLASSES[0])
    rows = cascading.means().assign(plain=plain.mean, extra=cascading.mean - plain.mean)
    rows = rows[exceeds(cascading, plain)].sort_values("extra", ascending=False)
    if rows.empty:
        return "No head is shown to cost more on cascades than on sums with no carry."
    heads = named(rows, lambda row: f"{row.component} ({points(row.effect)} against {points(row.plain)})", 2)
    return f"Ablation costs more on cascades than on sums with no carry for {heads}."


def _drop_map(title: str, drops: pd.DataFrame, across: str, caption: str) -> Figure:
    return figures.heatmap(
        title,
        drops,
        x=list(drops.columns),
        y=list(drops.index),
        x_title=across,
        y_title="head ablated",
        value_title="drop in accuracy",
        limit=1,
        caption=caption,
    )


def _pruning(lab: Lab, runs: Mapping[int, Run]) -> Section:
    rows = []
    curves = []
    views = []
    for seed, run in runs.items():
        test, validation = (run.task.data(split, lab.examples(1000)) for split in ("test", "validation"))
        pruned = prune_heads(run.model, test, validation=validation)
        alone = ablate_heads(run.model, run.task.data("validation", lab.examples(_JUDGED_ALONE)))
        curve = pruned.to_frame()
        gone = pruned.summary["removable"]
        spare = alone.to_frame().query("`class` == 'redundant'").component.tolist()
        rows.append(
            {
                "seed": seed,
                "baseline": pruned.baseline,
                "removable together": len(gone),
                "accuracy without them": _accuracy_without(run, gone, test, validation),
                "redundant alone": len(spare),
                "accuracy without those": _accuracy_without(run, spare, test, validation),
                "removable heads": " ".join(gone),
            }
        )
        curves.append(curve.assign(seed=seed))
        figure = next(view for view in pruned.views if isinstance(view, Figure))
        views.append(replace(figure, title=f"Pruning seed {seed}"))
    table = pd.DataFrame(rows)
    finding = (
        f"Over {counted(len(table), 'seed')}, pruning on validation sums removes {span(table['removable together'])} "
        f"of {len(curves[0])} heads together. Test accuracy is {span(table.baseline, percent)} with every head, and "
        f"{span(table['accuracy without them'], percent)} without those. Judged alone, "
        f"{span(table['redundant alone'])} are shown to be redundant; without all of those at once, test accuracy is "
        f"{span(table['accuracy without those'], percent)}."
    )
    caption = "Heads are chosen, and their means taken, on validation sums. Accuracies are on test sums."
    tables = {"removable": table, "pruning": pd.concat(curves)}
    return Section("Joint pruning", finding, [Table("Heads that can go", table, caption), *views], tables=tables)


def _accuracy_without(run: Run, names: list[str], test: Batch, reference: Batch) -> float:
    evaluator = Evaluator.of(run.model, test, None, "auto", 0)
    gone = [head for head in heads_of(run) if str(head) in names]
    ablation = Ablation.prepare(evaluator, heads_of(run), "mean", reference=reference)
    measured = ablation.measure([gone] if gone else [], [evaluator.metric])
    return float((measured.edited if gone else measured.clean).mean())
