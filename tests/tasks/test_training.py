import errno
import itertools
import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import asdict, fields

import pytest
import torch
from fragile import FATAL_STEP, TASK, Fragile, contents, environment

import tasks
from interp.errors import InputError
from tasks.__main__ import main
from tasks.recipe import Recipe
from tasks.training import loop as training
from tasks.training import run_files
from tasks.training.loop import make_spec
from tasks.training.optimizers import AdamW, Muon
from tasks.training.trainer import Trainer


@pytest.fixture
def steps_taken(monkeypatch):
    taken, advance = [], Trainer.advance

    def counting(trainer):
        taken.append(trainer.step)
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", counting)
    return taken


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_runs_though_the_caller_has_turned_gradients_off(mode):
    with mode():
        run = tasks.train("max-list", steps=3, pool=256, progress=False)
        assert not torch.is_grad_enabled()
    expected = tasks.train("max-list", steps=3, pool=256, progress=False)
    torch.testing.assert_close(run.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)


def command(out, *settings):
    return ["train", TASK, "--out", str(out), *(["--set", *settings] if settings else [])]


def interrupted(out, monkeypatch, step=FATAL_STEP):
    """Ctrl-C."""
    advance = Trainer.advance

    def interrupting(trainer):
        if trainer.step == step:
            raise KeyboardInterrupt
        return advance(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", interrupting)
        assert main(command(out)) == 130


@pytest.mark.parametrize("optimizer", [pytest.param("adamw", marks=pytest.mark.slow), "muon"])
def test_the_same_command_after_sigkill_gives_the_same_bytes(optimizer, tmp_path, steps_taken):
    fuse, again = tmp_path / "fuse", command(tmp_path / "killed", f"optimizer={optimizer}")
    fuse.touch()
    killed = subprocess.run([sys.executable, "-m", "tasks", *again], env=environment(fuse))
    assert killed.returncode == -signal.SIGKILL
    (tmp_path / "killed/checkpoints/.resume.safetensors.1.tmp").write_bytes(b"half a write")
    assert main(again) == 0
    assert 20 <= steps_taken[0] <= FATAL_STEP
    assert main(command(tmp_path / "whole", f"optimizer={optimizer}")) == 0
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


def test_work_is_saved_by_the_clock_between_kept_checkpoints(tmp_path, monkeypatch, steps_taken):
    monkeypatch.setattr(training, "RESUME_SECONDS", 0.0)
    interrupted(tmp_path / "run", monkeypatch)
    steps_taken.clear()
    assert main(command(tmp_path / "run")) == 0
    assert steps_taken == list(range(FATAL_STEP - 1, 40))


def test_a_resumed_run_keeps_its_number_of_threads(tmp_path, monkeypatch):
    with training.torch_threads(2):
        interrupted(tmp_path, monkeypatch)
    seen, rate = set(), Recipe.rate
    monkeypatch.setattr(Recipe, "rate", lambda self, step: seen.add(torch.get_num_threads()) or rate(self, step))
    assert main(command(tmp_path)) == 0
    assert (seen, torch.get_num_threads()) == ({2}, 1)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """The files of a run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("usual")
    tasks.train(Fragile, out=folder)
    return contents(folder)


@pytest.mark.parametrize("writes", [6, 7, 13])
def test_a_full_disk_keeps_the_last_checkpoint(writes, tmp_path, monkeypatch, capsys, steps_taken, usual):
    """A checkpoint is three files. The disk fills before the third, within it, or within the finished run."""
    count = itertools.count()

    def fsync(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(training, "RESUME_SECONDS", 1e9)
        patch.setattr(os, "fsync", fsync)
        assert main(command(tmp_path / "full")) == 2
    message = capsys.readouterr().err
    assert "No space left" in message and "checkpoint is kept" in message and message.count("\n") == 1
    kept = range(0, writes // 3 * 10, 10)
    assert set(contents(tmp_path / "full")) == {
        ".run.headwise",
        run_files.RESUME,
        *map(run_files.checkpoint_name, kept),
    }
    steps_taken.clear()
    assert main(command(tmp_path / "full")) == 0
    assert steps_taken[0] == kept[-1]
    assert contents(tmp_path / "full") == usual


@pytest.mark.parametrize("step", [20, 24, FATAL_STEP, 40])
def test_a_nan_keeps_the_last_good_checkpoint(step, tmp_path, monkeypatch, capsys, usual):
    """The weights go bad at a checkpoint, at an evaluation, between them, or at the very end."""
    advance = Trainer.advance

    def poisoning(trainer):
        loss = advance(trainer)
        if trainer.step == step:
            trainer.weights.tensors["embed.W_E"].data[3] = math.nan
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", poisoning)
        assert main(command(tmp_path / "nan")) == 2
    message = capsys.readouterr().err
    assert f"not finite at step {step}" in message and "last good checkpoint" in message
    assert sorted(run_files.checkpoint_files(tmp_path / "nan", Fragile().recipe())) == list(range(0, step, 10))
    assert main(command(tmp_path / "nan")) == 0
    assert contents(tmp_path / "nan") == usual


def test_a_huge_rate_is_reported_as_divergence():
    with pytest.raises(InputError, match=r"diverged.*lower lr"):
        tasks.train(Fragile, lr=1e30)


def test_two_processes_cannot_write_one_run(tmp_path, capsys):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock"], **pipes) as other:
        other.stdout.readline()
        assert main(command(tmp_path)) == main([*command(tmp_path), "--overwrite"]) == 2
        assert capsys.readouterr().err.count("another process is writing") == 2
        assert not contents(tmp_path)
        other.kill()
    assert main(command(tmp_path)) == 0


def test_a_run_is_locked_while_it_trains(tmp_path, monkeypatch):
    attempt = "import filelock, sys; filelock.FileLock(sys.argv[1]).acquire(timeout=0)"
    complaints, advance = [], Trainer.advance

    def intruding(trainer):
        if trainer.step == FATAL_STEP:
            complaints.append(subprocess.run([sys.executable, "-c", attempt, tmp_path / ".lock"], capture_output=True))
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", intruding)
    assert main(command(tmp_path)) == 0
    assert b"Timeout" in complaints[0].stderr


def test_a_finished_run_is_never_overwritten_unasked(tmp_path, capsys, steps_taken):
    assert main(command(tmp_path)) == 0
    before = contents(tmp_path)
    assert main(command(tmp_path)) == 0
    assert main(command(tmp_path, "steps=5")) == main([*command(tmp_path), "--seed", "1"]) == 2
    message = capsys.readouterr().err
    assert "steps=40, not 5" in message and "seed=0, not 1" in message
    assert main([*command(tmp_path, "steps=-5"), "--overwrite"]) == 2
    assert contents(tmp_path) == before and len(steps_taken) == 40
    assert main([*command(tmp_path, "steps=5"), "--overwrite"]) == 0
    assert tasks.load(tmp_path).steps == [0, 5]


def test_an_unfinished_run_is_not_continued_with_other_settings(tmp_path, monkeypatch, capsys):
    interrupted(tmp_path, monkeypatch)
    before = contents(tmp_path)
    assert main(command(tmp_path, "lr=0.5")) == 2
    assert "lr=0.003, not 0.5" in capsys.readouterr().err and contents(tmp_path) == before


def test_a_damaged_resume_file_is_named(tmp_path, monkeypatch, capsys):
    interrupted(tmp_path, monkeypatch)
    (tmp_path / run_files.RESUME).write_bytes((tmp_path / run_files.RESUME).read_bytes()[:-100])
    assert main(command(tmp_path)) == 2
    assert "resume.safetensors is damaged" in capsys.readouterr().err
    assert main([*command(tmp_path), "--overwrite"]) == 0


def test_another_model_in_the_folder_is_left_alone(tmp_path):
    (tmp_path / run_files.WEIGHTS).write_bytes(b"someone's only copy")
    assert main(command(tmp_path)) == 2
    assert contents(tmp_path) == {run_files.WEIGHTS: b"someone's only copy"}


def test_a_saved_checkpoint_does_not_pass_for_the_finished_run(tmp_path):
    tasks.train(Fragile).at(10).save(tmp_path)
    with pytest.raises(InputError, match="only step 10"):
        tasks.train(Fragile, out=tmp_path)


def stepped_alike(optimizer, reference, ours, theirs):
    generator = torch.Generator().manual_seed(1)
    for _ in range(5):
        for other in theirs:
            other.grad = torch.randn(other.shape, generator=generator)
        optimizer.step({one: other.grad.clone() for one, other in zip(ours, theirs, strict=True)}, 0.02)
        reference.step()


def test_adamw_agrees_with_torch():
    ours, theirs = ([torch.linspace(-1, size, size).requires_grad_() for size in (3, 40, 17)] for _ in range(2))
    decays = (0.5, 0.0, 0.5)
    optimizer = AdamW([([tensor], decay) for tensor, decay in zip(ours, decays, strict=True)], (0.8, 0.9))
    groups = [{"params": [tensor], "weight_decay": decay} for tensor, decay in zip(theirs, decays, strict=True)]
    stepped_alike(optimizer, torch.optim.AdamW(groups, 0.02, (0.8, 0.9)), ours, theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_muon_agrees_with_torch_within_bfloat16_error():
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator) for shape in [(24, 8), (8, 24), (16, 16), (8, 24)]]
    ours, theirs = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    stepped_alike(Muon(ours, 0.5), torch.optim.Muon(theirs, 0.02, 0.5, adjust_lr_fn="match_rms_adamw"), ours, theirs)
    for before, one, other in zip(start, ours, theirs, strict=True):
        update = other - before * (1 - 0.02 * 0.5) ** 5  # without the decay, which would hide an error
        assert (one - other).norm() < 0.03 * update.norm()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.1, 0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.1, 0.5, 1, 1, 0.75, 0.5, 0.025]),
        ("cosine", [0.1, 0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, math.sin(math.pi / 80) ** 2]),
    ],
)
def test_schedules(schedule, rates):
    recipe = Recipe(steps=100, lr=1, warmup=10, schedule=schedule, decay_fraction=0.4)
    assert [recipe.rate(step) for step in (0, 4, 9, 60, 70, 80, 99)] == pytest.approx(rates)


CHANGES = {
    "steps": 30,
    "batch_size": 16,
    "pool": 100,
    "optimizer": "muon",
    "lr": 0.001,
    "weight_decay": 1.0,
    "other_decay": 0.0,
    "beta1": 0.5,
    "beta2": 0.999,
    "warmup": 0,
    "schedule": "cosine",
    "decay_fraction": 1.0,
    "clip": None,
    "dropout": 0.1,
    "label_smoothing": 0.1,
    "tied": True,
    "bucket": True,
    "embed_std": 0.02,
    "init_std": 0.02,
    "eval_every": 7,
    "checkpoint_every": 0,
    "biases": False,
}


@pytest.mark.parametrize("name", [field.name for field in fields(Recipe)])
def test_every_recipe_field_can_be_set_and_takes_effect(name, tmp_path, usual):
    assert main(command(tmp_path, f"{name}={CHANGES[name]}")) == 0
    found = contents(tmp_path)
    assert json.loads(found[run_files.RUN])["recipe"] == asdict(Fragile().recipe()) | {name: CHANGES[name]}
    assert (found[run_files.WEIGHTS] == usual[run_files.WEIGHTS]) == (name in ("eval_every", "checkpoint_every"))
    assert found | {run_files.RUN: b""} != usual | {run_files.RUN: b""}


@pytest.mark.parametrize("setting", ["lr=0", "lr=nan", "steps=1.5", "beta2=1", "optimizer=sgd", "seed=1", "lr"])
def test_a_bad_setting_is_refused_before_any_work(setting, tmp_path, capsys):
    assert main(command(tmp_path / "run", setting)) == 2
    message = capsys.readouterr().err
    assert setting.partition("=")[0] in message and message.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_training_learns_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    run = tasks.train(Fragile, steps=150, lr=0.02, pool=5000)
    assert run.history.validation_accuracy.iloc[0] < 0.5 < 0.9 < run.history.validation_accuracy.iloc[-1]
    assert torch.equal(before, torch.get_rng_state())


def test_the_loss_in_parts_is_the_loss_at_once(monkeypatch):
    """Large vocabularies take the first way; padding and label smoothing must count alike in both."""
    spec = make_spec("sort", 0, {"pool": 64, "label_smoothing": 0.1, "tied": True, "dropout": 0.1})
    whole, parts = (Trainer(spec, torch.device("cpu")) for _ in range(2))
    expected = [whole.advance() for _ in range(3)]
    monkeypatch.setattr("tasks.training.trainer._LOGITS_AT_ONCE", 5000)
    assert [parts.advance() for _ in range(3)] == pytest.approx(expected, rel=1e-5)
