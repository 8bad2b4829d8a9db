"""`headwise circuit`."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from analyses.circuit.compute import MIB_FILE, check_circuit, find_circuit
from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from interp.flags import Flag, passed_to
from interp.results.circuit import Circuit

_PAIRS_TO_TEST = 100
_PAIRS_OF_TASK = 500
"""As many again of the task's validation pairs choose the circuit."""
_PAIRS_OF_DATA_SET = 200
"""Half of them choose the circuit."""


def run(
    inputs: Inputs,
    given: Namespace,
    test: Annotated[
        Path | None, Flag("Measure this circuit, and search for none.", metavar="CIRCUIT.json", type=Path)
    ] = None,
) -> Results:
    if test:
        circuit = Circuit.load(test)
        data = inputs.data(pairs=True, examples=_PAIRS_TO_TEST)
        return {"scores": check_circuit(inputs.model, data, circuit, **passed_to(check_circuit, given))}
    data = inputs.data(pairs=True, examples=_PAIRS_OF_TASK if inputs.has_task else _PAIRS_OF_DATA_SET)
    validation = None if given.group else inputs.validation(pairs=True, examples=_PAIRS_OF_TASK)
    return {"scores": find_circuit(inputs.model, data, validation=validation, **passed_to(find_circuit, given))}


def outputs(given: Namespace) -> Outputs:
    files = [MIB_FILE] if given.mib else []
    if given.test:
        return Outputs(tables=["areas"], files=files)
    tables = ["edges", "nodes", "exact", "search", "faithfulness", "controls", "areas"]
    return Outputs(tables, files=["circuit.json", *files])


def unused(given: Namespace) -> Iterator[Unused]:
    if given.test:
        of_search = ["method", "faithfulness", "steps", "mask_steps", "exact", "removal_pairs"]
        yield Unused(of_search, "with --test, which searches for no circuit")
    if given.method != "mask":
        yield Unused(["mask_steps"], "without --method mask")
    if given.method == "eap":
        yield Unused(["steps"], "with --method eap")


COMMAND = Command(
    "Find the edges that do a task, and prove it by ablating all the others.", find_circuit, run, outputs, unused
)
