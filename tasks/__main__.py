"""`python -m tasks`: the command line. The work is in `tasks.training.commands`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from interp.errors import exit_status
from interp.flags import Parser, add_flags, command_line
from tasks.training.commands import COMMANDS
from tasks.training.evaluation import evaluate, generate
from tasks.training.loop import train
from tasks.training.runs import load
from tasks.training.sweep import run_sweep


def parser(prog: str = "python -m tasks") -> Parser:
    top = Parser(prog=prog, description="Train small transformers on tasks, and try them out.")
    subparsers = top.add_subparsers(dest="command", required=True)
    of = {name: subparsers.add_parser(name, help=command.__doc__) for name, command in COMMANDS.items()}

    of["train"].add_argument("task", metavar="TASK", help="a task's name, or module:Class for your own")
    of["train"].add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    add_flags(of["train"], train)

    of["evaluate"].add_argument("run", type=Path, metavar="RUN")
    of["evaluate"].add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(of["evaluate"], evaluate, load)

    of["generate"].add_argument("run", type=Path, metavar="RUN")
    given = of["generate"].add_mutually_exclusive_group(required=True)
    given.add_argument("prompt", nargs="?", metavar="PROMPT")
    given.add_argument("--file", type=Path, help="a prompt a line; an answer a line is printed")
    add_flags(of["generate"], generate, load)

    of["sweep"].add_argument("file", type=Path, metavar="FILE.toml", help="with task, seeds, [grid] and [set]")
    of["sweep"].add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs and their report")
    add_flags(of["sweep"], run_sweep)

    for name in ("train", "evaluate"):
        of[name].add_argument(
            "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change a setting"
        )
    return top


def main(argv: Sequence[str] | None = None, prog: str = "python -m tasks") -> int:
    options = parser(prog).parse_args(None if argv is None else list(map(str, argv)))
    options.command_line = command_line(prog, argv)
    return exit_status(lambda: COMMANDS[options.command](options))


if __name__ == "__main__":
    sys.exit(main())
