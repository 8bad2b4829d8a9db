"""A trained model with all that made it, and its folder on disk."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError

from interp.arithmetic import exact
from interp.backends.backend import Backend
from interp.backends.build import build, check_buildable
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.errors import InputError, option, require_choice, shown
from interp.files import csv_bytes, json_bytes, versions
from interp.flags import Flag
from interp.ledger import as_path
from interp.models.adapters.model_state import ModelState
from interp.models.config import Config
from interp.models.lens import LensModule
from interp.models.state import check_state, read_state
from interp.models.weight_names import State, shapes
from tasks.registry import TASKS, TaskSpec, from_settings, is_loaded, settings_of, task_class, task_name, with_settings
from tasks.task import Task, require_flag
from tasks.training.recipe import Recipe
from tasks.training.run_files import (
    HISTORY,
    HISTORY_COLUMNS,
    RESUME,
    RUN,
    WEIGHTS,
    Folder,
    check_run_folder,
    checkpoint_files,
    checkpoint_name,
    clear_run,
    locked,
    run_ledger,
)

FORMAT = 1
ONCE_PLANTED = ("max-list", "max-digits", "sort", "is-sorted")
"""A stored run of one of these tasks began with structure in its weights, unless it says `"start": "random"`."""
PLANTED = "began from weights into which part of the mechanism was built"


@dataclass(frozen=True)
class Spec:
    """All that decides a run's weights."""

    task: Task
    config: Config
    recipe: Recipe
    seed: int
    data_digest: str | None = None
    """A hash of the task's data, where that comes from the user's code or files."""
    planted: bool = False
    code_digest: str | None = None
    """A hash of what else a user's task decides: the initial weights and the schedule."""

    def to_json(self) -> dict[str, Any]:
        task = {"name": task_name(type(self.task)), "settings": settings_of(self.task)}
        whole = {"task": task, "config": asdict(self.config), "recipe": asdict(self.recipe), "seed": self.seed}
        whole |= {"data_digest": self.data_digest} if self.data_digest else {}
        whole |= {"code_digest": self.code_digest} if self.code_digest else {}
        whole |= {"start": "random"} if task["name"] in ONCE_PLANTED and not self.planted else {}
        return json.loads(json.dumps(whole))


def is_planted(record: Mapping[str, Any]) -> bool:
    task = record["task"]
    one_head = task["name"] == "max-digits" and task["settings"].get("heads") == 1
    return task["name"] in ONCE_PLANTED and record.get("start") != "random" and not one_head


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained model with its task, as `train` and `load` give it.

    Attributes:
        history: Loss and accuracy on training and validation data, by step.
        step: How many steps it was trained for.
    """

    spec: Spec
    history: pd.DataFrame
    step: int
    _state: State
    _checkpoints: Mapping[int, State | Path] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """The task. `task.data(split, examples)` and `task.pairs(split, examples)` give examples to analyse."""
        return self.spec.task

    @cached_property
    @exact
    def model(self) -> LensModule:
        """The TransformerLens model."""
        return build(self.spec.config, self._state, self.task)

    @property
    def steps(self) -> list[int]:
        """The training steps whose weights `at` can give."""
        return sorted({*self._checkpoints, self.step})

    def at(self, step: int) -> "Run":
        """The run as it stood at a checkpoint."""
        require_choice("checkpoint", step, self.steps)
        if (step := int(step)) == self.step:
            return self
        earlier = {kept: source for kept, source in self._checkpoints.items() if kept < step}
        return Run(self.spec, self.history[self.history.step <= step], step, self._checkpoint(step), earlier)

    def task_with(self, **settings: Any) -> Task:
        """The task with other settings, such as longer inputs, that the same model can take."""
        task = with_settings(self.task, settings)
        if task.config() != self.task.config() or list(task.tokens()) != list(self.task.tokens()):
            raise InputError(f"{', '.join(settings)} cannot all be changed after training: the model would differ")
        return task

    def save(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Write the run's folder, with the model's weights as they now are."""
        folder, overwrite = as_path("folder", folder), require_flag("overwrite", overwrite)
        with locked(folder):
            check_run_folder(folder, self.spec.recipe, self.step)
            if not overwrite and any((folder / name).exists() for name in (RUN, WEIGHTS, RESUME)):
                raise InputError(f"{folder} already holds a run; choose another folder, or pass {option('overwrite')}")
            write_run(folder, self)

    def __repr__(self) -> str:
        reached = f", {self.task.progress(self.history.iloc[-1].to_dict())}" if len(self.history) else ""
        return f"<Run of {self.task!r}, seed {self.spec.seed}, {self.step} steps{reached}>"

    def _checkpoint(self, step: int) -> State:
        source = self._checkpoints[step]
        if not isinstance(source, Path):
            return source
        return read_weights(source.parents[1], f"{source.parent.name}/{source.name}", self.spec.config)

    def _current_state(self) -> State:
        if "model" not in vars(self):
            return self._state
        state, names = read_state(self.model), shapes(self.spec.config)
        if "unembed.b_U" in state and state["unembed.b_U"].any():
            raise InputError("this model's unembed.b_U is no longer zero, and a run folder cannot hold it")
        return {name: state[name].cpu().contiguous() for name in names}


