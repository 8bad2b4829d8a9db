"""Tasks by name, and settings from text."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields, replace
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, TypeVar, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from interp.errors import InputError, require_choice, shown
from tasks.addition import Addition
from tasks.induction import Induction
from tasks.is_sorted import IsSorted
from tasks.max_digits import MaxDigits
from tasks.max_list import MaxList
from tasks.memorize import Memorize
from tasks.modular import Modular
from tasks.recipe import Recipe
from tasks.sort import Sort
from tasks.task import Task
from tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "addition": Addition,
    "max-list": MaxList,
    "max-digits": MaxDigits,
    "sort": Sort,
    "is-sorted": IsSorted,
    "memorize": Memorize,
    "induction": Induction,
    "modular": Modular,
    "translation": Translation,
}

TaskSpec = str | Task | type[Task]
"""A built-in task's name, `module:Class`, a task class, or a task."""

T = TypeVar("T")


def task_class(spec: TaskSpec) -> type[Task]:
    if not isinstance(spec, str):
        found: Any = type(spec) if isinstance(spec, Task) else spec
    elif ":" not in spec:
        require_choice("task", spec, TASKS)
        found = TASKS[spec]
    else:
        module, _, name = spec.partition(":")
        try:
            found = getattr(_import(module), name)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise InputError(f"cannot import the task {spec!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{shown(spec)} is not a subclass of tasks.Task, nor a task's name: {', '.join(TASKS)}")
    if found.__abstractmethods__:
        raise InputError(f"the task {found.__name__} must define {', '.join(sorted(found.__abstractmethods__))}")
    return found


def _import(module: str) -> ModuleType:
    """`python -m` has the working folder on its path, but the `headwise` script does not. Last, it hides no package."""
    package = module.partition(".")[0]
    is_installed = package in sys.modules or importlib.util.find_spec(package) is not None
    if not is_installed and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(module)


def task_name(kind: type[Task]) -> str:
    return next((name for name, known in TASKS.items() if known is kind), f"{kind.__module__}:{kind.__name__}")


def is_loaded(name: str) -> bool:
    """Whether the task's class can be had without importing anything."""
    module, colon, _ = name.partition(":")
    return not colon or module in sys.modules


def configure(spec: TaskSpec, settings: Mapping[str, Any]) -> tuple[Task, Recipe]:
    """A task and its recipe, with settings for either. Values may be text, as from a command line."""
    kind = task_class(spec)
    task_keys = list(defaults(kind))
    for key in settings:
        require_choice("setting", key, [*task_keys, *defaults(Recipe)])
    task_settings = settings_of(spec) if isinstance(spec, Task) else {}
    task_settings |= {key: value for key, value in settings.items() if key in task_keys}
    recipe_settings = {key: value for key, value in settings.items() if key not in task_keys}
    task = from_settings(kind, task_settings)
    return task, with_settings(task.recipe(), recipe_settings)


def settings_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields by key. A field such as `data_`, whose key would hide a method, ends in an underscore."""
    return {name.removesuffix("_"): item for name, item in asdict(value).items()}


def defaults(kind: type) -> dict[str, Any]:
    """The settings that a user may give. Fields with `repr=False` are those that `Task.prepared` fills in."""
    return {field.name.removesuffix("_"): field.default for field in fields(kind) if field.repr}


def from_settings(kind: type[T], settings: Mapping[str, Any]) -> T:
    typed = _typed(kind, settings)
    for field in fields(kind):  # type: ignore[arg-type]
        if field.init and field.name not in typed and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"the setting {field.name} has no default, and no value is given")
    return kind(**typed)


def with_settings(value: T, settings: Mapping[str, Any]) -> T:
    return replace(value, **_typed(type(value), settings))  # type: ignore[type-var]


def parse_settings(pairs: Sequence[str]) -> dict[str, str]:
    """`--set` arguments."""
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f"--set takes KEY=VALUE, not {pair!r}")
    return {key.strip().replace("-", "_"): value for key, _, value in (pair.partition("=") for pair in pairs)}


def _typed(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    names = {f.name.removesuffix("_"): f.name for f in fields(kind)}
    hints = get_type_hints(kind)
    typed = {}
    for key, value in settings.items():
        if key not in names:
            choices = ", ".join(defaults(kind))
            raise InputError(f"unknown setting {key!r}; " + (f"choose from {choices}" if choices else "there are none"))
        typed[names[key]] = _validated(key, value, hints[names[key]])
    return typed


def _validated(key: str, value: Any, hint: Any) -> Any:
    if isinstance(value, PurePath):
        value = str(value)
    elif isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    absent = type(None) in getattr(hint, "__args__", ()) and str(value).lower() == "none"
    try:
        return TypeAdapter(hint).validate_python(None if absent else value)
    except ValidationError as error:
        raise InputError(f"{key}={shown(value)} is not valid: {error.errors()[0]['msg'].lower()}") from error
