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
from interp.data.promptfile import Row, read_rows
from interp.data.prompts import encode_rows
from interp.devices import checked_device
from interp.errors import InputError
from interp.flags import passed_to
from interp.measure.selection import correct_examples
from interp.models.lens import Model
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


@dataclass(frozen=True, eq=False)
class OpenedModel:
    model: Model
    task: "Task | None"
    given: Namespace
    files: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """Prompt files that have been read already, by name."""

    @classmethod
    def open(
        cls, name: str, given: Namespace, step: int | None = None, revision: str | None = None, *, hooked: bool = True
    ) -> "OpenedModel":
        """Unless it must be `hooked`, a run's model is its tensors alone, and TransformerLens is never imported."""
        device, run = checked_device(given.device), open_run(name, given)
        if run is None:
            return cls(_pretrained(name, given, revision), None, given)
        if revision:
            raise InputError(f"{name} has no revisions, since it is not on the hub; a run has --checkpoints")
        from tasks.registry import parse_settings
        from tasks.training.runs import model_state

        task = run.task_with(**parse_settings(given.set)) if Path(name).is_dir() else run.task
        run = run if step is None else run.at(step)
        if not hooked:
            return cls(model_state(run, device), task, given)
        model = run.model
        return cls(model if device.type == "cpu" else model.to(device), task, given)

    def data(self, name: str | None = None, *, pairs: bool = False, examples: int | None = None) -> Batch:
        """The examples of `--data`, or of another name or file. With `pairs`, a task's have corrupt partners.

        `examples` is how many of a task or a built-in data set to take if the user did not say. Another name is a
        reference, which need not be answerable, so `--only-correct` leaves it whole.
        """
        batch = self._read(name, pairs, examples, self.given.only_correct and name is None)
        if self.given.by and name is None:  # found out before the sweep
            column_named(self.given.by, batch[:1].to_frame().columns)
        return batch

    def _read(self, name: str | None, pairs: bool, examples: int | None, only_correct: bool) -> Batch:
        given = self.given
        name = name or given.data or ("test" if self.task else None)
        if name is None:
            raise InputError(f"a pretrained model needs --data: {', '.join(DATASETS)}, or a prompt file")
        if name in DATASETS or name in SPLITS:
            drawn = self._drawn(name, pairs, given.examples or examples)
            return correct_examples(self.model, lambda _: drawn, None, given.executor) if only_correct else drawn
        rows = self.files.get(name) or _file_rows(name, given)

        def first(limit: int | None) -> Batch:
            options = {"bos": given.bos, "literal": given.literal, "chat": given.chat}
            return encode_rows(rows, self.model, drop_unequal=given.unequal == "drop", limit=limit, **options)

        wanted = given.examples
        batch = correct_examples(self.model, first, wanted, given.executor) if only_correct else first(wanted)
        return batch if self.task is None else replace(batch, classes=self.task.classes())

    def _drawn(self, name: str, pairs: bool, examples: int | None) -> Batch:
        given, count = self.given, {"examples": examples} if examples else {}
        if name in DATASETS:
            return load_dataset(name, self.model, seed=given.seed, bos=given.bos, **count)
        if self.task is None:
            raise InputError(f"only a task has a {name} split; use {', '.join(DATASETS)}, or a prompt file")
        return (self.task.pairs if pairs else self.task.data)(cast(Any, name), seed=given.seed, **count)

    def pairs_if_any(self) -> Batch:
        """With corrupt partners and wrong answers, unless the task can supply none."""
        try:
            return self.data(pairs=True)
        except InputError:
            return self.data()

    def validation(self, pairs: bool, examples: int | None = None) -> Batch | None:
        """A task's validation examples, if others of its own are being analysed."""
        own = self.task and self.given.data in (None, "test", "train")
        return self._read("validation", pairs, examples, self.given.only_correct) if own else None


def check_data(name: str, given: Namespace) -> Sequence[Row]:
    """A mistake in a prompt file, or too many examples, should not wait for a model to load or train.

    Gives a file's rows.
    """
    if name in DATASETS:
        check_examples(given.examples or 1)
    elif name not in SPLITS:
        if not Path(name).exists():
            raise InputError(f"{name!r} is neither a file nor one of {', '.join([*DATASETS, *SPLITS])}")
        return _file_rows(name, given)
    return ()


def _file_rows(name: str, given: Namespace) -> Sequence[Row]:
    """`--columns` must fit the file of `--data`. Beside it, a reference may have either those names or ours."""
    strict = name == given.data or given.data in (None, *DATASETS, *SPLITS)
    return read_rows(Path(name), Naming.of(given.columns, strict=strict))


def open_run(name: str, given: Namespace) -> "Run | None":
    """The run that MODEL stands for, trained now if it is a task's name; None if it is a pretrained model."""
    folder = Path(name)
    is_run = _is_run(folder)
    if not is_run and name not in TASK_NAMES and (":" not in name or folder.exists()):
        return None
    require_our_tasks()
    from tasks.registry import configure, parse_settings
    from tasks.task import check_sample
    from tasks.training.loop import train_once
    from tasks.training.runs import PLANTED, load

    if given.data in (None, *SPLITS):
        check_sample("test", given.examples or 1, given.seed)
    if is_run:
        if (run := load(folder, task=given.task)).spec.planted:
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


def _pretrained(name: str, given: Namespace, revision: str | None) -> Model:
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
