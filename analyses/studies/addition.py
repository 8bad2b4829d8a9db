"""Three-digit addition: which heads each digit and each kind of carry needs, their roles, and how many can go."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from analyses.ablate import ablate_heads
from analyses.ablation import Ablation
from analyses.classes import REDUNDANT
from analyses.evaluator import Evaluator
from analyses.pruning import prune_heads
from analyses.studies.addition_carry import Carries, carry_section
from analyses.studies.addition_circuit import circuit_section
from analyses.studies.addition_roles import role_evidence, roles_section
from analyses.studies.claims import claims_section
from analyses.studies.common import accuracy_section, analysis_section, span
from analyses.studies.lab import Lab
from analyses.studies.routes import heads_of, patterns_of
from interp.data.batch import Batch
from interp.models.sites import Component
from interp.report import figures
from interp.report.maps import STACK_NAMES
from interp.report.panels import example_panels
from interp.report.views import Attention, Figure, Section, Table, View
from interp.report.words import counted, listed, number, percent
from interp.results.intervals import proportion_interval
from tasks.addition import CARRY_CLASSES
from tasks.training.runs import Run

DIGITS = ("thousands", "hundreds", "tens", "units")
WHOLE, NOTHING = "whole answer", "nothing"
SUMS = dict(zip(CARRY_CLASSES, ["123+456", "127+436", "157+246", "357+646"], strict=True))
"""One of each carry class, whose attention is drawn."""


def study(lab: Lab) -> list[Section]:
    runs = {seed: lab.train("addition", seed) for seed in lab.seeds}
    run = runs[lab.seeds[0]]
    test, (balanced, classes) = run.task.data("test", lab.examples(1000)), _balanced(run, lab.examples(800) // 4)
    carries = Carries.of(lab, list(runs.values()))
    return [
        accuracy_section(lab, runs, 50_000),
        claims_section(runs.values(), lambda each: carries.evidence(each) | role_evidence(lab, each)),
        carry_section(carries),
        analysis_section("Each head ablated", "heads", run, lambda: ablate_heads(run.model, test)),
        _by_digit_and_carry(run, balanced, classes, test),
        roles_section(lab, run),
        _attention(run, balanced, classes),
        _pruning(lab, runs),
        circuit_section(lab, run),
    ]


def _balanced(run: Run, each: int) -> tuple[Batch, np.ndarray]:
    """Test sums, as many of each carry class, and their classes. Under one sum in 200 carries through two columns."""
    pool = run.task.data("test", 300 * each)
    classes = run.task.slices(pool.inputs.numpy())["carry"]
    rows = np.concatenate([np.flatnonzero(classes == name)[:each] for name in CARRY_CLASSES])
    return pool[rows], classes[rows]


def _by_digit_and_carry(run: Run, batch: Batch, classes: np.ndarray, reference: Batch) -> Section:
    """Digits are generated freely: a forced digit would tell the model what was carried."""
    heads, rows = heads_of(run), []
    ablation = Ablation.prepare(Evaluator.of(run.model, batch, None, "auto", 0), heads, "mean", reference=reference)
    for parts in [heads[:0], *([head] for head in heads)]:
        name, matches = str(parts[0]) if parts else NOTHING, (ablation.outputs(parts) == batch.answers).numpy()
        for digit, column in zip([*DIGITS, WHOLE], np.column_stack([matches, matches.all(1)]).T, strict=True):
            for carry in CARRY_CLASSES:
                hits = column[classes == carry]
                rows.append((name, digit, carry, len(hits), hits.mean(), *proportion_interval(hits.sum(), len(hits))))
    table = pd.DataFrame(rows, columns=["ablated", "digit", "carry", "examples", "accuracy", "low", "high"])
    grid = table.pivot(index="ablated", columns=["digit", "carry"], values="accuracy")
    drops = (grid.loc[NOTHING] - grid).loc[list(map(str, heads))]
    by_digit, by_carry = pd.DataFrame({digit: drops[digit].mean(axis=1) for digit in DIGITS}), drops[WHOLE]
    extra = by_carry[list(CARRY_CLASSES[2:])].mean(axis=1) - by_carry[CARRY_CLASSES[0]]

    finding = f"For seed {run.spec.seed}, the costliest head to ablate is {_costliest(by_digit)}."
    if extra.max() > 0:
        head = extra.idxmax()
        finding += (
            f" Cascades depend most on {head}, beside sums with no carry: by carry class, ablating it costs "
            f"{listed(f'{_points(drop)} points ({carry})' for carry, drop in by_carry.loc[head].items())}."
        )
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


def _costliest(drops: pd.DataFrame) -> str:
    return listed(
        f"{column.idxmax()} for the {name} ({_points(column.max())} points)"
        if column.max() > 0
        else f"none for the {name}"
        for name, column in drops.items()
    )


def _points(share: float) -> str:
    return number(100 * share, 3)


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


def _attention(run: Run, batch: Batch, classes: np.ndarray) -> Section:
    patterns, rows = patterns_of(run, batch), []
    groups: dict[str, list[Component]] = {}
    for head in heads_of(run):
        groups.setdefault(f"{STACK_NAMES[head.site.stack]} layer {head.site.layer}", []).append(head)
        means = {carry: patterns[head.site][classes == carry][:, :, head.head].mean(0) for carry in CARRY_CLASSES}
        for carry in CARRY_CLASSES[1:]:
            moved = float((means[carry] - means[CARRY_CLASSES[0]]).abs().sum(1).mean() / 2)
            rows.append((str(head), STACK_NAMES[head.site.stack], carry, moved))
    table = pd.DataFrame(rows, columns=["component", "stack", "carry", "attention moved"])
    most = table.loc[table.groupby("stack", sort=False)["attention moved"].idxmax()]
    finding = (
        f"For seed {run.spec.seed}, the head whose attention differs most from that on sums with no carry is "
        + listed(
            f"{head} in the {stack} ({percent(moved)} of it moves on {carry})"
            for head, stack, carry, moved in most.itertuples(index=False)
        )
    )
    examples = run.task.batch(np.array([run.task.encode(text) for text in SUMS.values()]))
    panels = example_panels(Evaluator.of(run.model, examples, None, "auto", 0).backend, examples, groups)
    caption = (
        "The total variation between a head's mean pattern on one carry class and on sums with no carry, averaged over "
        "queries. The classes also differ in their digits, so a head can move without computing a carry."
    )
    about = (
        f"The sums' carry classes are, in order, {listed(SUMS)}. In cross-attention, a query is labelled with the "
        "digit that it predicts."
    )
    views: list[View] = [
        Attention("Patterns", panels, about),
        figures.bars("Attention that moves", table, x="component", y="attention moved", by="carry", caption=caption),
    ]
    views.append(Table("How far each head's attention moves", table.sort_values("attention moved", ascending=False)))
    return Section("Attention with and without carries", finding + ".", views, tables={"attention-moved": table})


def _pruning(lab: Lab, runs: Mapping[int, Run]) -> Section:
    rows, curves, views = [], [], []
    for seed, run in runs.items():
        test, validation = (run.task.data(split, lab.examples(1000)) for split in ("test", "validation"))
        pruned, alone = prune_heads(run.model, test, validation=validation), ablate_heads(run.model, validation)
        curve, gone = pruned.to_frame(), pruned.summary["removable"]
        spare = alone.to_frame().query("`class` == 'redundant'").component.tolist()
        rows.append(
            {
                "seed": seed,
                "baseline": pruned.baseline,
                "removable together": len(gone),
                "accuracy without them": curve.measured.iloc[len(gone) - 1] if gone else pruned.baseline,
                "redundant alone": len(spare),
                "accuracy without those": _accuracy_without(run, spare, test, validation),
                "removable heads": " ".join(gone),
            }
        )
        curves.append(curve.assign(seed=seed))
        views.append(replace(next(v for v in pruned.views if isinstance(v, Figure)), title=f"Pruning seed {seed}"))
    table = pd.DataFrame(rows)
    finding = (
        f"Over {counted(len(table), 'seed')}, {span(table['removable together'])} of {len(curves[0])} heads can go "
        f"together at a cost under {REDUNDANT:.0%} on validation data. Test accuracy is "
        f"{span(table.baseline, percent)} with every head, and {span(table['accuracy without them'], percent)} "
        "without those. Judged alone, "
        f"{span(table['redundant alone'])} are redundant; without all of those at once, test accuracy is "
        f"{span(table['accuracy without those'], percent)}."
    )
    caption = "Heads are chosen, and their means taken, on validation sums. Accuracies are on test sums."
    tables = {"removable": table, "pruning": pd.concat(curves)}
    return Section("Joint pruning", finding, [Table("Heads that can go", table, caption), *views], tables=tables)


def _accuracy_without(run: Run, names: list[str], test: Batch, reference: Batch) -> float:
    evaluator, gone = Evaluator.of(run.model, test, None, "auto", 0), [h for h in heads_of(run) if str(h) in names]
    ablation = Ablation.prepare(evaluator, heads_of(run), "mean", reference=reference)
    measured = ablation.measure([gone] if gone else [], [evaluator.metric])
    return float((measured.edited if gone else measured.clean).mean())
