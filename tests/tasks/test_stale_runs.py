"""A stored run or result is used only if it is intact, and is the one that is asked for."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fragile import Fragile

import headwise as hw
import tasks
from headwise.__main__ import main
from tasks.training import loop
from tasks.training.loop import train_once
from tasks.training.trainer import Trainer

SCALE = 1.0
RATE = 1.0


class OwnRecipe(tasks.Recipe):
    def rate(self, step):
        return RATE * super().rate(step)


@dataclass(frozen=True)
class Own(Fragile):
    def recipe(self):
        return OwnRecipe(steps=6, batch_size=8, pool=64, warmup=1, checkpoint_every=3)

    def initialise(self, state, rng):
        return state | {"embed.W_E": SCALE * state["embed.W_E"]}


@dataclass(frozen=True)
class Unseeded(Own):
    def initialise(self, state, rng):
        return state | {"embed.W_E": SCALE * torch.randn_like(state["embed.W_E"])}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADWISE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def steps(monkeypatch):
    """The training steps that are taken."""
    taken, advance = [], Trainer.advance

    def counted(trainer):
        taken.append(trainer.step)
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", counted)
    return taken


def cut_short(task, out, monkeypatch):
    advance = Trainer.advance

    def interrupted(trainer):
        if trainer.step == 4:
            raise KeyboardInterrupt
        return advance(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "advance", interrupted)
        tasks.train(task, out=out)


def zero_last_quarter(path):
    content = Path(path).read_bytes()
    kept = len(content) * 3 // 4
    Path(path).write_bytes(content[:kept] + bytes(len(content) - kept))


@pytest.mark.parametrize(("task", "name"), [(Own, "SCALE"), (Own, "RATE"), (Unseeded, "SCALE")])
def test_a_change_to_a_tasks_code_is_noticed(task, name, steps, monkeypatch):
    first = train_once(task)
    tasks.train(task, out="finished")
    cut_short(task, "unfinished", monkeypatch)
    steps.clear()
    assert train_once(task).history.equals(first.history) and tasks.train(task, out="finished") and not steps

    monkeypatch.setitem(globals(), name, 3.0)
    assert not train_once(task).history.equals(first.history) and len(steps) == 6
    for out in ("finished", "unfinished"):
        with pytest.raises(hw.InputError, match="a run of other code"):
            tasks.train(task, out=out)


def test_an_initialise_that_is_added_later_is_noticed(monkeypatch):
    first = train_once(Fragile, steps=2)
    monkeypatch.setattr(Fragile, "initialise", Unseeded.initialise, raising=False)
    assert not train_once(Fragile, steps=2).history.equals(first.history)


def test_a_run_that_was_saved_without_that_hash_is_judged_by_its_first_checkpoint(steps, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tasks.training.data_digest._code_digest", lambda _: None)
        tasks.train(Own, out="run")
    tasks.train(Own, out="run")
    assert len(steps) == 6
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(hw.InputError, match="a run of other code"):
        tasks.train(Own, out="run")


def test_a_cached_run_of_ours_is_measured_again(steps, monkeypatch):
    for _ in range(2):
        run = train_once("max-digits", steps=20, pool=256, warmup=1)
    assert len(steps) == 20
    kind, solve = type(run.task), type(run.task).solve
    monkeypatch.setattr(kind, "solve", lambda task, inputs: 0 * solve(task, inputs))
    train_once("max-digits", steps=20, pool=256, warmup=1)
    assert len(steps) == 40


def test_a_cached_run_of_ours_is_not_reused_once_training_sees_other_examples(steps, monkeypatch):
    run = train_once("max-list", steps=5, pool=256)
    kind = type(run.task)
    monkeypatch.setattr(kind, "draw_training", kind.draw)
    train_once("max-list", steps=5, pool=256)
    assert len(steps) == 10


def test_damaged_weights_are_named(monkeypatch):
    tasks.train(Own, out="run")
    zero_last_quarter("run/checkpoints/step-0000003.safetensors")
    assert tasks.load("run").at(0).step == 0
    with pytest.raises(hw.InputError, match=r"step-0000003\.safetensors is damaged"):
        tasks.load("run").at(3)
    zero_last_quarter("run/model.safetensors")
    for opening in (lambda: tasks.load("run"), lambda: tasks.train(Own, out="run")):
        with pytest.raises(hw.InputError, match=r"model\.safetensors is damaged.*\.run\.headwise"):
            opening()
    Path("run/.run.headwise").unlink()  # as the message says to, for a change that was meant
    assert tasks.load("run").step == 6

    cut_short(Own, "unfinished", monkeypatch)
    zero_last_quarter(Path("unfinished", loop.RESUME))
    with pytest.raises(hw.InputError, match=r"resume\.safetensors is damaged"):
        tasks.train(Own, out="unfinished")


def test_a_run_that_is_copied_over_another_is_not_taken_for_damaged():
    tasks.train(Own, out="old")
    tasks.train(Own, out="new", seed=1)
    shutil.copytree("new", "old", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    assert tasks.load("old").spec.seed == 1


def test_a_damaged_result_is_named():
    run = tasks.train(Own)
    hw.ablate(run.model, run.task.data("test", 50)).save("out")
    content = bytearray(Path("out/scores.safetensors").read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start] ^= 1
    Path("out/scores.safetensors").write_bytes(content)
    with pytest.raises(hw.InputError, match=r"scores\.safetensors is damaged"):
        hw.Scores.load("out")


def test_a_hugging_face_folder_with_training_logs_is_no_run(family):
    shutil.copytree(family("gpt2").folder, "model")
    Path("model/history.csv").write_text("epoch,loss\n1,2.5\n")
    Path("model/run.json").write_text('{"name": "my run"}')
    assert main(["ablate", "model", "--data", "ioi", "--examples", 4, "--out", "out"]) == 0

    tasks.train(Own, out="run")
    Path("run/config.json").write_text("{}")
    assert main(["ablate", "run", "--examples", 4, "--out", "out"]) == 0


@pytest.mark.parametrize(("version", "cause"), [("1", 'without quotes, not "1"'), (2, "has format 2")])
def test_a_circuits_format_is_named_for_what_it_is(version, cause):
    Path("circuit.json").write_text(json.dumps({"format": version, "nodes": ["L0H0"]}))
    with pytest.raises(hw.InputError, match=cause):
        hw.Circuit.load("circuit.json")
