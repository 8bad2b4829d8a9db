"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextmanager
def progress_bar(title: str, total: int, *, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. The bar draws in a terminal or a notebook and leaves nothing behind."""
    console = Console(stderr=True)
    visible = show and (sys.stderr.isatty() or (console.is_jupyter and "ipywidgets" in sys.modules))
    with Progress(console=console, transient=True, disable=not visible) as bar:
        task = bar.add_task(escape(title), total=total)

        def advance(amount: int, note: str = "") -> None:
            bar.update(task, advance=amount, description=escape(f"{title} {note}") if note else None)

        yield advance
