"""Causal tracing beside a TransformerLens loop, and its memory as the facts grow: `python -m benchmarks.tracing`."""

import argparse
import itertools
import time
import zlib
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import metered
from benchmarks.processes import in_fresh_process
from benchmarks.speed import TOLERANCE, spread
from interp.models.tokens import unpadded

RELATIONS = [
    ("The {} Observatory", "{} is located in the city of", "London"),
    ("{}", "The native language of {} is", "French"),
    ("{} Motors", "{} is owned by", "Toyota"),
    ("Anna {}", "{} is a citizen of the country of", "Norway"),
]
"""A subject, its prompt and an answer. The names are made up: the work does not depend on what the model knows."""
SYLLABLES = ["Bel", "Car", "Dun", "Mar", "Sol"], ["a", "en", "i", "or", "u"], ["by", "ford", "lin", "son", "ton"] * 2

FACTS = 4
DRAWS = 10
SMALL_MODEL = "EleutherAI/pythia-70m"
SIZES = (100, 300, 1000)


def facts(model: Any, count: int) -> hw.Batch:
    names = ["".join(parts) for parts in itertools.product(*SYLLABLES)]
    rows = [
        {"clean": prompt.format(subject.format(name)), "subject": subject.format(name), "answer": answer}
        for name in np.random.default_rng(0).permutation(names)
        for subject, prompt, answer in RELATIONS
    ]
    return hw.read_prompts(rows[:count], model)


class Loop:
    """The paper's loop: a pass over one fact's draws for each layer and token, from the subject's first token on.

    The noise and the clean activations are made before the clock starts, which favours it.
    """

    def __init__(self, model: Any, data: hw.Batch, row: int, std: float) -> None:
        self.model = model
        self.answer = int(data.answers[row, 0])
        self.tokens = torch.tensor([unpadded(data.prompts[row])] * DRAWS)
        self.start, stop = data.described.span("subject")[row].tolist()
        self.clean = model.run_with_cache(self.tokens[:1])[1]
        self.noise = torch.zeros(*self.tokens.shape, model.cfg.d_model)
        for draw, at in itertools.product(range(DRAWS), range(self.start, stop)):
            rng = np.random.default_rng([0, zlib.crc32(b"L0.resid_pre"), row * DRAWS + draw, at])
            self.noise[draw, at] = torch.from_numpy(std * rng.standard_normal(model.cfg.d_model))
        self.positions = range(self.start, self.tokens.shape[1])
        self.noised = self.logprob()

    def logprob(self, *hooks: tuple[str, Callable[..., Tensor]]) -> float:
        blur = ("blocks.0.hook_resid_pre", lambda x, hook: x + self.noise)
        logits = self.model.run_with_hooks(self.tokens, fwd_hooks=[blur, *hooks])
        return float(logits[:, -1].log_softmax(1)[:, self.answer].mean())

    def gain(self, layer: int, at: int) -> float:
        name = f"blocks.{layer}.hook_resid_pre"

        def restore(x: Tensor, hook: Any) -> Tensor:
            x[:, at] = self.clean[name][0, at]
            return x

        return self.logprob((name, restore)) - self.noised


@torch.no_grad()
def race(rounds: int, clock: Callable[[], float]) -> str:
    model = hw.load_pretrained("gpt2")
    data = facts(model, FACTS)
    layers = model.cfg.n_layers
    hw.trace(model, data[:1], draws=1)  # whatever happens once
    ours = []
    theirs = []
    gaps = []
    loops: list[Loop] = []
    for turn in range(rounds):
        began = clock()
        scores = hw.trace(model, data, draws=DRAWS)
        ours.append(clock() - began)
        found = scores.per_example.set_index(["component", "position", "example"])
        if not loops:
            loops = [Loop(model, data, row, scores.summary["noise_std"]) for row in range(FACTS)]
        theirs.append(0.0)
        for row, loop in enumerate(loops):  # every pass over a fact costs the same, so two stand for all
            layer = (5 * turn + 3 * row) % layers
            named = {"subject:first": loop.start, "last": loop.positions[-1]}
            began = clock()
            gains = {name: loop.gain(layer, at) for name, at in named.items()}
            theirs[-1] += (clock() - began) / len(gains) * layers * len(loop.positions)
            gaps += [abs(gain - found.effect[f"L{layer}.resid_pre", name, row]) for name, gain in gains.items()]
    gap = np.max(gaps)
    if not gap <= TOLERANCE:
        raise SystemExit(f"the answers differ from TransformerLens's by {gap:.2g}")
    name = f"GPT-2: tracing the stream, {FACTS} facts, {DRAWS} draws"
    ratio = median(theirs) / median(ours)
    return table_line(name, spread(ours), spread(theirs), f"{ratio:.1f}", f"{gap:.0e}")


def grown(count: int) -> str:
    model = hw.load_pretrained(SMALL_MODEL)
    data = facts(model, count)
    with metered() as reading:
        hw.trace(model, data, draws=1)
    return table_line(SMALL_MODEL, f"{count:,}", f"{reading.seconds:.1f}", f"{reading.peak_bytes / 1e9:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="compare processor time, on a machine that is busy")
    options = parser.parse_args()
    if options.only != "memory":
        print_heading("Workload", "Headwise, s", "TransformerLens, s", "Ratio", "Gap")
        print(race(options.rounds, time.process_time if options.cpu_time else time.perf_counter), end="\n\n")
    if options.only != "speed":
        print_heading("Model", "Facts traced", "Seconds", "Peak GB")
        for count in SIZES:
            print(in_fresh_process(grown, count), flush=True)


if __name__ == "__main__":
    main()
