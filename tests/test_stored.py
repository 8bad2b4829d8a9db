"""What users stored with a released version still opens, whole. Add files to `stored/`; never make one again.

The stored reports have had their scripts and styles emptied, for size.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import command_lines
import pandas as pd
import pytest
import safetensors.torch
import wired_directions
from fragile import Fragile, contents

import interp
import tasks
from analyses.ablate import ablate_heads
from analyses.circuit import Circuit
from interp.results.arrays import without_places

STORED = Path(__file__).parent / "stored"
RESULTS = {
    (folder, kind): expected
    for folder in ("results-1", "results-2")
    for kind, expected in json.loads((STORED / folder / "expected.json").read_text()).items()
}
OWN = {"steps": 20, "checkpoint_every": 10}


def copied(name, folder):
    return shutil.copytree(STORED / name, folder, copy_function=shutil.copyfile)


def ablate_into(folder):
    return command_lines.command("ablate")([str(STORED / "run-1"), "--examples", "8", "--out", str(folder)])


@pytest.mark.lens
def test_a_run_of_format_1():
    run = tasks.load(STORED / "run-1")
    assert (run.steps, len(run.history), run.task.length) == ([200, 300], 6, 2)
    assert [tasks.evaluate(each, exhaustive=True).wrong for each in (run.at(200), run)] == [31, 4]
    heads = ablate_heads(run.model, run.task.data("test"), executor="hooks")
    assert (heads.summary["examples"], heads.baseline) == (420, pytest.approx(1 - 2 / 420))


def test_an_unfinished_run_from_a_planted_start_opens_but_is_not_finished(tmp_path):
    """Stopped at step 20."""
    folder = copied("unfinished-1", tmp_path / "run")
    before = contents(folder)
    recipe = {"steps": 30, "pool": 2000, "optimizer": "muon", "warmup": 5, "eval_every": 10, "checkpoint_every": 20}
    with pytest.raises(interp.InputError, match="mechanism was built"):
        tasks.train("max-list", out=folder, length=2, **recipe)
    assert contents(folder) == before
    run = tasks.load(folder)
    assert run.spec.planted and run.step == 20
    assert list(run.history.validation_loss) == pytest.approx([4.6155538, 4.0220772, 3.5554973], abs=1e-4)
    weights = safetensors.torch.load_file(folder / "checkpoints/step-0000020.safetensors")
    assert run.model.W_E.equal(weights["embed.W_E"])


def test_a_run_from_a_planted_start_opens_but_is_never_taken_for_a_new_one(tmp_path):
    folder = copied("run-1", tmp_path / "run")
    old, before = tasks.load(folder), contents(folder)
    settings = {"length": 2, **asdict(old.spec.recipe)}
    with pytest.raises(interp.InputError, match="mechanism was built, but max-list now starts from random weights"):
        tasks.train("max-list", out=folder, **settings)
    assert contents(folder) == before
    old.save(tmp_path / "copy")
    assert tasks.load(tmp_path / "copy").spec.planted


def test_directions_of_format_1():
    """Found by `steer` in the model of `wired_directions`."""
    stored = interp.Scores.load(STORED / "directions-1")
    direction = safetensors.torch.load_file(STORED / "directions-1" / "directions.safetensors")["L0.resid_post"]
    assert direction.equal(stored.directions["L0.resid_post"]) and stored["L0.resid_post"] == 1
    assert float(direction @ wired_directions.TRUE) == pytest.approx(2, abs=1e-3)
    assert "What the model writes" in interp.Report("Again", stored).html()


def test_a_result_of_format_1():
    stored, run = interp.Scores.load(STORED / "result-1"), tasks.load(STORED / "run-1")
    fresh = ablate_heads(run.model, run.task.data("test", 12), metric="logprob")
    assert (stored - fresh).to_frame()[["effect", "low", "high"]].abs().max(axis=None) < 1e-4
    assert stored.finding.startswith("L0H0 is critical") and "Effect of ablation" in stored.figures
    assert "Attention of the top heads" in interp.Report("Again", stored).html()


@pytest.mark.parametrize(("folder", "kind"), RESULTS)
def test_each_kind_of_result_opens_whole(folder, kind, tmp_path):
    """`expected.json` is what the version that wrote them read back."""
    expected = RESULTS[folder, kind]
    stored = interp.Scores.load(STORED / folder, kind)
    stored.save(tmp_path)
    for scores in (stored, interp.Scores.load(tmp_path)):
        table = without_places(scores.to_frame())
        assert scores.finding == expected["finding"] and list(table) == expected["columns"]
        assert [getattr(view, "title", "") for view in scores.views] == expected["views"]
        assert [title for title in scores.figures if title in expected["figures"]] == expected["figures"]
        assert {name: list(own.shape) for name, own in scores.tables.items()} == expected["tables"]
        assert list(table.component[:3]) == [row[0] for row in expected["first"]]
        assert list(table.effect[:3]) == pytest.approx([row[1] for row in expected["first"]], abs=1e-9)
        assert "Left out of the report" not in interp.Report("Again", scores).html()


def test_a_run_of_format_1_with_its_hashes():
    run = tasks.load(STORED / "run-1-hashed")
    assert (run.steps, run.task.length) == ([0, 10, 20], 2)


def test_released_output_opens_as_its_tables():
    stored = interp.Scores.load(STORED / "output-1")
    pd.testing.assert_frame_equal(stored.to_frame(), pd.read_csv(STORED / "output-1" / "scores.csv"))
    assert set(stored.tables) == {"controls", "exact", "faithfulness", "nodes"} and stored.summary["method"] == "eap-ig"
    with pytest.raises(interp.InputError, match="only tables"):
        stored.by("answer")


def test_a_circuit_of_format_1():
    assert Circuit.load(STORED / "circuit-1.json") == Circuit(["L0H0", "embed->logits"])


@pytest.mark.parametrize("name", ["output-1", "comparison-1"])
def test_output_with_no_ledger_is_the_users(name, tmp_path, capsys):
    folder = copied(name, tmp_path / "out")
    before = contents(folder)
    assert ablate_into(folder) == 2
    assert "has no record of" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_report_or_circuit_with_no_ledger_is_the_users(tmp_path):
    folder = copied("output-1", tmp_path / "out")
    before = contents(folder)
    with pytest.raises(interp.InputError, match="has no record of it"):
        interp.Report("Again", interp.Scores.load(folder)).save(folder / "report.html")
    with pytest.raises(interp.InputError, match="has no record of it"):
        Circuit(["L0H0"]).save(folder / "circuit.json")
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["run-1", "own-run-1"])
def test_a_run_with_no_ledger_is_not_overwritten(name, tmp_path):
    folder = copied(name, tmp_path / "run")
    before = contents(folder)
    with pytest.raises(interp.InputError, match="has no record of"):
        tasks.train(Fragile, out=folder, steps=1, overwrite=True)
    assert contents(folder) == before


def test_a_released_run_of_an_own_task_is_reused_until_the_task_changes(tmp_path, monkeypatch):
    folder = copied("own-run-1", tmp_path / "run")
    before = contents(folder)
    assert tasks.train(Fragile, out=folder, **OWN).steps == [0, 10, 20]
    monkeypatch.setattr(Fragile, "solve", lambda self, inputs: inputs.max(1, keepdims=True))
    with pytest.raises(interp.InputError, match="other data"):
        tasks.train(Fragile, out=folder, **OWN)
    assert contents(folder) == before
