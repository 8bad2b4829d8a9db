"""The edges that addition needs, how well it adds with those alone, and what each of their heads does."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.circuit import find_circuit
from analyses.studies.addition_roles import ALIGNMENT, DETECTION, OPERATOR, PROPAGATION, Roles
from analyses.studies.lab import Lab
from analyses.studies.routes import FOLLOWS
from analyses.studies.samples import stacked
from interp.data.batch import Batch
from interp.errors import InputError
from interp.measure.edges import EdgePatcher
from interp.measure.metrics import Metric
from interp.models.graph import ARROW, Graph
from interp.report.scores import CircuitScores, as_section
from interp.report.section import Section
from interp.report.views import Table, Text
from interp.report.words import listed, percent
from interp.results import verdicts
from interp.results.circuit import to_mask
from interp.results.effects import Effects
from tasks.task import Split
from tasks.training.runs import Run, backend_for

TARGET = 0.95
DIGITS = ("thousands", "hundreds", "tens", "units")
_MASK_STEPS = 400
_ABLATION = (
    "Every edge outside the circuit carries its activation from an unrelated sum, and accuracy is that of the whole "
    "answer. The decoder is given the same digits so far in both runs, so what it takes from them alone needs no edge."
)
_HEADS = (
    "Each head is taken out of the circuit in turn. The digits' columns hold the accuracy that the circuit then loses, "
    "with the earlier digits given. Off by one is the share of the wrong digits that are one too high or too low, as "
    "after a wrong carry; guessing would give 2 in 9. The thousands are left out of it, being 0 or 1."
)
_PLACES = {
    ALIGNMENT: "its own column",
    OPERATOR: "the plus sign",
    DETECTION: "the next column to the right",
    PROPAGATION: "the column where a cascade begins",
}


def circuit_section(lab: Lab, run: Run, roles: Roles) -> Section:
    def with_unrelated_sums(split: Split) -> Batch:
        batch = run.task.data(split, lab.examples(500))
        return replace(batch, corrupt=torch.roll(batch.inputs, 1, 0))

    test = with_unrelated_sums("test")
    try:
        found = find_circuit(
            run.model,
            test,
            validation=with_unrelated_sums("validation"),
            method="mask",
            faithfulness=TARGET,
            mask_steps=2 if lab.quick else _MASK_STEPS,
            exact=15,
            removal_pairs=0 if lab.quick else 200,
        )
    except InputError as error:
        return Section("The circuit", f"Seed {run.spec.seed} gives no result: {error}.")
    heads = _heads(run, test, found, roles)
    finding = f"Seed {run.spec.seed}. {found.finding} Its heads are {listed(heads.component)}."
    diagram, *rest = found.views
    views = [Text(_ABLATION), diagram, Table("What each of its heads does", heads, _HEADS), *rest]
    tables = {"circuit-edges": found.to_frame(), "circuit-heads": heads, "faithfulness": found.tables["faithfulness"]}
    return as_section(found, title="The circuit", finding=finding, views=views, tables=tables)


def _heads(run: Run, test: Batch, found: CircuitScores, roles: Roles) -> pd.DataFrame:
    graph = Graph(run.spec.config)
    heads = [name for name in graph.senders if name in found.circuit.heads]
    table = pd.DataFrame({"component": heads})
    if not heads:
        return table
    whole = to_mask(found.circuit, graph)
    masks = [whole, *(whole & torch.tensor([name != head for name in graph.senders]) for head in heads)]
    metrics = [Metric(digit, partial(_distance, place)) for place, digit in enumerate(DIGITS)]
    patcher = EdgePatcher(backend_for(run, test, torch.device("cpu")), graph, test, metrics)
    distances = patcher.measure(masks, "Removing each head").numpy()

    right = (distances == 0).astype(float)
    losses = [Effects.of(own[0] - own[1:], heads, of_accuracy=True) for own in right]
    is_shown = np.array([verdicts.judge(each, len(DIGITS) * len(heads)).above() for each in losses])
    lower_digits = distances[1:, 1:]
    off_by_one = (lower_digits == 1).sum((0, 2)) / np.maximum((lower_digits > 0).sum((0, 2)), 1)

    attention = _attention(roles)
    table["attends to"] = [attention.get(head, "") for head in heads]
    table["needed for"] = [listed(np.array(DIGITS)[shown]) for shown in is_shown.T]
    table["off by one"] = np.where(is_shown[1:].any(0), off_by_one, np.nan)
    for digit, each in zip(DIGITS, losses, strict=True):
        table[digit] = each.mean
    ends = [edge.split(ARROW) for edge in found.circuit]
    table["reads"] = [_sources(head, ends) for head in heads]
    table["feeds"] = [", ".join(reader for sender, reader in ends if sender == head) for head in heads]
    return table


def _distance(place: int, logits: Tensor, batch: Batch, clean: Tensor) -> Tensor:
    """How far the predicted digit is from the right one, round the clock of ten."""
    predicted = logits[:, place, :10].argmax(1)
    ahead = (predicted - batch.answers[:, place].to(logits.device)) % 10
    return torch.minimum(ahead, 10 - ahead).float()


def _attention(roles: Roles) -> dict[str, str]:
    """For each head that reads the sum, the places that are shown to get more than an even share."""
    places: dict[str, list[str]] = {}
    for role, place in _PLACES.items():
        scores = [score for score in roles.scores if score.role == role]
        excess = stacked([score.excess for score in scores])
        shares = np.concatenate([score.values.mean for score in scores])
        follows = verdicts.judge(excess, len(_PLACES) * len(shares)).above(FOLLOWS)
        for head, share, shown in zip(excess.rows.component, shares, follows, strict=True):
            places.setdefault(head, [])
            if shown:
                places[head].append(f"{place} ({percent(share)})")
    return {head: listed(own) if own else "no one place" for head, own in places.items()}


def _sources(head: str, ends: list[list[str]]) -> str:
    by_kind = {kind: [sender for sender, reader in ends if reader == f"{head}.{kind}"] for kind in "qkv"}
    return "; ".join(f"{kind}: {', '.join(senders)}" for kind, senders in by_kind.items() if senders)
