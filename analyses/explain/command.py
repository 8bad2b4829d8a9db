"""`headwise explain`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Annotated, get_args

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.explain.compute import explain
from analyses.explain.graph import result as graph
from analyses.explain.question import Prompt
from analyses.explain.spans import Unit
from interp.data.messages import read_turns
from interp.errors import InputError
from interp.flags import Flag, passed_to
from interp.textfiles import read_text

_BY = "The pieces of the prompt to hide. By default tokens, but sentences in a conversation or past 256 tokens."
_TABLES = ("predictions", "answer", "lens", "tokens", "tokens-by-answer-token", "heads", "neurons", "promoted")


def run(
    inputs: Inputs,
    given: Namespace,
    text: Annotated[str | None, Flag("The prompt.", metavar="TEXT")] = None,
    messages: Annotated[
        Path | None, Flag("In its place, a JSON file with one conversation.", metavar="FILE", type=Path)
    ] = None,
    unit: Annotated[Unit | None, Flag(_BY, name="--by", choices=get_args(Unit))] = None,
) -> Results:
    chosen = passed_to(explain, given, reference=inputs.reference(), chat_options=dict(given.chat_options or ()))
    return {"scores": explain(inputs.model, _prompt(given), by=unit, **chosen)}


def outputs(given: Namespace) -> Outputs:
    _prompt(given)  # a mistake in it should not wait for the model to load
    return Outputs((*_TABLES, *graph.TABLES), files=(graph.FILE,))


def _prompt(given: Namespace) -> Prompt:
    if (given.text is None) == (given.messages is None):
        raise InputError('give the prompt as --text "...", or a conversation as --messages FILE, but not both')
    if given.text is not None:
        if not given.text.strip():
            raise InputError("the prompt is empty")
        return given.text
    return _conversation(given.messages)


def _conversation(path: Path) -> Prompt:
    """A list of turns, or an object that has them under `messages`, as a line of a chat data set does."""
    content = read_text(path)
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{path} must hold one conversation as JSON ({cause})") from None
    if isinstance(parsed, dict):
        parsed = next((parsed[key] for key in ("messages", "conversations", "conversation") if key in parsed), parsed)
    try:
        return read_turns(parsed)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


COMMAND = Command(
    "Explain one prompt: the tokens, heads and neurons that its answer needs.", explain, run, outputs, one_prompt=True
)
