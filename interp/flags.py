"""Command lines from signatures. A parameter with a `Flag` is declared once, for the function and the command.

    def ablate(..., seed: Annotated[int, Flag("of the intervals", metavar="N")] = 0)   # gives --seed N

The parser is argparse's own, because users' scripts abbreviate flags, and read a mistake as one line.
"""

import inspect
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints


class Flag:
    """`settings` go to `add_argument`. The parameter gives the default, a `Literal`'s choices and a number's type."""

    def __init__(self, about: str, name: str | None = None, **settings: Any) -> None:
        self.about, self.name, self.settings = about, name, settings


class Parser(ArgumentParser):
    """Reports a usage mistake like any other: one line, exit status 2."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def add_flags(parser: ArgumentParser, *functions: Callable[..., object]) -> None:
    """An option that several of the functions have is one flag, as the first declares it."""
    seen = set[str]()
    for name, kind, default, flag in (found for function in functions for found in _flags(function)):
        if name in seen:
            continue
        seen.add(name)
        spelt, about = name.replace("_", "-"), flag.about
        settings: dict[str, Any] = {"dest": name, "default": default}
        if default is inspect.Parameter.empty:
            settings = {"dest": name, "required": True}
        elif isinstance(default, bool):
            spelt, settings["action"] = (f"no-{spelt}", "store_false") if default else (spelt, "store_true")
        elif default is not None:
            about += " (default %(default)s)"
        if get_origin(kind) is Literal:
            settings["choices"] = get_args(kind)
        elif kind in (int, float):
            settings["type"] = kind
        parser.add_argument(flag.name or f"--{spelt}", help=about, **settings | flag.settings)


def passed_to(function: Callable[..., object], given: Namespace, **converted: Any) -> dict[str, Any]:
    """The function's keyword arguments, from a command line that has its flags. The `converted` replace theirs."""
    return {name: getattr(given, name) for name, *_ in _flags(function)} | converted


def command_line(prog: str, argv: Sequence[object] | None) -> str:
    return f"{prog} {shlex.join(map(str, sys.argv[1:] if argv is None else argv))}"


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return whole_number


def _flags(function: Callable[..., object]) -> Iterator[tuple[str, object, object, Flag]]:
    hints = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        for flag in getattr(hints.get(name), "__metadata__", ()):
            if isinstance(flag, Flag):
                yield name, get_args(hints[name])[0], parameter.default, flag
