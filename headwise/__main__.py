"""`headwise COMMAND ...`: the commands of `analyses` and `tasks` under one name."""

import sys
from argparse import RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module

from analyses.cli.run import run_command
from analyses.cli.task_package import require_our_tasks
from analyses.cli.techniques import command_names, load_command
from interp.errors import exit_status
from interp.flags import Parser

OF_TASKS = {
    "train": "Train a small transformer on a task.",
    "evaluate": "Measure a run's accuracy, or its BLEU and perplexity.",
    "generate": "Answer prompts with a run's model.",
    "sweep": "Train a grid of runs.",
    "list": "Name the tasks and their settings.",
    "studies": "Train what a study needs, and write its report.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(map(str, sys.argv[1:] if argv is None else argv))
    techniques = {name: load_command(name).about for name in command_names()}
    commands = techniques | OF_TASKS
    listing = "\n".join(["commands:", *(f"  {name:<11}{about}" for name, about in commands.items())])
    parser = Parser(prog="headwise", epilog=listing, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="See `headwise COMMAND --help`.")
    name = parser.parse_args(words[:1]).command
    if name in techniques:
        return run_command(name, words[1:])
    if status := exit_status(require_our_tasks):
        return status
    if name == "studies":
        return import_module("analyses.studies.__main__").main(words[1:])
    return import_module("tasks.__main__").main(words)


if __name__ == "__main__":
    sys.exit(main())
