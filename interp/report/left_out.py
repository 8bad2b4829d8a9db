"""Nothing that a report wants can lose a result. What cannot be gathered or drawn is left out, with the reason."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from interp.errors import InputError, is_out_of_memory
from interp.report.views import Text, View

T = TypeVar("T")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, eq=False)
class LeftOut:
    """Stands for evidence, in a presenter or among tables, until a result is made of them."""

    note: str
    empty: object = None


def attempt(what: str, make: Callable[[], T], instead: Callable[[str], T]) -> T:
    """What `make` gives or, if it fails, what `instead` makes of a sentence that says why."""
    try:
        return make()
    except Exception as error:
        if is_out_of_memory(error):
            return instead(f"Left out of the report: {what}, for lack of memory.")
        reason = " ".join(str(error).split()).rstrip(".")[:300]
        if isinstance(error, InputError):
            return instead(f"Left out of the report: {what}, since {reason}.")
        note = f"Left out of the report: {what}, after an error ({type(error).__name__}: {reason})."
        warnings.warn(note, RuntimeWarning, stacklevel=2)  # it may be a fault of ours, which must not pass unseen
        return instead(note)


def evidence(what: str, empty: object = None) -> Callable[[Callable[Arguments, T]], Callable[Arguments, T]]:
    """For a function that fills a field of a presenter. If it fails, the field is `empty`, and the result says why.

    A function that gives tables by name has the `empty` value `{}`.
    """

    def instead(note: str) -> Any:
        return {what: LeftOut(note)} if isinstance(empty, dict) else LeftOut(note, empty)

    def guard(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        @wraps(function)
        def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
            return attempt(what, lambda: function(*arguments, **keywords), instead)

        return guarded

    return guard


def notes_of(values: Iterable[object]) -> list[str]:
    """Why each of the values that was left out is missing."""
    return [value.note for value in values if isinstance(value, LeftOut)]


def views_or_note(
    what: str, make: Callable[[], Sequence[View]], plain: Callable[[], Sequence[View]] = list
) -> list[View]:
    """Some views or, if they cannot be made, the reason and the `plain` ones."""
    return attempt(what, lambda: list(make()), lambda note: [Text(note), *views_or_note(what, plain)])
