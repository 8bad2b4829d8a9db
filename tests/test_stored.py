"""What users stored with a released version still opens, whole. Add files to `stored/`; never make one again."""

from pathlib import Path

import pytest

import tasks
from analyses.ablate import ablate_heads
from analyses.circuit import Circuit

STORED = Path(__file__).parent / "stored"


@pytest.mark.lens
def test_a_run_of_format_1():
    run = tasks.load(STORED / "run-1")
    assert (run.steps, len(run.history), run.task.length) == ([200, 300], 6, 2)
    assert [tasks.evaluate(each, exhaustive=True).wrong for each in (run.at(200), run)] == [31, 4]
    heads = ablate_heads(run.model, run.task.data("test"), executor="hooks")
    assert (heads.summary["examples"], heads.baseline) == (420, pytest.approx(1 - 2 / 420))


def test_a_circuit_of_format_1():
    assert Circuit.load(STORED / "circuit-1.json") == Circuit(["L0H0", "embed->logits"])
