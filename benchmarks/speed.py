"""Headwise beside its peers, by turns in one process: `python -m benchmarks.speed [GROUP...]`. Prints Markdown."""

import argparse
from collections import defaultdict
from importlib.util import find_spec
from statistics import median

import numpy as np
import torch

from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import Reading, matrix_rate, metered
from benchmarks.workloads import GROUPS, Workload

TOLERANCE = 1e-4
PEERS = ("TransformerLens", "nnsight")


def spread(times: list[float]) -> str:
    return f"{median(times):.3g} ({min(times):.3g} to {max(times):.3g})"


def race(workload: Workload, rounds: int, device: str) -> str:
    readings: dict[str, list[Reading]] = defaultdict(list)
    peers = {name: peer for name, peer in workload.peers.items() if name != "nnsight" or find_spec("nnsight")}
    gap, shares = 0.0, []
    for peer in peers.values():
        peer(workload.edits[:1])  # loading, and whatever else happens once
    for turn in range(rounds * workload.repeats):
        rate = matrix_rate(device) if workload.rated else np.nan
        with metered() as reading:
            ours, seconds = workload.ours()
        reading.seconds = seconds or reading.seconds
        readings["ours"].append(reading)
        if workload.rated:  # against the better of two readings, so that a slow moment does not flatter us
            shares.append(reading.flops / reading.seconds / max(rate, matrix_rate(device)))
        for name, peer in peers.items():
            part = slice(turn % workload.stride, None, workload.stride * (1 if name == PEERS[0] else 2))
            with metered() as reading:
                theirs = peer(workload.edits[part])
            gap = max(gap, float(np.abs(np.subtract(ours[part], theirs)).max()))
            if not gap <= TOLERANCE:
                raise SystemExit(f"{workload.name}: the answers differ from {name}'s by {gap:.2g}")
            reading.seconds *= workload.scale * len(workload.edits) / len(theirs)
            readings[name].append(reading)
    times = {name: [reading.seconds for reading in each] for name, each in readings.items()}
    spreads = {name: spread(each) for name, each in times.items()}
    ratios = " / ".join(f"{median(times[name]) / median(times['ours']):.1f}" for name in peers)
    memory = " / ".join(
        f"{max(reading.peak_bytes for reading in readings[name]) / 1e9:.1f}" for name in ("ours", PEERS[0])
    )
    share = f"{median(shares):.0%}" if shares else ""
    return table_line(
        workload.name, *(spreads.get(name, "") for name in ("ours", *PEERS)), ratios, f"{gap:.0e}", share, memory
    )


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
            for workload in GROUPS[group](*[device] * (device != "cpu")):
                print(race(workload, options.rounds, device), flush=True)


if __name__ == "__main__":
    main()
