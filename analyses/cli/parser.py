"""An analysis's command line: the flags of the functions that it calls, and those that every command has."""

from pathlib import Path

from analyses.cli.techniques import load_command
from analyses.common import options
from interp.data.datasets import DATASETS
from interp.flags import Parser, add_flags, at_least
from interp.measure.selection import read_prompts
from interp.models.pretrained import load_pretrained


def parser_for(name: str) -> Parser:
    command = load_command(name)
    parser = Parser(prog=f"headwise {name}", description=command.about)
    parser.set_defaults(by=None, executor="auto", reference=None)  # for a command that lacks these flags
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="A run folder, a task's name, or a Hugging Face name or folder.")
    add("--out", type=Path, default=Path("out") / name, metavar="DIR", help="The output folder. Default: %(default)s.")
    if command.one_prompt:
        of_data = Parser()
        _add_data_flags(of_data)
        add_flags(of_data, read_prompts)
        parser.set_defaults(**vars(of_data.parse_args([])))
        add_flags(parser, command.run, command.function, _drawing_examples, load_pretrained)
    else:
        _add_data_flags(parser)
        add_flags(parser, command.function, command.run, _drawing_examples, read_prompts, load_pretrained)
    if not command.from_weights and not command.one_prompt:
        add("--by", metavar="COLUMN", help="Also give the effects for each value of this column of the examples.")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="A setting of the task.")
    add("--task", metavar="MODULE:CLASS", help="Allow importing your own task, to open its run.")
    _add_comparison_flags(parser)
    return parser


def _add_data_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="NAME|FILE", help=f"{', '.join(DATASETS)}, a prompt file, or a task's split.")
    add("--examples", type=at_least(1), metavar="N", help="Default: a whole file, 1000 of a task, 32 of a data set.")


def _drawing_examples(seed: options.Seed = 0) -> None:
    """Every command has `--seed`, for its examples and a task that it trains, even if its function has none."""


def _add_comparison_flags(parser: Parser) -> None:
    parser.add_argument(
        "--checkpoints", action="store_true", help="Analyse each checkpoint of a run, and draw effects against step."
    )
    parser.add_argument(
        "--revision",
        type=lambda text: text.replace(",", " ").split(),
        action="extend",
        metavar="REV",
        help="A branch, tag or commit on the hub. Several, as in step1000,step8000, are compared as checkpoints are.",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--workers",
        type=at_least(1),
        metavar="N",
        help="Spread the examples, or several models or checkpoints, over N processes. They take the GPUs in turn.",
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="Or on a Dask cluster.")
