"""Learnt masks beside integrated gradients on GPT-2: `python -m benchmarks.circuits [--data NAME...] [--seeds N...]`.

Each command runs whole, in a fresh process. Both rankings are then measured at one size, on fresh pairs. Needs Linux.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd

from benchmarks.markdown import print_heading, table_line
from benchmarks.processes import in_fresh_process, peak_resident_bytes

_SAME_SIZE = {"ioi": 339, "greater-than": 159}
_FRESH_SEED = 100
_METHODS = ("eap-ig", "mask")


@dataclass(frozen=True)
class Cost:
    seconds: float
    of_stability: float
    peak_bytes: int


def run_command(arguments: list[str]) -> Cost:
    began = time.perf_counter()
    from analyses.circuit import compute
    from headwise.__main__ import main

    resample = compute.resample
    of_stability = []

    def timed(*given: Any) -> Any:
        start = time.perf_counter()
        stability = resample(*given)
        of_stability.append(time.perf_counter() - start)
        return stability

    with mock.patch.object(compute, "resample", timed), redirect_stdout(sys.stderr):
        if main(arguments):
            raise SystemExit(f"headwise {' '.join(arguments)} failed")
    return Cost(time.perf_counter() - began, sum(of_stability), peak_resident_bytes())


def kl_of_top_edges(data: str, seed: int, out: Path) -> float:
    import headwise as hw

    model = hw.load_pretrained("gpt2")
    pairs = hw.load_dataset(data, model, examples=100, seed=_FRESH_SEED + seed)
    edges = pd.read_csv(out / "scores.csv").component[: _SAME_SIZE[data]]
    return float(hw.check_circuit(model, pairs, edges).summary["kl"])


def compare_methods(data: str, seed: int, folder: Path) -> None:
    seconds: dict[str, float] = {}
    for method in _METHODS:
        out = folder / f"{data}-{seed}-{method}"
        arguments = ["circuit", "gpt2", "--data", data, "--method", method, "--seed", str(seed), "--out", str(out)]
        cost = in_fresh_process(run_command, arguments)
        seconds[method] = cost.seconds
        summary = json.loads((out / "summary.json").read_text())
        found = (
            f"{summary['edges']} ({summary['edges_low']} to {summary['edges_high']})",
            summary["stable_edges"],
            f"{summary['faithfulness']:.3f}",
            f"{summary['kl_faithfulness']:.3f}",
            f"{in_fresh_process(kl_of_top_edges, data, seed, out):.3f} at {_SAME_SIZE[data]}",
        )
        spent = (
            f"{cost.seconds:.0f}",
            f"{cost.seconds / seconds['eap-ig']:.2f}",
            f"{cost.of_stability / (cost.seconds - cost.of_stability):.0%}",
            f"{cost.peak_bytes / 1e9:.2f}",
        )
        print(table_line(f"`{data}`", seed, f"`{method}`", *found, *spent), flush=True)


def print_agreement(names: list[str], seeds: list[int], folder: Path) -> None:
    """How many of one seed's edges another seed's circuit has."""
    print()
    print_heading("Data", "Method", "Stable edges found again", "Other edges found again")
    for data, method in product(names, _METHODS):
        circuits = [pd.read_csv(folder / f"{data}-{seed}-{method}" / "edges.csv") for seed in seeds]
        edges = pd.concat(
            own.assign(again=own.component.isin(other.component)) for own, other in permutations(circuits, 2)
        )
        shares = (f"{edges.again[edges.stable == stable].mean():.0%}" for stable in (True, False))
        print(table_line(f"`{data}`", f"`{method}`", *shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=list(_SAME_SIZE), default=["ioi"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", help="keep the commands' output in this folder")
    given = parser.parse_args()
    found = ("Edges", "Stable", "Faithfulness", "In KL", "KL of the top edges")
    print_heading("Data", "Seed", "Method", *found, "Seconds", "Times `eap-ig`", "Stability adds", "Peak GB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.out or scratch
        for data in given.data:
            for seed in given.seeds:
                compare_methods(data, seed, Path(folder))
        if len(given.seeds) > 1:
            print_agreement(given.data, given.seeds, Path(folder))


if __name__ == "__main__":
    main()
