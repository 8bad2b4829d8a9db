"""The edges that addition needs, and how well it adds with those alone."""

from dataclasses import replace

import torch

from analyses.circuit import find_circuit
from analyses.studies.lab import Lab
from interp.data.batch import Batch
from interp.errors import InputError
from interp.report.scores import as_section
from interp.report.section import Section
from interp.report.views import Text
from interp.report.words import listed
from tasks.task import Split
from tasks.training.runs import Run

TARGET = 0.99
_ABLATION = (
    "Every edge outside the circuit carries its activation from an unrelated sum, and accuracy is that of the whole "
    "answer. The decoder is given the same digits so far in both runs, so what it takes from them alone needs no edge."
)


def circuit_section(lab: Lab, run: Run) -> Section:
    def with_unrelated_sums(split: Split) -> Batch:
        batch = run.task.data(split, lab.examples(500))
        return replace(batch, corrupt=torch.roll(batch.inputs, 1, 0))

    test = with_unrelated_sums("test")
    validation = with_unrelated_sums("validation")
    try:
        found = find_circuit(run.model, test, validation=validation, faithfulness=TARGET, exact=15)
    except InputError as error:
        return Section("The circuit", f"Seed {run.spec.seed} gives no result: {error}.")
    finding = f"Seed {run.spec.seed}. {found.finding} Its heads are {listed(sorted(found.circuit.heads))}."
    tables = {"circuit-edges": found.to_frame(), "faithfulness": found.tables["faithfulness"]}
    return as_section(found, title="The circuit", finding=finding, views=[Text(_ABLATION), *found.views], tables=tables)
