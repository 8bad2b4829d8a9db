"""Training from start to finished run, through any number of interruptions."""

import hashlib
import json
import time
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from interp.arithmetic import exact
from interp.backends.build import check_buildable
from interp.content import content_hash
from interp.devices import Device, checked_device
from interp.errors import InputError, option, whole_number
from interp.files import cache_folder, write_files
from interp.flags import Flag
from interp.ledger import as_path
from interp.models.weight_names import State
from interp.progress import progress_bar
from tasks.lens_config import read_config
from tasks.recipe import Recipe
from tasks.registry import TASKS, TaskSpec, configure, task_name
from tasks.task import require_flag
from tasks.training.data_digest import same_data, same_start, still_scores, with_digest
from tasks.training.run_files import (
    RESUME,
    RUN,
    WEIGHTS,
    Folder,
    check_run_folder,
    checkpoint_files,
    checkpoint_name,
    clear_run,
    locked,
    resume_note,
    run_ledger,
)
from tasks.training.runs import Run, Spec, load, refuse_planted, write_run
from tasks.training.trainer import DivergedError, Trainer, torch_threads

History = list[dict[str, float]]

RESUME_SECONDS = 3.0
"""The most work that a kill can lose."""
_OTHER_DATA = "a run on other data: the task's code or files have changed since it was trained"
_OTHER_CODE = "a run of other code: the task's initial weights, schedule or data have changed since it was trained"


