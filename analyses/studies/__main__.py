"""`headwise studies STUDY --out DIR`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from analyses.studies import STUDIES
from analyses.studies.lab import run_study
from interp.errors import exit_status
from interp.flags import Parser, command_line


def main(argv: Sequence[str] | None = None) -> int:
    listing = "; ".join(f"{name}: {about}" for name, about in STUDIES.items())
    parser = Parser(prog="headwise studies", description="Train what a study needs, and write its report.")
    parser.add_argument("study", choices=STUDIES, metavar="STUDY", help=listing)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="The first seed.")
    parser.add_argument("--seeds", type=int, metavar="N", help="How many, where a study compares seeds. Default: 3.")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="Of the task or its recipe."
    )
    parser.add_argument("--quick", action="store_true", help="A tiny run of every step, too short to learn anything.")
    parser.add_argument("--workers", type=int, metavar="N", help="Processes, for a study that is a sweep.")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    return exit_status(lambda: run_study(options, command_line(parser.prog, argv)))


if __name__ == "__main__":
    sys.exit(main())
