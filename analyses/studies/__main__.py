"""`python -m analyses.studies STUDY --out DIR`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from analyses.studies import STUDIES
from analyses.studies.lab import run_study
from interp.errors import exit_status
from interp.flags import Parser, command_line


def main(argv: Sequence[str] | None = None, prog: str = "python -m analyses.studies") -> int:
    listing = "; ".join(f"{name}: {about}" for name, about in STUDIES.items())
    parser = Parser(prog=prog, description="Train what a study needs, and write its report.")
    parser.add_argument("study", choices=STUDIES, metavar="STUDY", help=listing)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the first seed")
    parser.add_argument("--seeds", type=int, metavar="N", help="how many, where a study compares seeds (default 3)")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="of the task or its recipe"
    )
    parser.add_argument("--quick", action="store_true", help="a tiny run of every step, too short to learn anything")
    parser.add_argument("--workers", type=int, metavar="N", help="processes, for a study that is a sweep")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    return exit_status(lambda: run_study(options, command_line(prog, argv)))


if __name__ == "__main__":
    sys.exit(main())