@exact
def train(
    task: TaskSpec,
    *,
    seed: Annotated[int, Flag(metavar="N")] = 0,
    out: Folder | None = None,
    overwrite: Annotated[bool, Flag()] = False,
    device: Device = "cpu",
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model on a task, from random weights.

    Args:
        task: A name such as `"addition"`, or your own `Task`.
        seed: Fixes the initial weights and the order of examples.
        out: A folder to save the run in as it goes. The same call then resumes it, or returns it if it is finished.
        overwrite: Replace the run that is in that folder.
        device: `"cpu"` or a CUDA device.
        progress: Whether to show progress.
        settings: Fields of the task or of its `Recipe`, such as `steps=500`.

    Returns:
        A `Run`.
    """
    folder = None if out is None else as_path("out", out)
    overwrite = require_flag("overwrite", overwrite)
    progress = require_flag("progress", progress)
    spec = make_spec(task, seed, settings)
    return train_spec(spec, out=folder, overwrite=overwrite, device=device, progress=progress)


@exact
def train_spec(spec: Spec, *, out: Path | None, overwrite: bool, device: str, progress: bool) -> Run:
    if out is None:
        return _fit(Trainer(with_digest(spec), checked_device(device)), None, progress)
    if (out / RUN).exists() and not overwrite:
        return _finished(out, with_digest(spec))
    note = resume_note(out)
    if note and not overwrite:
        refuse_planted(out, note["spec"])
    check_run_folder(out, spec.recipe)
    trainer = Trainer(with_digest(spec), checked_device(device))
    with locked(out):
        if overwrite:
            clear_run(out)
        elif (out / RUN).exists():
            raise InputError(f"another process has just finished a run in {out}")
        elif (out / WEIGHTS).exists() and not (out / RESUME).exists():
            raise _taken(out, f"a {WEIGHTS}")
        return _fit_and_write(trainer, out, progress)


def _fit_and_write(trainer: Trainer, folder: Path, progress: bool) -> Run:
    for draft in folder.glob("checkpoints/.resume.safetensors.*.tmp"):  # of a write that a kill cut short
        draft.unlink()
    try:
        run = _fit(trainer, folder, progress)
        write_run(folder, run)
    except OSError as error:
        message = f"cannot write to {folder}: {error.strerror or error}"
        if (folder / RESUME).exists():
            message += "; the last checkpoint is kept, and the same command goes on from it"
        raise InputError(message) from error
    except DivergedError as error:
        message = str(error)
        if (folder / RESUME).exists():
            message += f". The last good checkpoint is kept in {folder / 'checkpoints'}"
        raise InputError(message) from error
    return run


@exact
def train_once(task: TaskSpec, *, seed: int = 0, device: str = "cpu", **settings: Any) -> Run:
    """Train on first use, and keep the run in the user's cache."""
    spec = with_digest(make_spec(task, seed, settings))
    out = _cached(spec)
    was_finished = (out / RUN).exists()
    run = train_spec(spec, out=out, overwrite=False, device=device, progress=True)
    if was_finished and type(spec.task) in TASKS.values() and not still_scores(run, spec):  # our own code has changed
        return train_spec(spec, out=out, overwrite=True, device=device, progress=True)
    return run


def _cached(spec: Spec) -> Path:
    digest = hashlib.sha256(json.dumps(spec.to_json(), sort_keys=True).encode()).hexdigest()[:10]
    name = task_name(type(spec.task)).replace(":", "-")
    return cache_folder() / "runs" / f"{name}-seed{spec.seed}-{digest}"


def _finished(folder: Path, spec: Spec) -> Run:
    try:
        run = load(folder)
    except InputError:
        if not run_ledger(folder).is_whole():  # the files may be the user's, and no damaged run
            check_run_folder(folder, spec.recipe)
        raise
    record = run.spec.to_json()
    refuse_planted(folder, record)
    _require_same(folder, record, spec)
    if run.step != spec.recipe.steps:
        raise _taken(folder, f"only step {run.step} of this run")
    if not same_data(run, spec):
        raise _taken(folder, _OTHER_DATA)
    if not same_start(run, spec):
        raise _taken(folder, _OTHER_CODE)
    return run


def _taken(folder: Path, what: str) -> InputError:
    return InputError(f"{folder} already holds {what}; choose another folder, or pass {option('overwrite')}")


def make_spec(task: TaskSpec, seed: int, settings: dict[str, Any]) -> Spec:
    seed = whole_number("seed", seed, 0)
    chosen, recipe = configure(task, settings)
    chosen = chosen.prepared()
    config = read_config(chosen.config)
    check_buildable(config)
    if len(chosen.tokens()) != config.d_vocab:
        raise InputError(f"the task lists {len(chosen.tokens())} tokens, but its config has d_vocab={config.d_vocab}")
    return Spec(chosen, config, recipe, seed)


def _fit(trainer: Trainer, folder: Path | None, progress: bool) -> Run:
    spec = trainer.spec
    steps = spec.recipe.steps
    history: History = []
    threads = torch.get_num_threads()
    if folder and (folder / RESUME).exists():
        history, threads = _resume(trainer, folder)
    keeper = _InMemory() if folder is None else _OnDisk(folder)
    title = f"Training {task_name(type(spec.task))}"
    with torch_threads(threads), progress_bar(title, steps, show=progress) as advance:
        advance(trainer.step)
        _extend_history(history, trainer)
        while trainer.step < steps:
            loss = keeper.take_step(trainer, history)
            advance(1, f"(loss {loss:.4f}, {spec.task.progress(history[-1])})")
            _extend_history(history, trainer)
    return Run(spec, pd.DataFrame(history), steps, trainer.state(), keeper.checkpoints(spec.recipe))


def _extend_history(history: History, trainer: Trainer) -> None:
    recipe = trainer.spec.recipe
    is_due = trainer.step % recipe.eval_every == 0 or trainer.step == recipe.steps
    is_recorded = bool(history) and history[-1]["step"] == trainer.step  # before an interruption
    if is_due and not is_recorded:
        history.append(trainer.evaluate())


class _InMemory:
    """Keeps the checkpoints of a run that has no folder."""

    def __init__(self) -> None:
        self._states: dict[int, State] = {}

    def take_step(self, trainer: Trainer, history: History) -> float:
        if trainer.spec.recipe.keeps(trainer.step):
            self._states[trainer.step] = trainer.state()
        return trainer.advance()

    def checkpoints(self, recipe: Recipe) -> dict[int, State]:
        return self._states


class _OnDisk:
    """Writes a run's checkpoints to its folder, and every few seconds all that a restart needs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved_at = -RESUME_SECONDS

    def take_step(self, trainer: Trainer, history: History) -> float:
        """The weights before the step are written after it: only then is it known that they give a finite loss."""
        checkpoint = {}
        if trainer.spec.recipe.keeps(trainer.step):
            checkpoint[checkpoint_name(trainer.step)] = safetensors.torch.save(trainer.state())
        elif time.monotonic() - self._saved_at < RESUME_SECONDS:
            return trainer.advance()
        resume = _resume_file(trainer, history)
        self._saved_at = time.monotonic()
        loss = trainer.advance()
        if checkpoint:
            run_ledger(self._folder).add(checkpoint)
        write_files(self._folder, {RESUME: resume})
        return loss

    def checkpoints(self, recipe: Recipe) -> dict[int, Path]:
        return checkpoint_files(self._folder, recipe)


def _resume_file(trainer: Trainer, history: History) -> bytes:
    snapshot = trainer.snapshot()
    note = {
        "spec": trainer.spec.to_json(),
        "step": trainer.step,
        "history": history,
        "threads": torch.get_num_threads(),
        "checksum": content_hash(sorted(snapshot.items())),
    }
    return safetensors.torch.save(snapshot, {"training": json.dumps(note)})


def _resume(trainer: Trainer, folder: Path) -> tuple[History, int]:
    """Restore the trainer; give the history so far, and the number of threads that the run began with."""
    try:
        with safe_open(folder / RESUME, "pt") as file:
            note = json.loads(file.metadata()["training"])
        _require_same(folder, note["spec"], trainer.spec)
        snapshot = safetensors.torch.load((folder / RESUME).read_bytes())
        if "checksum" in note and note["checksum"] != content_hash(sorted(snapshot.items())):
            raise RuntimeError("it is not as Headwise wrote it")
        trainer.restore(note["step"], snapshot)
        return note["history"], note["threads"]
    except (SafetensorError, KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise InputError(f"{folder / RESUME} is damaged ({error}); delete it to start again") from error


def _require_same(folder: Path, found: dict[str, Any], spec: Spec) -> None:
    def flat(record: dict[str, Any]) -> dict[str, Any]:
        task = record["task"]
        return {
            "task": task["name"],
            "seed": record["seed"],
            **task["settings"],
            "biases": True,
            **record["recipe"],
            **record["config"],
        }

    stored = flat(found)
    for key, value in flat(spec.to_json()).items():
        if stored.get(key, value) == value:
            continue
        if isinstance(value, list):
            raise _taken(folder, f"a run with other {key}")
        raise _taken(folder, f"a run with {key}={stored[key]}, not {value}")
    if spec.data_digest and found.get("data_digest", spec.data_digest) != spec.data_digest:
        raise _taken(folder, _OTHER_DATA)
    if spec.code_digest and found.get("code_digest", spec.code_digest) != spec.code_digest:
        raise _taken(folder, _OTHER_CODE)
