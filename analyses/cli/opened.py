"""What a command line's MODEL and --data stand for."""

import atexit
import gc
import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from analyses.cli.task_package import require_our_tasks
from interp.data.batch import Batch
from interp.data.columns import column_named
from interp.data.datasets import DATASETS, check_examples, load_dataset
from interp.data.header import Naming
from interp.data.pairing import read_paired_rows
from interp.data.promptfile import Row
from interp.data.prompts import encode_rows
from interp.devices import checked_device
from interp.errors import InputError
from interp.flags import passed_to
from interp.measure.own_answers import with_own_answers
from interp.measure.selection import correct_examples
from interp.models.model import AnyModel
from interp.models.pretrained import load_pretrained

if TYPE_CHECKING:
    from tasks import Run, Task

# `tasks` is imported only once MODEL has turned out to need it, so that a user's own tasks.py does no harm to the
# analysis of a pretrained model. A test keeps these three in step with that package.
TASK_NAMES = (
    "addition", "max-list", "max-digits", "sort", "is-sorted", "memorize", "induction", "modular", "translation"
)  # fmt: skip
RUN_FILES = ("run.json", "checkpoints/resume.safetensors", "history.csv")
SPLITS = ("train", "validation", "test")

PromptFiles = Mapping[str, Sequence[Row]]
"""The rows of files that have been read already, by name."""


@dataclass(frozen=True, eq=False)
class OpenedModel:
    """The `Inputs` of a technique's command, whose methods are described there."""

    model: AnyModel
    task: "Task | None"
    given: Namespace
    prompt_files: PromptFiles = field(default_factory=dict)

    @classmethod
    def open(
        cls, name: str, given: Namespace, step: int | None = None, revision: str | None = None, *, hooked: bool = True
    ) -> "OpenedModel":
        """Unless it must be `hooked`, a run's model is its tensors alone, and TransformerLens is never imported."""
        device = checked_device(given.device)
        run = open_run(name, given)
        if run is None:
            return cls(_pretrained(name, given, revision), None, given)
        if revision:
            raise InputError(f"{name} has no revisions, since it is not on the hub; a run has --checkpoints")
        from tasks.registry import parse_settings
        from tasks.training.runs import model_state

        task = run.task_with(**parse_settings(given.set)) if Path(name).is_dir() else run.task
        if step is not None:
            run = run.at(step)
        if not hooked:
            return cls(model_state(run, device), task, given)
        model = run.model
        return cls(model if device.type == "cpu" else model.to(device), task, given)

    @property
    def has_task(self) -> bool:
        return self.task is not None

    def data(self, *, pairs: bool = False, examples: int | None = None) -> Batch:
        given = self.given
        if not given.data and self.task is None:
            raise InputError(f"a pretrained model needs --data: {', '.join(DATASETS)}, or a prompt file")
        batch = self._read(given.data or "test", pairs, examples, given.only_correct)
        if given.by:  # a wrong name is found out before the sweep
            column_named(given.by, batch[:1].to_frame().columns)
        return batch

    def pairs_if_any(self) -> Batch:
        try:
            return self.data(pairs=True)
        except InputError:
            return self.data()

    def reference(self) -> Batch | None:
        """A reference need not be answerable, so `--only-correct` leaves it whole."""
        if not self.given.reference:
            return None
        return self._read(self.given.reference, pairs=False, examples=None, only_correct=False)

    def validation(self, *, pairs: bool, examples: int | None = None) -> Batch | None:
        if self.task is None or self.given.data not in (None, "test", "train"):
            return None
        return self._read("validation", pairs, examples, self.given.only_correct)

    def training(self, examples: int) -> Batch | None:
        return None if self.task is None else self.task.data("train", examples)

    def _read(self, name: str, pairs: bool, examples: int | None, only_correct: bool) -> Batch:
        if is_prompt_file(name):
            return self._from_file(name, only_correct)
        drawn = self._drawn(name, pairs, self.given.examples or examples)
        if only_correct:
            return correct_examples(self.model, lambda _: drawn, None, self.given.executor)
        return drawn

    def _from_file(self, name: str, only_correct: bool) -> Batch:
        given = self.given
        rows = self.prompt_files.get(name) or _file_rows(name, given)

        def first_rows(limit: int | None) -> Batch:
            options = {"bos": given.bos, "literal": given.literal, "chat": given.chat, "system": given.system}
            options["chat_options"] = dict(given.chat_options or ())
            options |= {"shots": given.shots, "seed": given.seed}
            batch = encode_rows(rows, self.model, unequal=given.unequal, limit=limit, **options)
            if given.generate:
                return with_own_answers(self.model, batch, given.generate, given.executor)
            return batch

        if only_correct:
            batch = correct_examples(self.model, first_rows, given.examples, given.executor)
        else:
            batch = first_rows(given.examples)
        return batch if self.task is None else replace(batch, classes=self.task.classes())

    def _drawn(self, name: str, pairs: bool, examples: int | None) -> Batch:
        given = self.given
        count = {"examples": examples} if examples else {}
        if name in DATASETS:
            return load_dataset(name, self.model, seed=given.seed, bos=given.bos, **count)
        if self.task is None:
            raise InputError(f"only a task has a {name} split; use {', '.join(DATASETS)}, or a prompt file")
        draw = self.task.pairs if pairs else self.task.data
        return draw(cast(Any, name), seed=given.seed, **count)


