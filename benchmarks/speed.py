"""Headwise beside its peers, by turns in one process: `python -m benchmarks.speed [GROUP...]`. Prints Markdown."""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import median

import numpy as np
import torch

from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import Reading, matrix_rate, metered
from benchmarks.workloads import GROUPS, LENS, NNSIGHT, Values, Workload

TOLERANCE = 1e-4
OURS = "Headwise"
PEERS = (LENS, NNSIGHT)


def spread(times: list[float]) -> str:
    return f"{median(times):.3g} ({min(times):.3g} to {max(times):.3g})"


@dataclass
class Race:
    """One workload's readings, as the sides take turns."""

    workload: Workload
    device: str
    readings: dict[str, list[Reading]] = field(default_factory=lambda: defaultdict(list))
    shares_of_matrix_rate: list[float] = field(default_factory=list)
    gap: float = 0.0
    """The largest difference so far between a peer's answer and ours."""

    def run_ours(self) -> Values:
        rate_before = matrix_rate(self.device) if self.workload.rated else np.nan
        with metered() as reading:
            values, seconds = self.workload.ours()
        reading.seconds = seconds or reading.seconds
        self.readings[OURS].append(reading)
        if self.workload.rated:  # against the better of two readings, so that a slow moment does not flatter us
            rate = max(rate_before, matrix_rate(self.device))
            self.shares_of_matrix_rate.append(reading.flops / reading.seconds / rate)
        return values

    def run_peer(self, name: str, turn: int, ours: Values) -> None:
        """On a share of the edits, which differs by turn."""
        workload = self.workload
        stride = workload.stride if name == LENS else 2 * workload.stride
        share = slice(turn % workload.stride, None, stride)
        with metered() as reading:
            theirs = workload.peers[name](workload.edits[share])
        gap = float(np.abs(np.subtract(ours[share], theirs)).max())
        if not gap <= TOLERANCE:
            raise SystemExit(f"{workload.name}: the answers differ from {name}'s by {gap:.2g}")
        self.gap = max(self.gap, gap)
        reading.seconds *= workload.scale * len(workload.edits) / len(theirs)
        self.readings[name].append(reading)

    def line(self) -> str:
        times = {name: [reading.seconds for reading in own] for name, own in self.readings.items()}
        spreads = [spread(times[name]) if name in times else "" for name in (OURS, *PEERS)]
        ratios = [f"{median(times[name]) / median(times[OURS]):.1f}" for name in PEERS if name in times]
        peaks = [max(reading.peak_bytes for reading in self.readings[name]) for name in (OURS, LENS)]
        memory = " / ".join(f"{peak / 1e9:.1f}" for peak in peaks)
        share = f"{median(self.shares_of_matrix_rate):.0%}" if self.workload.rated else ""
        return table_line(self.workload.name, *spreads, " / ".join(ratios), f"{self.gap:.0e}", share, memory)


def timed(workload: Workload, rounds: int, device: str) -> str:
    """The workload's line of the table."""
    peers = [name for name in workload.peers if name != NNSIGHT or find_spec("nnsight")]
    for name in peers:
        workload.peers[name](workload.edits[:1])  # loading, and whatever else happens once
    race = Race(workload, device)
    for turn in range(rounds * workload.repeats):
        ours = race.run_ours()
        for name in peers:
            race.run_peer(name, turn, ours)
    return race.line()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all unless given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="for gpt2 and llama")
    options = parser.parse_args()
    device = options.device
    if device != "cpu" and not {*(options.groups or GROUPS)} <= {"gpt2", "llama"}:
        parser.error("only gpt2 and llama take a device")
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")
    print(f"{torch.get_num_threads()} threads; float32 matrix rate {matrix_rate(device) / 1e9:.0f} GFLOP/s\n")
    names = ("Workload", "Headwise, s", *(f"{name}, s" for name in PEERS), "Ratio", "Gap", "Matrix rate", "Peak GB")
    print_heading(*names)
    with torch.no_grad():
        for group in options.groups or GROUPS:
            for workload in GROUPS[group](device):
                print(timed(workload, options.rounds, device), flush=True)


if __name__ == "__main__":
    main()
