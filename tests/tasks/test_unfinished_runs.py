"""Unfinished runs that earlier versions stored."""

import shutil

import pytest
from paths import ROOT

import headwise as hw
from tasks.training.trainer import Trainer

STORED = ROOT / "tests" / "stored"
SETTINGS = {"steps": 30, "pool": 2000, "optimizer": "muon", "warmup": 5, "eval_every": 10, "checkpoint_every": 20}


def test_an_unfinished_run_goes_on_as_it_would_have(tmp_path, monkeypatch):
    """Stopped at step 20, with the moments of both optimizers. The losses are what the version that wrote it gave."""
    folder = shutil.copytree(STORED / "unfinished-1-ledger", tmp_path / "run")
    taken = []
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda trainer: taken.append(trainer.step) or advance(trainer))
    history = hw.train("max-list", out=folder, length=2, **SETTINGS).history
    assert taken == list(range(20, 30))
    assert list(history.validation_loss) == pytest.approx([4.6328243, 2.7910969, 2.1527797, 1.8866164], abs=1e-4)
    assert hw.load(folder).steps == [0, 20, 30]
