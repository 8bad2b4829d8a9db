"""Progress: a bar in a terminal or a notebook, and a line now and then in a log."""

import html
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

QUIET_SECONDS = 10.0
"""Before the first line."""
LINE_SECONDS = 30.0
"""Between lines."""
_CATCHING_UP_SECONDS = 0.5
_REDRAW_SECONDS = 0.5
_PARTS = 100_000
_STAGES: ContextVar["Stages | None"] = ContextVar("stages", default=None)


@contextmanager
def progress_bar(title: str, total: int, *, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. A bar leaves nothing behind; where none can be drawn, lines are printed."""
    if not show:
        yield lambda amount, note="": None
        return
    if stages := _STAGES.get():
        yield stages.bar(title, total)
        return
    console = Console(stderr=True)
    if console.is_jupyter:
        with closing(_NotebookBar(title, total)) as own:
            yield own.advance
        return
    if not sys.stderr.isatty():
        yield ProgressLines(title, total).advance
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(escape(title), total=total)

        def advance(amount: int, note: str = "") -> None:
            bar.update(task, advance=amount, description=escape(f"{title} {note}") if note else None)

        yield advance


@contextmanager
def in_stages(title: str, times: Mapping[str, float]) -> Iterator["Stages"]:
    """One bar for work of many short stages, in place of a bar for each. `times` are their rough relative lengths."""
    with progress_bar(title, _PARTS) as advance:
        stages = Stages(advance, times)
        token = _STAGES.set(stages)
        try:
            yield stages
        finally:
            _STAGES.reset(token)


class Stages:
    def __init__(self, advance: Callable[..., None], times: Mapping[str, float]) -> None:
        self._advance = advance
        self._parts = {name: _PARTS * time / sum(times.values()) for name, time in times.items()}
        self._done = 0.0
        self._end = 0.0
        self._for_each_bar = 0.0

    def begin(self, name: str, share: float = 1.0, bars: int = 1) -> None:
        """Begin a stage, or a share of it, in which about so many bars will be opened."""
        self._move_to(self._end, "")
        self._end += share * self._parts[name]
        self._for_each_bar = share * self._parts[name] / bars

    def bar(self, title: str, total: int) -> Callable[..., None]:
        def advance(amount: int, note: str = "") -> None:
            reached = self._done + self._for_each_bar * amount / max(total, 1)
            self._move_to(min(reached, self._end), f"({title.lower()})")

        return advance

    def _move_to(self, done: float, note: str) -> None:
        self._advance(int(done) - int(self._done), note)
        self._done = done


class _NotebookBar:
    """Plain HTML that is updated in place and then emptied. A widget would be saved broken, and captures printing."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._due = monotonic() + _REDRAW_SECONDS
        self._output: Any = None

    def advance(self, amount: int, note: str = "") -> None:
        from IPython.display import display

        self._done += amount
        if monotonic() < self._due or self._done >= self._total:
            return
        self._due = monotonic() + _REDRAW_SECONDS
        text = f"{self._title} {100 * self._done // self._total}% {note}"
        bar = {"text/html": f'<progress max="{self._total}" value="{self._done}"></progress> {html.escape(text)}'}
        if self._output:
            self._output.update(bar, raw=True)
        else:
            self._output = display(bar, raw=True, display_id=True)

    def close(self) -> None:
        if self._output:
            self._output.update({"text/html": ""}, raw=True)


class ProgressLines:
    """Prints lines such as `Ablating: 25% after 0:00:40, about 0:02:00 left` to stderr. Short work prints none."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._began = monotonic()
        self._done = 0
        self._due = self._began + QUIET_SECONDS
        self._pace_from = (self._began, 0)

    def skip(self, amount: int) -> None:
        """Count work that was done before."""
        self._done += amount
        since, before = self._pace_from
        self._pace_from = (since, before + amount)

    def advance(self, amount: int, note: str = "") -> None:
        now = monotonic()
        self._done += amount
        if now - self._began < _CATCHING_UP_SECONDS:  # work kept from an earlier attempt says nothing of the pace
            self._pace_from = (now, self._done)
        since, before = self._pace_from
        if now < self._due or not before < self._done < self._total:
            return
        self._due = now + LINE_SECONDS
        left = (self._total - self._done) * (now - since) / (self._done - before)
        times = f"after {timedelta(seconds=round(now - self._began))}, about {timedelta(seconds=round(left))} left"
        line = f"{self._title}: {100 * self._done // self._total}% {times} {note}"
        print(line.rstrip(), file=sys.stderr, flush=True)
