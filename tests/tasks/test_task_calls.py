"""What the public calls of `tasks` accept and refuse, and what a task's own code cannot spoil."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from fragile import Fragile, contents

import tasks
from interp import InputError
from tasks.training.trainer import Trainer

ODD = [None, "?", -1, 1.5, True, [], [[1]], {"a": 1}, b"x", np.array([1, 2]), pd.DataFrame({"a": [1]}), object, 10**12]
CALLS = {
    "train": lambda run, /, **given: tasks.train(**{"task": Fragile, "steps": 0, "pool": 8} | given),
    "load": lambda run, /, **given: tasks.load(**{"folder": "run"} | given),
    "evaluate": lambda run, /, **given: tasks.evaluate(**{"run": run, "examples": 4} | given),
    "generate": lambda run, /, **given: tasks.generate(**{"run": run, "prompts": "1 2 3 4"} | given),
    "at": lambda run, /, **given: run.at(**given),
    "save": lambda run, /, **given: run.save(**{"folder": "again"} | given),
    "data": lambda run, /, **given: run.task.data(**{"examples": 4} | given),
    "pairs": lambda run, /, **given: run.task.pairs(**{"examples": 4} | given),
}
ARGUMENTS = {
    "train": "task seed out overwrite device progress lr optimizer note colour",
    "load": "folder task",
    "evaluate": "run split examples exhaustive seed device note steps",
    "generate": "run prompts beam device",
    "at": "step",
    "save": "folder overwrite",
    "data": "split examples seed",
    "pairs": "split examples seed",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tasks.train(Fragile, out="run", steps=2, checkpoint_every=1)


@pytest.mark.parametrize("call", CALLS)
def test_a_mistaken_argument_is_an_input_error(call, run):
    for name in ARGUMENTS[call].split():
        refused = 0
        for value in ODD:
            try:
                CALLS[call](run, **{name: value})
            except InputError as error:
                assert "--" not in str(error), (name, value)
                refused += 1
        assert refused >= len(ODD) - 4, name


def test_numpy_values_and_run_folders_are_taken(run, tmp_path):
    zero, two = np.int64(0), np.int32(2)
    again = tasks.train(Fragile, out="again", seed=zero, steps=two, checkpoint_every=np.uint8(1), lr=np.float64(3e-3))
    assert contents(tmp_path / "again") == contents(tmp_path / "run")
    again.at(zero).save("first")
    assert tasks.load("first").steps == [0]
    assert tasks.evaluate("run", examples=np.int64(50), seed=zero).wrong == tasks.evaluate(run, examples=50).wrong
    prompts = ["1 2 3 4", "9 8 7 6"]
    for given in (np.array(prompts), pd.Series(prompts), iter(prompts)):
        assert tasks.generate(tmp_path / "run", given, beam=two) == tasks.generate(run, prompts, beam=2)
    assert torch.equal(run.task.pairs("test", np.uint8(200), zero).inputs, run.task.pairs("test", 200).inputs)


def test_python_is_advised_in_its_own_terms(run):
    for call in (lambda: tasks.train(Fragile, out="run"), lambda: run.save("run")):
        with pytest.raises(InputError, match=r"pass overwrite=True$"):
            call()


def test_exhaustive_says_that_it_takes_no_split():
    trained = tasks.train("max-list", length=1, steps=0, pool=64)
    assert tasks.evaluate(trained, exhaustive=True).warnings == ()
    assert 'split="train" has no effect' in tasks.evaluate(trained, exhaustive=True, split="train").warnings[0]


@dataclass(frozen=True)
class Careless(Fragile):
    def solve(self, inputs):
        inputs.sort(axis=1)
        return inputs[:, :1]

    def corrupt(self, inputs, rng):
        inputs[:] = super().corrupt(inputs, rng)
        return inputs

    def split_of(self, inputs):
        splits = super().split_of(inputs)
        inputs[:] = 0
        return splits


@pytest.mark.parametrize("method", ["data", "pairs"])
def test_a_task_that_changes_its_inputs_in_place_spoils_nothing(method):
    found, expected = (getattr(task, method)("test", 100) for task in (Careless(), Fragile()))
    for part in ("inputs", "answers", *(["corrupt", "wrong"] if method == "pairs" else [])):
        assert torch.equal(getattr(found, part), getattr(expected, part))


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda inputs: inputs.sort(), "must give rows of token ids, not None"),
        (lambda inputs: inputs[0], "4 rows for 9"),
    ],
)
def test_a_solve_that_gives_no_answers_is_named(solve, message, monkeypatch):
    monkeypatch.setattr(Fragile, "solve", staticmethod(solve))
    with pytest.raises(InputError, match=f"solve.*{message}"):
        Fragile().data("test", 9)


@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_task_does_not_get_the_old_model(finished, tmp_path, monkeypatch):
    if finished:
        tasks.train(Fragile, out=tmp_path, steps=2)
    else:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            advance = Trainer.advance
            patch.setattr(Trainer, "advance", lambda trainer: advance(trainer) / (2 - trainer.step))
            tasks.train(Fragile, out=tmp_path, steps=2)
    before = contents(tmp_path)
    monkeypatch.setattr(Fragile, "solve", lambda self, inputs: inputs.max(1, keepdims=True))
    with pytest.raises(InputError, match="code or files have changed"):
        tasks.train(Fragile, out=tmp_path, steps=2)
    assert contents(tmp_path) == before
    assert tasks.train(Fragile, out=tmp_path, steps=2, overwrite=True).step == 2


def test_a_task_that_ignores_its_generator_still_opens_its_run(tmp_path, monkeypatch):
    own = np.random.default_rng(0)
    monkeypatch.setattr(Fragile, "draw", lambda self, count, rng: own.integers(10, size=(count, 4)))
    first, second = (tasks.train(Fragile, out=tmp_path, steps=2) for _ in range(2))
    pd.testing.assert_frame_equal(first.history, second.history)
