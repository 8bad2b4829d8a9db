"""What a technique's `command.py` declares, as `COMMAND = Command(...)`, and what the command line gives it."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from interp.data.batch import Batch
from interp.models.model import AnyModel
from interp.report.scores import Scores

Results = dict[str, Scores]
"""By the name of their files. The first is the main one, and is called `scores`."""


class Inputs(Protocol):
    """One MODEL of a command line, and its examples.

    `pairs` asks a task for examples with corrupt partners. `examples` is how many to take of a task or a built-in data
    set, unless `--examples` says.
    """

    @property
    def model(self) -> AnyModel: ...

    @property
    def has_task(self) -> bool:
        """Whether the model was trained on a task, which can make as many examples as are needed."""

    def data(self, *, pairs: bool = False, examples: int | None = None) -> Batch:
        """The examples of `--data`."""

    def pairs_if_any(self) -> Batch:
        """The same, with corrupt partners and wrong answers unless the task can supply none."""

    def reference(self) -> Batch | None:
        """The examples of `--reference`, if it was given."""

    def validation(self, *, pairs: bool, examples: int | None = None) -> Batch | None:
        """A task's validation examples, if others of its own are being analysed."""

    def training(self, examples: int) -> Batch | None:
        """Some of the examples that a task's model was trained on."""


@dataclass(frozen=True)
class Outputs:
    """What a command may write beside its report, summary and scores. The folder is checked before any work."""

    tables: Sequence[str] = ()
    """The keys of `tables` in its results. Each becomes a CSV file."""
    results: Sequence[str] = ()
    """The keys of its `Results`, other than `scores`."""
    files: Sequence[str] = ()
    """The names of any other files."""


@dataclass(frozen=True)
class Unused:
    """Options that do nothing beside the others. A command line that sets one is refused."""

    options: Sequence[str]
    """By their names in Python."""
    when: str
    """Ends the sentence "--flag has no effect ..."."""


@dataclass(frozen=True)
class Command:
    """`headwise NAME`, where NAME is the technique's folder."""

    about: str
    """One sentence, for `--help`."""
    function: Callable[..., object]
    """The technique's public function. Its parameters that have a `Flag` are flags of the command."""
    run: Callable[..., Results]
    """Takes the `Inputs`, the parsed command line, and any further parameters with a `Flag` that it declares itself."""
    outputs: Callable[[Namespace], Outputs] = lambda given: Outputs()
    unused: Callable[[Namespace], Iterable[Unused]] = lambda given: ()
    title: str | None = None
    """Of the page, if not that of the main result."""
    from_weights: bool = False
    """It reads the model's weights and measures no examples, so it has no `--by`."""
    one_prompt: bool = False
    """Its own flags give its one example, so it has none of those that read or split a data set."""
    one_pass: bool = False
    """It reads each example's activations and makes no edits, so it has no work to spread over `--workers`."""
