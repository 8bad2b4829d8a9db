"""The one error that means "your input", and how a command line shows it."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral

UNDER_COMMAND = ContextVar("under_command", default=False)
"""Whether the caller typed a command, and so knows options as flags."""


class InputError(ValueError):
    """A mistake that you can mend. The message names the bad value and, where there are some, the valid ones."""


def option(name: str, value: object = True) -> str:
    """An option as the caller would write it: `method="zero"` in Python, `--method zero` on a command line.

    A value in capitals, such as `FILE`, is a placeholder.
    """
    if UNDER_COMMAND.get():
        flag = name.replace("_", "-")
        if value is True:
            return f"--{flag}"
        if value is False:
            return f"--no-{flag}"
        return f"--{flag} {value}"
    if isinstance(value, str) and not value.isupper():
        return f'{name}="{value}"'
    return f"{name}={value}"


def shown(value: object) -> str:
    """A bad value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"a {type(value).__name__}"


def require_choice(what: str, value: object, choices: Iterable[object]) -> None:
    valid = list(choices)
    if not isinstance(value, str | Integral | None) or value not in valid:
        raise InputError(f"unknown {what} {shown(value)}; choose from {', '.join(map(str, valid))}")


def whole_number(what: str, value: object, least: int) -> int:
    """A Python or NumPy integer, as an `int`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {shown(value)}")
    return int(value)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on accelerators alone. On a CPU it raises a RuntimeError, in its allocator's words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as from a scheduler. It ends a command as Ctrl-C does, so that its progress is saved."""


def _terminate(*_: object) -> None:
    raise _Terminated


@contextmanager
def _handled(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Signals reach the main thread alone. One that is ignored, or is handled outside Python, is left so."""
    before = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or before in (None, signal.SIG_IGN):
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect at its end."""
    arrived: list[int] = []

    def wait(number: int, _: object) -> None:
        arrived.append(number)

    try:
        with _handled(signal.SIGINT, wait), _handled(signal.SIGTERM, wait):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. A user's mistake, or a file that cannot be read or written, is one message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a finding can hold any token, whatever the console can show
        sys.stdout.reconfigure(errors="backslashreplace")
    token = UNDER_COMMAND.set(True)
    try:
        with _handled(signal.SIGTERM, _terminate):
            command()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print("error: there is too little memory; try fewer or shorter examples", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print("interrupted", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    finally:
        UNDER_COMMAND.reset(token)
    return 0
