"""Command lines from signatures. An option is declared and described once, for the function and the command.

    def trace(..., draws: Annotated[int, Flag(metavar="N")] = 10)   # gives --draws N

Its `--help` is its entry under `Args:` in the docstring. An option that several functions share has its words in its
type instead: `Seed = Annotated[int, "Fixes any random choice.", Flag(metavar="N")]`.
"""

import inspect
import re
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

_ARGS = re.compile(r"^Args:\n(.*?)(?:\n\n|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^    (\w+): (.*?)(?=\n    \w|\Z)", re.MULTILINE | re.DOTALL)


class Flag:
    """`settings` go to `add_argument`. The parameter gives the default, a `Literal`'s choices and a number's type.

    `about` is for a flag that no docstring describes, or that is written otherwise than in Python. `name` is for one
    that is not spelt as its parameter is.
    """

    def __init__(self, about: str | None = None, name: str | None = None, **settings: Any) -> None:
        self.about = about
        self.name = name
        self.settings = settings


class Parser(ArgumentParser):
    """Takes no abbreviated flags, and reports a usage mistake like any other: one line, exit status 2."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def changed_flags(self, given: Namespace) -> dict[str, str]:
        """The spelling of each flag that is not at its default, by the option's name in Python."""
        flags = [action for action in self._actions if action.option_strings and action.dest in given]
        flags = [flag for flag in flags if flag.const is None or flag.const == getattr(given, flag.dest)]
        return {flag.dest: flag.option_strings[0] for flag in flags if getattr(given, flag.dest) != flag.default}


@dataclass(frozen=True)
class _Option:
    name: str
    kind: object
    default: object
    flag: Flag


def add_flags(parser: ArgumentParser, *functions: Callable[..., object]) -> None:
    """An option that several of the functions have is as the first declares it. It may have several flags."""
    seen = set[str]()
    for function in functions:
        described = descriptions(function)
        for option in [option for option in _options(function) if option.name not in seen]:
            seen.add(option.name)
            about = option.flag.about or described.get(option.name, "")
            parser.add_argument(_spelling(option), help=_help(option, about), **_settings(option))


def passed_to(function: Callable[..., object], given: Namespace, **converted: Any) -> dict[str, Any]:
    """The function's keyword arguments, from a command line that has its flags. The `converted` replace theirs."""
    return {option.name: getattr(given, option.name) for option in _options(function)} | converted


def descriptions(function: Callable[..., object]) -> dict[str, str]:
    """What is said of each parameter: under `Args:` in the docstring, or else by a text in its `Annotated` type."""
    described = {}
    for name, parameter in inspect.signature(function).parameters.items():
        for note in getattr(parameter.annotation, "__metadata__", ()):
            if isinstance(note, str):
                described[name] = note
    if section := _ARGS.search(inspect.getdoc(function) or ""):
        described.update(_ENTRY.findall(section[1]))
    return described


def with_args(docstring: str, described: dict[str, str]) -> str:
    """The docstring with this under `Args:`, which is added before `Returns:` if it has none."""
    entries = "".join(f"    {name}: {text}\n" for name, text in described.items())
    section = f"Args:\n{entries}\n"
    if found := _ARGS.search(docstring):
        return docstring[: found.start()] + section + docstring[found.end() :]
    summary, heading, returned = docstring.partition("Returns:")
    return f"{summary.rstrip()}\n\n{section}{heading}{returned}"


def command_line(prog: str, argv: Sequence[object] | None) -> str:
    return f"{prog} {shlex.join(map(str, sys.argv[1:] if argv is None else argv))}"


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return whole_number


def _options(function: Callable[..., object]) -> Iterator[_Option]:
    hints = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        for note in getattr(hints.get(name), "__metadata__", ()):
            if isinstance(note, Flag):
                yield _Option(name, get_args(hints[name])[0], parameter.default, note)


def _spelling(option: _Option) -> str:
    prefix = "--no-" if option.default is True else "--"
    return option.flag.name or prefix + option.name.replace("_", "-")


def _help(option: _Option, about: str) -> str:
    """Without Python's quotes, and with the default unless the words give it."""
    text = re.sub(r'`"?([^`]*?)"?`', r"\1", about).replace("%", "%%")
    has_default = option.default not in (None, inspect.Parameter.empty) and not isinstance(option.default, bool)
    if has_default and "default" not in text:
        text += " Default: %(default)s."
    return text


def _settings(option: _Option) -> dict[str, Any]:
    settings: dict[str, Any] = {"dest": option.name}
    if option.default is inspect.Parameter.empty:
        settings["required"] = True
    else:
        settings["default"] = option.default
    if isinstance(option.default, bool):
        settings["action"] = "store_false" if option.default else "store_true"
    if get_origin(option.kind) is Literal:
        settings["choices"] = get_args(option.kind)
    elif option.kind in (int, float):
        settings["type"] = option.kind
    return settings | option.flag.settings
