"""Training from start to finished run, through any number of interruptions."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from interp.devices import checked_device
from interp.engine.weights import State
from interp.errors import InputError
from interp.files import cache_folder, write_files
from interp.lens.build import check_buildable
from interp.progress import progress_bar
from tasks import runs
from tasks.registry import TaskSpec, configure, task_name
from tasks.runs import RESUME, RUN, WEIGHTS, Folder, Run, Spec
from tasks.trainer import DivergedError, Trainer

RESUME_SECONDS = 3.0
"""The most work that a kill can lose."""


def train(
    task: TaskSpec,
    *,
    seed: int = 0,
    out: Folder | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model. `settings` are fields of the task or of its `Recipe`.

    With `out`, the run is saved there as it goes: the same call resumes an unfinished run and returns a finished one.
    """
    return train_spec(make_spec(task, seed, settings), out=out, overwrite=overwrite, device=device, progress=progress)


@torch.inference_mode(False)  # this turns gradients on too, which a notebook has often turned off
def train_spec(spec: Spec, *, out: Folder | None, overwrite: bool, device: str, progress: bool) -> Run:
    if out is None:
        return _fit(Trainer(spec, checked_device(device)), None, progress)
    folder = Path(out)
    if (folder / RUN).exists() and not overwrite:
        finished = runs.load(folder)
        _require_same(folder, finished.spec.to_json(), spec)
        if finished.step != spec.recipe.steps:
            raise InputError(
                f"{folder} holds only step {finished.step} of this run; choose another folder, or pass --overwrite"
            )
        return finished
    trainer = Trainer(spec, checked_device(device))
    with runs.locked(folder):
        if overwrite:
            for path in [folder / RUN, folder / WEIGHTS, folder / RESUME, *runs.checkpoint_files(folder).values()]:
                path.unlink(missing_ok=True)
        elif (folder / RUN).exists():
            raise InputError(f"another process has just finished a run in {folder}")
        elif (folder / WEIGHTS).exists() and not (folder / RESUME).exists():
            raise InputError(f"{folder} already holds a {WEIGHTS}; choose another folder, or pass --overwrite")
        for draft in folder.glob("checkpoints/.*.safetensors.*.tmp"):  # of a write that a kill cut short
            draft.unlink()
        try:
            run = _fit(trainer, folder, progress)
            runs.write_run(folder, run)
        except OSError as error:
            kept = "; the last checkpoint is kept, and the same command goes on from it" * (folder / RESUME).exists()
            raise InputError(f"cannot write to {folder}: {error.strerror or error}{kept}") from error
        except DivergedError as error:
            kept = f". The last good checkpoint is kept in {folder / 'checkpoints'}" * (folder / RESUME).exists()
            raise InputError(f"{error}{kept}") from error
    return run


def train_once(task: TaskSpec, *, seed: int = 0, device: str = "cpu", **settings: Any) -> Run:
    """Train on first use, and keep the run in the user's cache."""
    spec = make_spec(task, seed, settings)
    digest = hashlib.sha256(json.dumps(spec.to_json(), sort_keys=True).encode()).hexdigest()[:10]
    name = task_name(type(spec.task)).replace(":", "-")
    out = cache_folder() / "runs" / f"{name}-seed{seed}-{digest}"
    return train_spec(spec, out=out, overwrite=False, device=device, progress=True)


def make_spec(task: TaskSpec, seed: int, settings: dict[str, Any]) -> Spec:
    chosen, recipe = configure(task, settings)
    chosen = chosen.prepared()
    config = chosen.config()
    check_buildable(config)
    if len(chosen.tokens()) != config.d_vocab:
        raise InputError(f"the task lists {len(chosen.tokens())} tokens, but its config has d_vocab={config.d_vocab}")
    if seed < 0:
        raise InputError(f"the seed must be 0 or more, not {seed}")
    return Spec(chosen, config, recipe, seed)


def _fit(trainer: Trainer, folder: Path | None, progress: bool) -> Run:
    spec, recipe = trainer.spec, trainer.spec.recipe
    kept: dict[int, State] = {}
    history, threads = (
        _resume(trainer, folder) if folder and (folder / RESUME).exists() else ([], torch.get_num_threads())
    )
    saved_at = -RESUME_SECONDS
    with (
        torch_threads(threads),
        progress_bar(f"Training {task_name(type(spec.task))}", recipe.steps, show=progress) as advance,
    ):
        advance(trainer.step)
        while True:
            step = trainer.step
            if (step % recipe.eval_every == 0 or step == recipe.steps) and not (
                history and history[-1]["step"] == step
            ):
                history.append(trainer.evaluate())
            if step == recipe.steps:
                break
            files = {}
            if recipe.keeps(step) and folder:
                files[runs.checkpoint_name(step)] = safetensors.torch.save(trainer.state())
            elif recipe.keeps(step):
                kept[step] = trainer.state()
            if folder and (files or time.monotonic() - saved_at >= RESUME_SECONDS):
                note = json.dumps({"spec": spec.to_json(), "step": step, "history": history, "threads": threads})
                files[RESUME] = safetensors.torch.save(trainer.snapshot(), {"training": note})
                saved_at = time.monotonic()
            loss = trainer.advance()
            if folder and files:  # only now is it known that these weights give a finite loss
                write_files(folder, files)
            advance(1, f"(loss {loss:.4f}, {spec.task.progress(history[-1])})")
    checkpoints = runs.checkpoint_files(folder) if folder else kept
    wanted = {step: source for step, source in checkpoints.items() if recipe.keeps(step)}
    return Run(spec, pd.DataFrame(history), recipe.steps, trainer.state(), wanted)


def _resume(trainer: Trainer, folder: Path) -> tuple[list[dict[str, float]], int]:
    try:
        with safe_open(folder / RESUME, "pt") as file:
            note = json.loads(file.metadata()["training"])
        _require_same(folder, note["spec"], trainer.spec)
        trainer.restore(note["step"], safetensors.torch.load((folder / RESUME).read_bytes()))
        return note["history"], note["threads"]
    except (SafetensorError, KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise InputError(f"{folder / RESUME} is damaged ({error}); pass --overwrite to start again") from error


def _require_same(folder: Path, found: dict[str, Any], spec: Spec) -> None:
    def flat(record: dict[str, Any]) -> dict[str, Any]:
        task = record["task"]
        return {
            "task": task["name"],
            "seed": record["seed"],
            **task["settings"],
            **record["recipe"],
            **record["config"],
        }

    theirs, ours = flat(found), flat(spec.to_json())
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            what = f"other {key}" if isinstance(value, list) else f"{key}={theirs[key]}, not {value}"
            raise InputError(f"{folder} already holds a run with {what}; choose another folder, or pass --overwrite")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sums are split among threads, so a run keeps the number that it began with."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
