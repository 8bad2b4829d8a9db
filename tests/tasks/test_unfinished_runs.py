"""Unfinished runs that earlier versions stored."""

import shutil

import numpy as np
import pytest
from paths import ROOT

import headwise as hw
from tasks.max_list import VALUES, MaxList
from tasks.training.trainer import Trainer

STORED = ROOT / "tests" / "stored"
SETTINGS = {"steps": 30, "pool": 2000, "optimizer": "muon", "warmup": 5, "eval_every": 10, "checkpoint_every": 20}


def drawn_as_then(task, count, rng):
    """The training lists of the version that wrote the run."""
    top = np.where(rng.random(count) < 0.1, VALUES - 1, rng.integers(VALUES, size=count))
    lists = task._below(top, rng.choice([0, 0, 1, 2, 4, 8, VALUES, VALUES], size=count), rng)
    rows = np.flatnonzero(rng.random(count) < 0.7)
    lists[rows, rng.integers(task.length, size=len(rows))] = np.minimum(lists[rows].max(1) + 1, VALUES - 1)
    return lists


def test_an_unfinished_run_goes_on_as_it_would_have(tmp_path, monkeypatch):
    """Stopped at step 20, with the moments of both optimizers. The losses are what the version that wrote it gave."""
    folder = shutil.copytree(STORED / "unfinished-1-ledger", tmp_path / "run")
    monkeypatch.setattr(MaxList, "draw_training", drawn_as_then)
    taken = []
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda trainer: taken.append(trainer.step) or advance(trainer))
    history = hw.train("max-list", out=folder, length=2, **SETTINGS).history
    assert taken == list(range(20, 30))
    assert list(history.validation_loss) == pytest.approx([4.6328243, 2.7910969, 2.1527797, 1.8866164], abs=1e-4)
    assert hw.load(folder).steps == [0, 20, 30]
