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
from tasks.lens_config import read_config
from tasks.recipe import Recipe
from tasks.registry import TASKS, TaskSpec, from_settings, is_loaded, settings_of, task_class, task_name, with_settings
from tasks.task import Task, require_flag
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
    resume_note,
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
        record = {"task": task, "config": asdict(self.config), "recipe": asdict(self.recipe), "seed": self.seed}
        if self.data_digest:
            record["data_digest"] = self.data_digest
        if self.code_digest:
            record["code_digest"] = self.code_digest
        if task["name"] in ONCE_PLANTED and not self.planted:
            record["start"] = "random"
        return json.loads(json.dumps(record))


def is_planted(record: Mapping[str, Any]) -> bool:
    task = record["task"]
    one_head = task["name"] == "max-digits" and task["settings"].get("heads") == 1
    return task["name"] in ONCE_PLANTED and record.get("start") != "random" and not one_head


def refuse_planted(folder: Path, record: Mapping[str, Any]) -> None:
    """A run from such a start opens, but `train` neither goes on with one nor takes it for its own."""
    if is_planted(record):
        raise InputError(
            f"{folder} holds a run that {PLANTED}, but {record['task']['name']} now starts from random weights; "
            "train into another folder"
        )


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
        step = int(step)
        if step == self.step:
            return self
        earlier = {kept: source for kept, source in self._checkpoints.items() if kept < step}
        return Run(self.spec, self.history[self.history.step <= step], step, self._checkpoint(step), earlier)

    def task_with(self, **settings: Any) -> Task:
        """The task with other settings, such as longer inputs, that the same model can take."""
        task = with_settings(self.task, settings)
        same_shape = read_config(task.config) == read_config(self.task.config)
        if not same_shape or list(task.tokens()) != list(self.task.tokens()):
            raise InputError(f"{', '.join(settings)} cannot all be changed after training: the model would differ")
        return task

    def save(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Write the run's folder, with the model's weights as they now are."""
        folder = as_path("folder", folder)
        overwrite = require_flag("overwrite", overwrite)
        with locked(folder):
            check_run_folder(folder, self.spec.recipe, self.step)
            if not overwrite and any((folder / name).exists() for name in (RUN, WEIGHTS, RESUME)):
                raise InputError(f"{folder} already holds a run; choose another folder, or pass {option('overwrite')}")
            write_run(folder, self)

    def __repr__(self) -> str:
        text = f"Run of {self.task!r}, seed {self.spec.seed}, {self.step} steps"
        if len(self.history):
            text += f", {self.task.progress(self.history.iloc[-1].to_dict())}"
        return f"<{text}>"

    def _checkpoint(self, step: int) -> State:
        source = self._checkpoints[step]
        if not isinstance(source, Path):
            return source
        return read_weights(source.parents[1], f"{source.parent.name}/{source.name}", self.spec.config)

    def _current_state(self) -> State:
        if "model" not in vars(self):
            return self._state
        state = read_state(self.model)
        if "unembed.b_U" in state and state["unembed.b_U"].any():
            raise InputError("this model's unembed.b_U is no longer zero, and a run folder cannot hold it")
        return {name: state[name].cpu().contiguous() for name in shapes(self.spec.config)}


def backend_for(run: Run, batch: Batch, device: torch.device) -> Backend:
    return choose_backend(model_for(run, device), batch)


def model_for(run: Run, device: torch.device) -> object:
    """The run's weights alone, which spares importing TransformerLens, unless its model is already in use."""
    return run.model if "model" in vars(run) else model_state(run, device)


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
    task: Annotated[TaskSpec | None, Flag(metavar="MODULE:CLASS")] = None,
) -> Run:
    """Open a run folder.

    Args:
        folder: What `train` or `run.save` wrote.
        task: For a run of your own task, its class or `"module:Class"`, unless that module is already imported.

    Returns:
        A `Run`.
    """
    folder = as_path("folder", folder)
    note = {} if (folder / RUN).exists() else resume_note(folder)
    if note and is_planted(note["spec"]):
        return _at_last_checkpoint(folder, note)
    record = _read_record(folder)
    kind = _allowed_task(folder, record, task)
    with _reading(folder / RUN):
        spec = _recorded_spec(record, kind)
        step = int(record["step"])
    history = _read_history(folder / HISTORY)
    state = read_weights(folder, WEIGHTS, spec.config)
    return Run(spec, history, step, state, checkpoint_files(folder, spec.recipe, step))


def _at_last_checkpoint(folder: Path, note: Mapping[str, Any]) -> Run:
    """An unfinished run from a planted start, which nothing will finish."""
    with _reading(folder / RESUME):
        spec = _recorded_spec(note["spec"], task_class(note["spec"]["task"]["name"]))
        history = pd.DataFrame(note["history"])
    checkpoints = checkpoint_files(folder, spec.recipe)
    if not checkpoints:
        refuse_planted(folder, note["spec"])
    step = max(checkpoints)
    del checkpoints[step]
    state = read_weights(folder, checkpoint_name(step), spec.config)
    return Run(spec, history[history.step <= step], step, state, checkpoints)


def _read_record(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run folder: there is no such folder")
    if not (folder / RUN).is_file():
        if (folder / RESUME).is_file():
            raise InputError(f"the run in {folder} is unfinished; the command that began it will finish it")
        raise InputError(f"{folder} is not a run folder: it has no {RUN}")
    with _reading(folder / RUN):
        record: dict[str, Any] = json.loads((folder / RUN).read_bytes())
        version = int(record["format"])
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}, but this Headwise reads format {FORMAT}; upgrade Headwise")
    return record


def _allowed_task(folder: Path, record: Mapping[str, Any], given: TaskSpec | None) -> type[Task]:
    """Importing runs code, so a module that a folder names is imported only if the user names it too."""
    with _reading(folder / RUN):
        name = str(record["task"]["name"])
    if given is None and not is_loaded(name):
        raise InputError(
            f"{folder} was trained on the task {name}; to let that code be imported, pass {option('task', name)}"
        )
    kind = task_class(name if given is None else given)
    if name in TASKS and task_name(kind) in TASKS and task_name(kind) != name:
        raise InputError(f"{folder} was trained on the task {name}, not {task_name(kind)}")
    return kind


def _recorded_spec(record: Mapping[str, Any], kind: type[Task]) -> Spec:
    config = from_settings(Config, record["config"])
    recipe = from_settings(Recipe, record["recipe"])
    check_buildable(config)
    task = from_settings(kind, record["task"]["settings"])
    if len(task.tokens()) != config.d_vocab:
        raise InputError(f"the task has {len(task.tokens())} tokens, but the model {config.d_vocab}")
    data_digest = record.get("data_digest")
    return Spec(
        task,
        config,
        recipe,
        seed=int(record["seed"]),
        data_digest=str(data_digest) if data_digest else None,
        planted=is_planted(record),
        code_digest=record.get("code_digest"),
    )


def _read_history(path: Path) -> pd.DataFrame:
    with _reading(path):
        history = pd.read_csv(io.BytesIO(path.read_bytes()), float_precision="round_trip")
        if not len(history) or history[HISTORY_COLUMNS].astype(float).isna().any(axis=None):
            raise InputError("some values are missing")
    return history


def as_run(run: object) -> Run:
    """A run, or the one in a folder."""
    if isinstance(run, str | os.PathLike):
        return load(run)
    if not isinstance(run, Run):
        raise InputError(f"expected a run, as hw.train gives, or a run folder, not {shown(run)}")
    return run


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise InputError(f"{path} is damaged: {cause}") from error