def backend_for(run: Run, batch: Batch, device: torch.device) -> Backend:
    """The engine on the run's weights, which spares importing TransformerLens unless the model is already in use."""
    return choose_backend(run.model if "model" in vars(run) else model_state(run, device), batch)


def model_state(run: Run, device: torch.device) -> ModelState:
    return ModelState(run.spec.config, {name: tensor.to(device) for name, tensor in run._state.items()}, run.task)


def write_run(folder: Path, run: Run) -> None:
    """`run.json` goes last: a folder that has one is finished."""
    files = {
        checkpoint_name(step): safetensors.torch.save(run._checkpoint(step))
        for step, source in run._checkpoints.items()
        if source != (folder / checkpoint_name(step)).resolve()
    }
    record = {"format": FORMAT, **run.spec.to_json(), "step": run.step, "versions": versions()}
    files |= {
        WEIGHTS: safetensors.torch.save(run._current_state()),
        HISTORY: csv_bytes(run.history),
        RUN: json_bytes(record),
    }
    kept = [*map(checkpoint_name, run._checkpoints)]
    run_ledger(folder).replace(files, kept)
    clear_run(folder, keep=[*files, *kept])


def read_weights(folder: Path, name: str, config: Config) -> State:
    path = folder / name
    try:
        content = path.read_bytes()
        state = safetensors.torch.load(content)
        check_state(config, state)
        if not all(tensor.is_floating_point() and tensor.isfinite().all() for tensor in state.values()):
            raise InputError("some weights are not finite numbers")
    except (OSError, SafetensorError, InputError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    run_ledger(folder).require_intact(name, content)
    return {key: tensor.float() for key, tensor in state.items()}


@exact
def load(
    folder: Folder,
    *,
    task: Annotated[TaskSpec | None, Flag("allow importing your own task", metavar="MODULE:CLASS")] = None,
) -> Run:
    """Open a run folder.

    Args:
        folder: What `train` or `run.save` wrote.
        task: For a run of your own task, its class or `"module:Class"`, unless that module is already imported.

    Returns:
        A `Run`.
    """
    folder = as_path("folder", folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run folder: there is no such folder")
    if not (folder / RUN).is_file():
        if (folder / RESUME).is_file():
            raise InputError(f"the run in {folder} is unfinished; the command that began it will finish it")
        raise InputError(f"{folder} is not a run folder: it has no {RUN}")
    with _reading(folder / RUN):
        record = json.loads((folder / RUN).read_bytes())
        version = int(record["format"])
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}, but this Headwise reads format {FORMAT}; upgrade Headwise")
    with _reading(folder / RUN):
        name = str(record["task"]["name"])
    if task is None and not is_loaded(name):
        raise InputError(
            f"{folder} was trained on the task {name}; to let that code be imported, pass {option('task', name)}"
        )
    kind = task_class(name if task is None else task)
    if name in TASKS and task_name(kind) in TASKS and task_name(kind) != name:
        raise InputError(f"{folder} was trained on the task {name}, not {task_name(kind)}")
    with _reading(folder / RUN):
        config, recipe = from_settings(Config, record["config"]), from_settings(Recipe, record["recipe"])
        check_buildable(config)
        settings, digest = record["task"]["settings"], record.get("data_digest")
        seed, digest = int(record["seed"]), digest and str(digest)
        spec = Spec(
            from_settings(kind, settings), config, recipe, seed, digest, is_planted(record), record.get("code_digest")
        )
        step = int(record["step"])
        if len(spec.task.tokens()) != config.d_vocab:
            raise InputError(f"the task has {len(spec.task.tokens())} tokens, but the model {config.d_vocab}")
    with _reading(folder / HISTORY):
        history = pd.read_csv(io.BytesIO((folder / HISTORY).read_bytes()), float_precision="round_trip")
        if not len(history) or history[HISTORY_COLUMNS].astype(float).isna().any(axis=None):
            raise InputError("some values are missing")
    return Run(spec, history, step, read_weights(folder, WEIGHTS, config), checkpoint_files(folder, recipe, step))


def as_run(run: object) -> Run:
    """A run, or the one in a folder."""
    if isinstance(run, str | os.PathLike):
        return load(run)
    if not isinstance(run, Run):
        raise InputError(f"expected a run, as tasks.train gives, or a run folder, not {shown(run)}")
    return run


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{path} is damaged: {cause}") from error