def is_prompt_file(name: str | None) -> bool:
    """Of the value of `--data` or `--reference`."""
    return bool(name) and name not in (*DATASETS, *SPLITS)


def check_data(given: Namespace) -> PromptFiles:
    """A mistake in a prompt file, or too many examples, should not wait for a model to load or train."""
    files = {}
    for name in dict.fromkeys([given.data, given.reference]):
        if name in DATASETS:
            check_examples(given.examples or 1)
        elif is_prompt_file(name):
            if not Path(name).exists():
                raise InputError(f"{name!r} is neither a file nor one of {', '.join([*DATASETS, *SPLITS])}")
            files[name] = _file_rows(name, given)
    return files


def _file_rows(name: str, given: Namespace) -> Sequence[Row]:
    """`--columns` must fit the file of `--data`. Beside it, a reference may have either those names or ours."""
    strict = name == given.data or not is_prompt_file(given.data)
    naming = Naming.of(given.columns, strict=strict, template=given.template, records=given.records)
    corrupt = given.corrupt if name == given.data else None
    return read_paired_rows(Path(name), corrupt, naming, generating=bool(given.generate), literal=given.literal)


def is_of_task(name: str) -> bool:
    """Whether MODEL is a run folder, a task's name or `module:Class`, and so no pretrained model."""
    folder = Path(name)
    names_own_task = ":" in name and not folder.exists()
    return _is_run(folder) or name in TASK_NAMES or names_own_task


def open_run(name: str, given: Namespace) -> "Run | None":
    """The run that MODEL stands for, trained now if it is a task's name; None if it is a pretrained model."""
    if not is_of_task(name):
        return None
    require_our_tasks()
    from tasks.registry import configure, parse_settings
    from tasks.task import check_sample
    from tasks.training.loop import train_once
    from tasks.training.runs import PLANTED, load

    if given.data in (None, *SPLITS):
        check_sample("test", given.examples or 1, given.seed)
    if _is_run(Path(name)):
        run = load(Path(name), task=given.task)
        if run.spec.planted:
            print(f"Warning: {name} {PLANTED}, so what is found in it may not have been learnt.", file=sys.stderr)
        return run
    settings = parse_settings(given.set)
    configure(name, settings)
    return train_once(name, seed=given.seed, device=given.device, **settings)


def _is_run(folder: Path) -> bool:
    """A Hugging Face folder has a config, and may hold its trainer's logs under any name."""
    if not (folder / "config.json").exists():
        return any((folder / sign).exists() for sign in (*RUN_FILES, "model.safetensors"))
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return "headwise" in json.loads((folder / "run.json").read_bytes())["versions"]
    return (folder / "checkpoints/resume.safetensors").exists()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Importing Transformers makes millions of lasting objects. Searching them, then and at exit, takes seconds."""
    enabled = gc.isenabled()
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _pretrained(name: str, given: Namespace, revision: str | None) -> AnyModel:
    from transformers.utils import logging

    path = Path(name)
    if given.set:
        raise InputError(f"--set is for tasks, and {name!r} is none")
    if path.is_file():
        raise InputError(f"{name} is a file; MODEL is a folder or a name")
    if not path.exists() and len(path.parts) > 1 and (path.is_absolute() or path.parent.is_dir()):
        raise InputError(f"there is no folder {name}")
    logging.disable_progress_bar()  # this is the program, not a library, so the console is ours to keep quiet
    logging.set_verbosity_error()
    try:
        with _no_garbage_collection():
            return load_pretrained(name, revision=revision, **passed_to(load_pretrained, given))
    except InputError as error:
        if path.exists() or "cannot load" not in str(error):
            raise
        raise InputError(
            f"{str(error).rstrip('.')}. It is no run folder either, nor a task ({', '.join(TASK_NAMES)})"
        ) from error
