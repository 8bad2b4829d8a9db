"""The files of a run folder: their names, the lock, and which of them are ours."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from interp.errors import InputError
from interp.ledger import Ledger, in_the_way, is_vacant, require_writable
from tasks.recipe import Recipe

RUN = "run.json"
WEIGHTS = "model.safetensors"
HISTORY = "history.csv"
RESUME = "checkpoints/resume.safetensors"
HISTORY_COLUMNS = ["step", "train_loss", "train_accuracy", "validation_loss", "validation_accuracy"]
_LOCK = ".lock"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)

Folder = str | os.PathLike[str]


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:07d}.safetensors"


def checkpoint_files(folder: Path, recipe: Recipe, before: int | None = None) -> dict[int, Path]:
    """Those that bear the name of a checkpoint that this recipe keeps. The user may keep others beside them."""
    matches = (re.fullmatch(r"step-([0-9]+)", path.stem) for path in folder.glob("checkpoints/*.safetensors"))
    steps = sorted({int(match[1]) for match in matches if match})
    paths = {step: folder / checkpoint_name(step) for step in steps if before is None or step < before}
    return {step: path.resolve() for step, path in paths.items() if recipe.keeps(step) and path.exists()}


def run_ledger(folder: Path) -> Ledger:
    """Of all but the resume file, which changes every few seconds and says itself what it is."""
    return Ledger(folder, "run", RUN)


def check_run_folder(folder: Path, recipe: Recipe, before: int | None = None) -> None:
    """Refuse unless a run can be written here with nothing of the user's lost."""
    checkpoints = map(checkpoint_name, checkpoint_files(folder, recipe, before))
    run_ledger(folder).check([RUN, WEIGHTS, HISTORY, *checkpoints])
    require_writable((folder / RESUME).parent)
    if not is_vacant(folder / RESUME) and not resume_note(folder):
        raise in_the_way(folder, [RESUME])


def clear_run(folder: Path, keep: Iterable[str] = ()) -> None:
    """Remove our files but these."""
    run_ledger(folder).keep_only(set(keep))
    if resume_note(folder):
        (folder / RESUME).unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so a killed process leaves none behind."""
    require_writable(folder)
    if not is_vacant(folder / _LOCK):
        raise in_the_way(folder, [_LOCK])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another process is writing the run in {folder}") from error
    with lock:
        yield


def _header(path: Path) -> dict[str, Any]:
    """Of a safetensors file, also of one that is cut short, which the library will not open."""
    with suppress(*_UNREADABLE), path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return dict(json.loads(file.read(min(size, 10**8))))
    return {}


def resume_note(folder: Path) -> dict[str, Any]:
    with suppress(*_UNREADABLE):
        note = json.loads(_header(folder / RESUME)["__metadata__"]["training"])
        if "recipe" in note["spec"] and not (folder / RESUME).is_symlink():
            return dict(note)
    return {}
