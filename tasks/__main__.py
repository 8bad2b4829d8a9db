"""The flags of `headwise train` and the other commands of tasks. The work is in `tasks.training.commands`."""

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


def _parser() -> Parser:
    parser = Parser(prog="headwise", description="Train small transformers on tasks, and try them out.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: subparsers.add_parser(name, help=command.__doc__) for name, command in COMMANDS.items()}
    _train_flags(commands["train"])
    _evaluate_flags(commands["evaluate"])
    _generate_flags(commands["generate"])
    _sweep_flags(commands["sweep"])
    return parser


def _train_flags(parser: Parser) -> None:
    parser.add_argument("task", metavar="TASK", help="A task's name, or module:Class for your own.")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="The run folder.")
    add_flags(parser, train)
    _settings_flag(parser)


def _evaluate_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_flags(parser, evaluate, load)
    _settings_flag(parser)


def _generate_flags(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("prompt", nargs="?", metavar="PROMPT")
    prompts.add_argument("--file", type=Path, help="A prompt a line. An answer a line is printed.")
    add_flags(parser, generate, load)


def _sweep_flags(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.toml", help="With task, seeds, [grid] and [set].")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="For the runs and their report.")
    add_flags(parser, run_sweep)


def _settings_flag(parser: Parser) -> None:
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="Change a setting.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(map(str, sys.argv[1:] if argv is None else argv))
    parser = _parser()
    options = parser.parse_args(words)
    options.command_line = command_line(parser.prog, words)
    return exit_status(lambda: COMMANDS[options.command](options))


if __name__ == "__main__":
    sys.exit(main())
