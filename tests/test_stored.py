"""What users stored with a released version still opens, whole. Add files to `stored/`; never make one again.

The stored reports have had their scripts and styles emptied, for size.
"""

import json
import os
import shutil
from dataclasses import asdict, replace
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
from tasks.training import loop

STORED = Path(__file__).parent / "stored"
RESULTS = json.loads((STORED / "results-1" / "expected.json").read_text())
OWN = {"steps": 20, "checkpoint_every": 10}


def copied(name, folder):
    return shutil.copytree(STORED / name, folder, copy_function=shutil.copyfile)


def edit_later(path):
    path.write_bytes(path.read_bytes() + b" ")
    os.utime(path, (path.stat().st_atime, path.stat().st_mtime + 60))


def ablate_into(folder):
    return command_lines.command("ablate")([str(STORED / "run-1"), "--examples", "8", "--out", str(folder)])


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
    with pytest.warns(UserWarning, match="part of the mechanism was built.*now starts from random weights"):
        history = tasks.train("max-list", out=folder, length=2, **recipe).history
    assert tasks.load(folder).spec.planted
    assert list(history.validation_loss) == pytest.approx([4.6155538, 4.0220772, 3.5554973, 3.2422045], abs=1e-4)


def test_a_run_from_a_planted_start_opens_but_is_never_taken_for_a_new_one(tmp_path):
    folder = copied("run-1", tmp_path / "run")
    old, before = tasks.load(folder), contents(folder)
    settings = {"length": 2, **asdict(old.spec.recipe)}
    with pytest.raises(interp.InputError, match="mechanism was built, but max-list now starts from random weights"):
        tasks.train("max-list", out=folder, **settings)
    assert contents(folder) == before
    fresh = loop.make_spec("max-list", old.spec.seed, settings)
    assert replace(fresh, planted=True) == old.spec and loop._cached(fresh) != loop._cached(old.spec)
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
    assert stored.finding.startswith("L0H0 is critical") and list(stored.figures) == ["Effect of ablation"]
    assert "Attention of the top heads" in interp.Report("Again", stored).html()


@pytest.mark.parametrize("kind", RESULTS)
def test_each_kind_of_result_of_format_1_opens_whole(kind, tmp_path):
    """`expected.json` is what the version that wrote them read back."""
    expected, stored = RESULTS[kind], interp.Scores.load(STORED / "results-1", kind)
    stored.save(tmp_path)
    for scores in (stored, interp.Scores.load(tmp_path)):
        table = scores.to_frame()
        assert scores.finding == expected["finding"] and list(table) == expected["columns"]
        assert [getattr(view, "title", "") for view in scores.views] == expected["views"]
        assert list(scores.figures) == expected["figures"]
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
def test_released_output_is_replaced_and_none_of_it_stays(name, tmp_path):
    folder = copied(name, tmp_path / "out")
    (folder / "notes.csv").write_text("mine")
    assert ablate_into(folder) == 0
    found = {path.name for path in folder.glob("[!.]*")}
    assert found == {"report.html", "summary.json", "scores.csv", "scores.safetensors", "classes.csv", "notes.csv"}


def test_released_output_that_was_edited_is_the_users(tmp_path, capsys):
    folder = copied("output-1", tmp_path / "out")
    for name in ("scores.csv", "circuit.json"):
        edit_later(folder / name)
    before = contents(folder)
    assert ablate_into(folder) == 2
    assert "scores.csv in" in capsys.readouterr().err and contents(folder) == before
    (folder / "scores.csv").unlink()
    assert ablate_into(folder) == 0
    assert contents(folder)["circuit.json"] == before["circuit.json"] and not (folder / "nodes.csv").exists()


def test_a_released_report_and_circuit_are_replaced(tmp_path):
    page, circuit = (shutil.copy(STORED / "output-1" / name, tmp_path) for name in ("report.html", "circuit.json"))
    run = tasks.load(STORED / "run-1")
    interp.Report("Second thoughts", ablate_heads(run.model, run.task.data("test", 8))).save(page)
    Circuit(["L0H0"]).save(circuit)
    assert "Second thoughts" in Path(page).read_text() and Circuit.load(circuit) == Circuit(["L0H0"])


@pytest.mark.parametrize("name", ["run-1", "unfinished-1"])
def test_a_released_run_is_overwritten_but_not_the_users_checkpoint(name, tmp_path):
    folder = copied(name, tmp_path / "run")
    (folder / "checkpoints/step-500.safetensors").write_text("mine")
    tasks.train(Fragile, out=folder, steps=1, overwrite=True)
    assert set(contents(folder / "checkpoints")) == {"step-0000000.safetensors", "step-500.safetensors"}


def test_a_released_run_of_an_own_task_is_reused_until_the_task_changes(tmp_path, monkeypatch):
    folder = copied("own-run-1", tmp_path / "run")
    before = contents(folder)
    assert tasks.train(Fragile, out=folder, **OWN).steps == [0, 10, 20]
    monkeypatch.setattr(Fragile, "solve", lambda self, inputs: inputs.max(1, keepdims=True))
    with pytest.raises(interp.InputError, match="other data"):
        tasks.train(Fragile, out=folder, **OWN)
    assert contents(folder) == before


def test_a_released_cache_is_reused_until_the_task_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWISE_CACHE", str(tmp_path))
    copied("own-run-1", tmp_path / "runs/fragile-Fragile-seed0-ed55ea92cf")
    command = f"fragile:Fragile --set steps=20 checkpoint_every=10 --examples 8 --out {tmp_path / 'out'}".split()
    assert command_lines.command("ablate")(command) == 0 and len(list(tmp_path.glob("runs/*"))) == 1
    monkeypatch.setattr(Fragile, "solve", lambda self, inputs: inputs.max(1, keepdims=True))
    assert (
        command_lines.command("ablate")(command) == command_lines.command("ablate")(command) == 0
        and len(list(tmp_path.glob("runs/*"))) == 2
    )
