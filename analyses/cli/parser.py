"""An analysis's command line: the flags of the functions that it calls, and those that only a command has."""

from pathlib import Path

from analyses.cli.techniques import TECHNIQUES
from analyses.common import options
from interp.data.datasets import DATASETS
from interp.flags import Parser, add_flags, at_least
from interp.measure.selection import read_prompts
from interp.models.pretrained import load_pretrained


def parser_for(name: str, prog: str | None = None) -> Parser:
    technique = TECHNIQUES[name]
    parser = Parser(prog=prog or f"python -m analyses.{name}", description=technique.about)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a run folder, a task's name, or a Hugging Face name or folder")
    add("--out", type=Path, default=Path("out") / name, metavar="DIR", help="the output folder (default %(default)s)")
    add("--data", metavar="NAME|FILE", help=f"{', '.join(DATASETS)}, a prompt file, or a task's split")
    add("--examples", type=at_least(1), metavar="N", help="default: a whole file, 1000 of a task, 32 of a data set")
    add_flags(parser, technique.function, technique.command, _any_analysis, read_prompts, load_pretrained)
    add("--by", metavar="COLUMN", help="also give the effects for each value of this column of the examples")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="a setting of the task")
    add("--task", metavar="MODULE:CLASS", help="allow importing your own task, to open its run")
    add("--checkpoints", action="store_true", help="analyse each checkpoint of a run, and draw effects against step")
    about = "a branch, tag or commit on the hub; several, as in step1000,step8000, are compared as checkpoints are"
    add("--revision", type=lambda text: text.replace(",", " ").split(), action="extend", metavar="REV", help=about)
    where = parser.add_mutually_exclusive_group().add_argument
    where("--workers", type=at_least(1), metavar="N", help="analyse several models or checkpoints in N processes")
    where("--scheduler", metavar="ADDRESS", help="or on a Dask cluster")
    return parser


def _any_analysis(metric: options.Metric = None, seed: options.Seed = 0, executor: options.Executor = "auto") -> None:
    """The flags that every command takes, so that one script can run them all."""
