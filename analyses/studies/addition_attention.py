"""How far each head of an addition model attends differently when a sum has a carry."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from analyses.common.attention_panels import example_panels
from analyses.common.evaluator import Evaluator
from analyses.studies.phrases import leader
from analyses.studies.routes import heads_of, patterns_of
from interp.data.batch import Batch
from interp.models.sites import Component
from interp.report import figures
from interp.report.maps import STACK_NAMES
from interp.report.section import Section
from interp.report.views import Attention, Table, View
from interp.report.words import listed, percent
from interp.results.effects import Effects
from tasks.addition import CARRY_CLASSES
from tasks.task import Split
from tasks.training.runs import Run

SUMS = dict(zip(CARRY_CLASSES, ["123+456", "127+436", "157+246", "357+646"], strict=True))
"""One of each carry class, whose attention is drawn."""

Changes = Float[Tensor, "pair query key"]
"""A head's pattern on a sum with a carry, less that on a sum with none."""


def by_carry_class(run: Run, split: Split, each: int) -> tuple[Batch, np.ndarray]:
    """As many sums of each carry class, and their classes. Under one sum in 200 carries through two columns."""
    pool = run.task.data(split, 300 * each)
    classes = run.task.slices(pool.inputs.numpy())["carry"]
    found = [np.flatnonzero(classes == name) for name in CARRY_CLASSES]
    count = min(each, *map(len, found))
    rows = np.concatenate([own[:count] for own in found])
    return pool[rows], classes[rows]


def attention_moved(test: Changes, validation: Changes) -> Float[Tensor, " pair"]:
    """The attention that moves to the keys which gain it on validation sums, as a mean over queries.

    The distance between two mean patterns would count their noise as movement.
    """
    gaining = validation.mean(0) > 0
    return (test * gaining).sum(2).mean(1)


def attention_section(run: Run, each: int) -> Section:
    test = _changes(run, "test", each)
    validation = _changes(run, "validation", each)
    values = [attention_moved(test[key], validation[key]).numpy() for key in test]
    moved = Effects.of(values, [f"{head} on {carry}" for head, carry in test])
    labels = [(str(head), STACK_NAMES[head.site.stack], carry) for head, carry in test]
    table = pd.DataFrame(labels, columns=["component", "stack", "carry"])
    table[["attention moved", "low", "high"]] = moved.table[["effect", "low", "high"]]
    largest = "; ".join(
        f"in the {stack}, {leader(moved.take(rows.index), percent, len(table))}"
        for stack, rows in table.groupby("stack", sort=False)
    )
    finding = f"Seed {run.spec.seed}. Beside sums with no carry, the largest shift of attention is, {largest}."
    caption = (
        "The share of attention that moves between sums with no carry and a carry class, averaged over queries. "
        "Validation sums say which keys gain, and test sums how much. The classes also differ in their digits, so a "
        "head can move without computing a carry."
    )
    views: list[View] = [
        _patterns(run),
        figures.bars("Attention that moves", table, x="component", y="attention moved", by="carry", caption=caption),
        Table("How far each head's attention moves", table.sort_values("attention moved", ascending=False)),
    ]
    return Section("Attention with and without carries", finding, views, tables={"attention-moved": table})


def _changes(run: Run, split: Split, each: int) -> dict[tuple[Component, str], Changes]:
    batch, classes = by_carry_class(run, split, each)
    patterns = patterns_of(run, batch)
    changes = {}
    for head in heads_of(run):
        own = patterns[head.site][:, :, head.head]
        for carry in CARRY_CLASSES[1:]:
            changes[head, carry] = own[classes == carry] - own[classes == CARRY_CLASSES[0]]
    return changes


def _patterns(run: Run) -> Attention:
    groups: dict[str, list[Component]] = {}
    for head in heads_of(run):
        groups.setdefault(f"{STACK_NAMES[head.site.stack]} layer {head.site.layer}", []).append(head)
    examples = run.task.batch(np.array([run.task.encode(text) for text in SUMS.values()]))
    panels = example_panels(Evaluator.of(run.model, examples, None, "auto", 0).backend, examples, groups)
    about = (
        f"The sums' carry classes are, in order, {listed(SUMS)}. In cross-attention, a query is labelled with the "
        "digit that it predicts."
    )
    return Attention("Patterns", panels, about)
