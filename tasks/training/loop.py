"""Training from start to finished run, through any number of interruptions."""

import hashlib
import json
import time
import warnings
from dataclasses import replace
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
from interp.models.config import Config
from interp.models.weight_names import State
from interp.progress import progress_bar
from tasks.registry import TASKS, TaskSpec, configure, from_settings, task_name
from tasks.task import require_flag
from tasks.training.data_digest import has_own_start, same_data, same_start, still_scores, with_digest
from tasks.training.recipe import Recipe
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
from tasks.training.runs import PLANTED, Run, Spec, is_planted, load, write_run
from tasks.training.trainer import DivergedError, Trainer, torch_threads

RESUME_SECONDS = 3.0
"""The most work that a kill can lose."""
_OTHER_DATA = "a run on other data: the task's code or files have changed since it was trained"
_OTHER_CODE = "a run of other code: the task's initial weights, schedule or data have changed since it was trained"


@exact
def train(
    task: TaskSpec,
    *,
    seed: Annotated[int, Flag("of the initial weights and the order of examples", metavar="N")] = 0,
    out: Folder | None = None,
    overwrite: Annotated[bool, Flag("replace the run that is there")] = False,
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
    overwrite, progress = require_flag("overwrite", overwrite), require_flag("progress", progress)
    return train_spec(
        make_spec(task, seed, settings), out=folder, overwrite=overwrite, device=device, progress=progress
    )


@exact
def train_spec(spec: Spec, *, out: Path | None, overwrite: bool, device: str, progress: bool) -> Run:
    if out and (overwrite or not (out / RUN).exists()):
        check_run_folder(out, spec.recipe)
    spec = spec if spec.data_digest or spec.code_digest else with_digest(spec)
    if out is None:
        return _fit(Trainer(spec, checked_device(device)), None, progress)
    if (out / RUN).exists() and not overwrite:
        return _finished(out, spec)
    trainer = Trainer(spec if overwrite else _as_begun(out, spec), checked_device(device))
    with locked(out):
        if overwrite:
            clear_run(out)
        elif (out / RUN).exists():
            raise InputError(f"another process has just finished a run in {out}")
        elif (out / WEIGHTS).exists() and not (out / RESUME).exists():
            raise _taken(out, f"a {WEIGHTS}")
        for draft in out.glob("checkpoints/.resume.safetensors.*.tmp"):  # of a write that a kill cut short
            draft.unlink()
        try:
            run = _fit(trainer, out, progress)
            write_run(out, run)
        except OSError as error:
            kept = "; the last checkpoint is kept, and the same command goes on from it" * (out / RESUME).exists()
            raise InputError(f"cannot write to {out}: {error.strerror or error}{kept}") from error
        except DivergedError as error:
            kept = f". The last good checkpoint is kept in {out / 'checkpoints'}" * (out / RESUME).exists()
            raise InputError(f"{error}{kept}") from error
    return run


def _as_begun(folder: Path, spec: Spec) -> Spec:
    """An unfinished run from a planted start can still be finished, with the shape and recipe that it began with."""
    found = resume_note(folder).get("spec")
    if not found or not is_planted(found) or found["task"]["name"] != task_name(type(spec.task)):
        return spec
    config, recipe = from_settings(Config, found["config"]), from_settings(Recipe, found["recipe"])
    _require_same(folder, found, begun := replace(spec, config=config, recipe=recipe, planted=True))
    warnings.warn(
        f"The unfinished run in {folder} {PLANTED}, and goes on with its own recipe. The task now starts from random "
        f"weights; for that, choose another folder or pass {option('overwrite')}.",
        stacklevel=5,
    )
    return begun


@exact
def train_once(task: TaskSpec, *, seed: int = 0, device: str = "cpu", **settings: Any) -> Run:
    """Train on first use, and keep the run in the user's cache."""
    spec = with_digest(make_spec(task, seed, settings))
    out = _cached(spec)
    if not out.exists():
        with_fewer_hashes = [replace(spec, code_digest=None), replace(spec, code_digest=None, data_digest=None)]
        out = next((folder for folder in map(_cached, with_fewer_hashes) if _serves(folder, spec)), out)
    was_finished = (out / RUN).exists()
    run = train_spec(spec, out=out, overwrite=False, device=device, progress=True)
    if was_finished and type(spec.task) in TASKS.values() and not still_scores(run, spec):  # our own code has changed
        return train_spec(spec, out=out, overwrite=True, device=device, progress=True)
    return run


def _serves(folder: Path, spec: Spec) -> bool:
    """Whether a run that an earlier Headwise cached is the one that is asked for."""
    if not (folder / RUN).exists():
        return folder.exists() and not has_own_start(spec)
    run = load(folder)
    return same_data(run, spec) and same_start(run, spec)


def _cached(spec: Spec) -> Path:
    record = spec.to_json()
    if spec.recipe.biases:  # so that runs that were cached without this field are still found
        del record["recipe"]["biases"]
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:10]
    return cache_folder() / "runs" / f"{task_name(type(spec.task)).replace(':', '-')}-seed{spec.seed}-{digest}"


def _finished(folder: Path, spec: Spec) -> Run:
    try:
        run = load(folder)
    except InputError:
        if not run_ledger(folder).is_whole():  # the files may be the user's, and no damaged run
            check_run_folder(folder, spec.recipe)
        raise
    _require_same(folder, run.spec.to_json(), spec)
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
    config = chosen.config()
    check_buildable(config)
    if len(chosen.tokens()) != config.d_vocab:
        raise InputError(f"the task lists {len(chosen.tokens())} tokens, but its config has d_vocab={config.d_vocab}")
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
            files, resume = {}, None
            if recipe.keeps(step) and folder:
                files[checkpoint_name(step)] = safetensors.torch.save(trainer.state())
            elif recipe.keeps(step):
                kept[step] = trainer.state()
            if folder and (files or time.monotonic() - saved_at >= RESUME_SECONDS):
                snapshot = trainer.snapshot()
                note = {"spec": spec.to_json(), "step": step, "history": history, "threads": threads}
                note["checksum"] = content_hash(sorted(snapshot.items()))
                resume = safetensors.torch.save(snapshot, {"training": json.dumps(note)})
                saved_at = time.monotonic()
            loss = trainer.advance()
            if folder and resume:  # only now is it known that these weights give a finite loss
                if files:
                    run_ledger(folder).add(files)
                write_files(folder, {RESUME: resume})
            advance(1, f"(loss {loss:.4f}, {spec.task.progress(history[-1])})")
    checkpoints = checkpoint_files(folder, recipe) if folder else kept
    return Run(spec, pd.DataFrame(history), recipe.steps, trainer.state(), checkpoints)


def _resume(trainer: Trainer, folder: Path) -> tuple[list[dict[str, float]], int]:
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

    theirs, ours = flat(found), flat(spec.to_json())
    if theirs["task"] == ours["task"] and is_planted(found) and not spec.planted:
        raise _taken(folder, f"a run that {PLANTED}, but {ours['task']} now starts from random weights")
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            what = f"other {key}" if isinstance(value, list) else f"{key}={theirs[key]}, not {value}"
            raise _taken(folder, f"a run with {what}")
    if spec.data_digest and found.get("data_digest", spec.data_digest) != spec.data_digest:
        raise _taken(folder, _OTHER_DATA)
    if spec.code_digest and found.get("code_digest", spec.code_digest) != spec.code_digest:
        raise _taken(folder, _OTHER_CODE)
