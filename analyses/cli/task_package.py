"""`tasks` is a common name, and Python prefers a file of the user's that has it."""

from importlib.util import find_spec
from pathlib import Path

from interp.errors import InputError


def require_our_tasks() -> None:
    found = find_spec("tasks")
    origin = Path(found.origin) if found and found.origin else None
    ours = Path(__file__).resolve().parents[2] / "tasks" / "__init__.py"
    if origin is None or origin.resolve() != ours:
        raise InputError(
            f"training and run folders need Headwise's package `tasks`, but {origin or 'a folder of that name'} hides "
            "it; rename that, or work from another folder"
        )
