"""Ranking all of GPT-2's neurons against ablating its heads: `python -m benchmarks.neurons`.

Each time is of the whole call, with the means, the exact measurements and what the report shows of them.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.errors import exit_status
from interp.flags import Parser, at_least

PROMPTS = Path(__file__).parent.parent / "examples" / "ioi-8.csv"


def report(rounds: int, *, cpu_time: bool) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    model = hw.load_pretrained("gpt2")
    data = hw.read_prompts(PROMPTS, model)
    results = {}
    hw.ablate(model, data, components="L11H0,L11N0")  # the first call of a process pays for imports
    seconds: dict[str, list[float]] = {"heads": [], "neurons": []}
    for _ in range(rounds):
        for components, times in seconds.items():
            began = clock()
            results[components] = hw.ablate(model, data, components=components)
            times.append(clock() - began)
    heads = median(seconds["heads"])
    neurons = median(seconds["neurons"])
    summary = results["neurons"].summary
    print_heading("Work", "Heads", "Neurons", "Ratio", "Correlation of the estimates")
    work = (
        f"GPT-2, `{PROMPTS.name}`: {len(results['heads'].to_frame())} heads ablated; {summary['neurons_ranked']:,} "
        f"neurons ranked and {summary['neurons_measured']} ablated"
    )
    cells = f"{heads:.1f} s", f"{neurons:.1f} s", f"{neurons / heads:.2f}", f"{summary['estimate_correlation']:.3f}"
    print(table_line(work, *cells))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m benchmarks.neurons", description="Time the ranking of all GPT-2's neurons.")
    parser.add_argument("--rounds", type=at_least(1), default=3, help="the median of so many (default %(default)s)")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    options = parser.parse_args(argv)
    return exit_status(lambda: report(options.rounds, cpu_time=options.cpu_time))


if __name__ == "__main__":
    sys.exit(main())
