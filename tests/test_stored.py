"""What users stored with a released version still opens, whole. Add files to `stored/`; never make one again."""

import shutil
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


def test_an_unfinished_run_of_format_1_goes_on_as_it_would_have(tmp_path):
    """Stopped at step 20, with the moments of both optimizers. The losses are what the version that wrote it gave."""
    folder = shutil.copytree(STORED / "unfinished-1", tmp_path / "run")
    recipe = {"steps": 30, "pool": 2000, "optimizer": "muon", "warmup": 5, "eval_every": 10, "checkpoint_every": 20}
    history = tasks.train("max-list", out=folder, length=2, **recipe).history
    assert list(history.validation_loss) == pytest.approx([4.6155538, 4.0220772, 3.5554973, 3.2422045], abs=1e-4)


def test_a_circuit_of_format_1():
    assert Circuit.load(STORED / "circuit-1.json") == Circuit(["L0H0", "embed->logits"])
