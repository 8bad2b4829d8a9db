"""The one error that means "your input", and how a command line shows it. Imports nothing slow."""

import argparse
import io
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn


class InputError(ValueError):
    """Something the user can mend. The message names the bad value and, where there are some, the valid ones."""


def require_choice(what: str, value: object, choices: Iterable[object]) -> None:
    valid = list(choices)
    if value not in valid:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(map(str, valid))}")


class Parser(argparse.ArgumentParser):
    """Reports a usage mistake like any other: one line, exit status 2."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. A user's mistake, or a file that cannot be read or written, is one message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a finding can hold any token, whatever the console can show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("error: there is too little memory; try fewer or shorter examples", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0
