"""A flag that does nothing beside the others is refused before any work, since its user expects something of it."""

from argparse import Namespace
from collections.abc import Iterator

from analyses.cli.jobs import is_comparison
from analyses.cli.opened import is_of_task, is_prompt_file
from analyses.common.commands import Command, Unused
from interp.errors import InputError
from interp.flags import Parser


def refuse_unused_flags(command: Command, parser: Parser, given: Namespace) -> None:
    changed = parser.changed_flags(given)
    for unused in [*command.unused(given), *_unused_by_any_command(command, given)]:
        for name in unused.options:
            if name in changed:
                raise InputError(f"{changed[name]} has no effect {unused.when}; leave it out")


def _unused_by_any_command(command: Command, given: Namespace) -> Iterator[Unused]:
    if not is_comparison(given) and (command.from_weights or command.one_prompt or command.one_pass):
        yield Unused(["workers", "scheduler"], "in this command on one model without --checkpoints")
    of_task = [is_of_task(model) for model in given.models]
    if all(of_task):
        yield Unused(["bos", "literal"], "on a task's model, which has no tokenizer")
        yield Unused(["device_map"], "on a task's model, which is always on one device")
    if all(of_task) and given.dtype != "float32":
        yield Unused(["dtype"], "on a task's model, which is always in float32")
    if not any(of_task):
        yield Unused(["task"], "unless MODEL is a run folder")
    if not command.one_prompt and not is_prompt_file(given.data) and not is_prompt_file(given.reference):
        yield Unused(
            ["literal", "columns", "unequal", "chat", "system", "chat_options", "generate"], "without a prompt file"
        )
        yield Unused(["records", "template", "shots"], "without a prompt file")
    if not command.one_prompt and not is_prompt_file(given.data):
        yield Unused(["corrupt"], "unless --data is a prompt file")
