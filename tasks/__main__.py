"""`python -m tasks`: the command line. The work is in `tasks.training.commands`, so that `--help` needs no torch."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from interp.errors import Parser, exit_status


def parser() -> Parser:
    top = Parser(prog="python -m tasks", description="Train small transformers on tasks, and try them out.")
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the tasks and their settings")

    train = commands.add_parser("train", help="train a model; the same command resumes an interrupted run")
    train.add_argument("task", metavar="TASK", help="a task's name, or module:Class for your own")
    train.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    train.add_argument("--overwrite", action="store_true", help="replace the run that is there")

    evaluate = commands.add_parser("evaluate", help="measure a run's accuracy, or its BLEU and perplexity")
    evaluate.add_argument("run", type=Path, metavar="RUN")
    evaluate.add_argument("--exhaustive", action="store_true", help="on every possible input")
    evaluate.add_argument("--split", choices=["train", "validation", "test"], default="test")
    evaluate.add_argument("--examples", type=int, default=10_000, metavar="N", help="at most this many (default 10000)")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    generate = commands.add_parser("generate", help="answer prompts")
    generate.add_argument("run", type=Path, metavar="RUN")
    given = generate.add_mutually_exclusive_group(required=True)
    given.add_argument("prompt", nargs="?", metavar="PROMPT")
    given.add_argument("--file", type=Path, help="a prompt a line; an answer a line is printed")
    generate.add_argument("--beam", type=int, metavar="N", help="search with this many hypotheses; 1 is greedy")

    sweep = commands.add_parser("sweep", help="train a grid of runs; the same command does only what is left")
    sweep.add_argument("file", type=Path, metavar="FILE.toml", help="with task, seeds, [grid] and [set]")
    sweep.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs, results.csv and a report")
    sweep.add_argument("--overwrite", action="store_true", help="train again the runs that are there")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core; 0 for this one)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, whose workers can all reach DIR")

    for command in (train, evaluate):
        command.add_argument("--seed", type=int, default=0, metavar="N")
        command.add_argument(
            "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change a setting"
        )
    for command in (evaluate, generate):
        command.add_argument("--task", metavar="MODULE:CLASS", help="allow importing your own task")
    for command in (train, evaluate, generate, sweep):
        command.add_argument("--device", default="cpu")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = [str(argument) for argument in (sys.argv[1:] if argv is None else argv)]
    options = parser().parse_args(arguments)
    options.command_line = f"python -m tasks {shlex.join(arguments)}"
    from tasks.training.commands import COMMANDS

    return exit_status(lambda: COMMANDS[options.command](options))


if __name__ == "__main__":
    sys.exit(main())
