"""Time and peak memory as the data grow, each size in a fresh process: `python -m benchmarks.memory`."""

from dataclasses import replace

import torch

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import Reading, metered
from benchmarks.processes import in_fresh_process

CASES = [
    ("EleutherAI/pythia-70m", "L3H0,L4H1,L5H2", 200, None),
    ("EleutherAI/pythia-70m", "L3H0,L4H1,L5H2", 2000, None),
    ("gpt2", "L0H0,L0H1,L5H5,L9H9,L11H10", 4, 512),
]
"""A model, the heads that are mean-ablated, how many prompts, and their length if they are random tokens."""


def measure(name: str, heads: str, count: int, length: int | None) -> tuple[Reading, int]:
    model = hw.load_pretrained(name)
    batch = hw.load_dataset("ioi", model, examples=count)
    if length:
        tokens = torch.randint(50_000, (count, length), generator=torch.Generator().manual_seed(0))
        batch = replace(batch, prompts=tokens, corrupt=None)
    with metered() as reading:
        hw.ablate_heads(model, batch, heads=heads)
    return reading, batch.prompts.shape[1]


def main() -> None:
    print_heading("Model", "Heads", "Prompts", "Tokens each", "Seconds", "Peak GB")
    for name, heads, count, length in CASES:
        reading, tokens = in_fresh_process(measure, name, heads, count, length)
        figures = f"{reading.seconds:.1f}", f"{reading.peak_bytes / 1e9:.2f}"
        print(table_line(name, len(heads.split(",")), f"{count:,}", tokens, *figures), flush=True)


if __name__ == "__main__":
    main()
