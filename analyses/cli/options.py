"""The command lines of the analyses. Imports nothing slow, so `--help` and a usage mistake answer at once."""

import shlex
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path

from interp.errors import Parser

METRICS = ("accuracy", "logprob", "logit_diff", "loss", "kl", "prob_diff")
METHODS = ("mean", "zero", "resample")
SITES = ("head", "q", "k", "v", "pattern", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post")
SCORES = ("previous", "duplicate", "induction", "diagonal", "entropy")


def command_line(parser: Parser, argv: Sequence[str] | None) -> str:
    return f"{parser.prog} {shlex.join(map(str, sys.argv[1:] if argv is None else argv))}"


def _whole(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return whole_number


def _positions(text: str) -> list[int]:
    try:
        return [-1 if part == "last" else int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"expected whole numbers such as 3,4 or -1, not {text!r}") from None


def _shared(name: str, description: str) -> Parser:
    parser = Parser(prog=f"python -m analyses.{name}", description=description)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a run folder, a task's name, or a Hugging Face name or folder")
    add("--out", type=Path, default=Path("out") / name, metavar="DIR", help="the output folder (default %(default)s)")
    add("--data", metavar="NAME|FILE", help="ioi, induction, greater-than, a prompt file, or a task's split")
    add("--metric", choices=METRICS, help="default: accuracy for a task, logit_diff with wrong answers, else logprob")
    add("--examples", type=_whole(1), metavar="N", help="default: a whole file, 1000 of a task, 32 of a data set")
    add("--seed", type=_whole(0), default=0, metavar="N", help="of data, intervals, and a task that is trained")
    add("--device", default="cpu")
    add("--no-bos", dest="bos", action="store_false", help="put no BOS token before prompts")
    add("--literal", action="store_true", help="put no space between a prompt and its answer")
    add("--executor", choices=("auto", "engine", "hooks"), default="auto")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="a setting of the task")
    add("--task", metavar="MODULE:CLASS", help="allow importing your own task, to open its run")
    add("--checkpoints", action="store_true", help="analyse each checkpoint of a run, and draw effects against step")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--workers", type=_whole(1), metavar="N", help="analyse several models or checkpoints in N processes")
    where("--scheduler", metavar="ADDRESS", help="or on a Dask cluster")
    return parser


def _add_edit_options(parser: Parser) -> None:
    about = "edit only these positions; 0 is the first token and -1 the prompt's last"
    parser.add_argument("--positions", type=_positions, nargs="+", metavar="N", help=about)
    about = "run all edits roughly, in bfloat16, and only the N largest exactly"
    parser.add_argument("--screen", type=_whole(1), metavar="N", help=about)


def ablate() -> Parser:
    parser = _shared("ablate", "Remove heads or MLPs, and measure what the model loses.")
    add = parser.add_argument
    add("--method", choices=METHODS, default="mean")
    add(
        "--components",
        default="heads",
        metavar="NAMES",
        help="heads (default), mlps, all, or names such as L9H6,L3.mlp",
    )
    add("--group", action="append", metavar="NAMES", help="ablate these together, such as L9H6,L9H9; may be repeated")
    add("--prune", action="store_true", help="also remove heads jointly, the least needed first")
    add("--reference", metavar="NAME|FILE", help="take means from these examples, not the analysed ones")
    _add_edit_options(parser)
    return parser


def patch() -> Parser:
    parser = _shared("patch", "Move activations between clean and corrupt prompts, and measure what moves with them.")
    add = parser.add_argument
    add("--site", choices=SITES, default="head")
    add("--components", metavar="NAMES", help="patch only these, such as L9H6,L3.mlp, in place of --site")
    add("--by-position", action="store_true", help="patch one position at a time")
    add("--direction", choices=("denoise", "noise"), default="denoise")
    add("--to", metavar="NAMES", help="path patching: only what reaches these inputs, such as L9H9.q,L9H6.q, or logits")
    _add_edit_options(parser)
    return parser


def attribute() -> Parser:
    parser = _shared("attribute", "Split the logit difference among the components that write to it directly.")
    parser.add_argument("--method", choices=METHODS, default="mean", help="the ablation that measures total effects")
    return parser


def attention() -> Parser:
    parser = _shared("attention", "Draw attention patterns, and score what each head attends to.")
    add = parser.add_argument
    add("--text", action="append", help="a prompt, in place of --data; the model's continuation is shown too")
    add("--max-tokens", type=_whole(1), metavar="N", help="how many tokens to generate after --text")
    add("--heads", metavar="NAMES", help="draw only these heads")
    add(
        "--tokens", action="append", default=[], metavar="NAME=A,B", help="also score attention to this class of tokens"
    )
    add("--score", help=f"what scores.csv holds: {', '.join(SCORES)} or a class's name")
    return parser


def weights() -> Parser:
    parser = _shared("weights", "Read QK and OV circuits, copying and composition from the weights alone.")
    parser.add_argument("--heads", metavar="NAMES", help="draw these heads' circuits; by default those that copy most")
    return parser


def circuit() -> Parser:
    parser = _shared("circuit", "Find the edges that do a task, and prove it by ablating all the others.")
    add = parser.add_argument
    add("--method", choices=("eap", "eap-ig"), default="eap-ig", help="how edges are ranked (default %(default)s)")
    add("--faithfulness", type=float, default=0.9, metavar="F", help="that the circuit must reach (default 0.9)")
    add("--steps", type=_whole(1), default=5, metavar="N", help="of eap-ig's integral (default 5)")
    add("--exact", type=_whole(1), default=30, metavar="N", help="how many top edges are patched exactly (default 30)")
    add("--test", type=Path, metavar="CIRCUIT.json", help="measure this circuit, and search for none")
    return parser


def report() -> Parser:
    parser = _shared("report", "Ablation, patching, attribution and attention of a model on one page.")
    parser.add_argument("--method", choices=METHODS, default="mean", help="of ablation")
    return parser
