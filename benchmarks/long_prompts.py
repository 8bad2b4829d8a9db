"""Long prompts and long answers, as whole calls: `python -m benchmarks.long_prompts [PART...]`. Prints Markdown.

Each model has passed its self-check before a clock starts.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import AutoModelForCausalLM

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import metered
from benchmarks.speed import TOLERANCE
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.devices import release_freed_memory
from interp.measure.bind import bind
from interp.measure.metrics import LOGPROB
from interp.measure.sweep import sweep
from interp.models.weight_names import shapes

T = TypeVar("T")
Head = tuple[int, int]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent.parent / "docs" / "methods.md"
_STRIDE = 19
"""The loop on a KV cache takes every so many heads, and its time is scaled to all."""
_TOKENS_TIMED = 3000
"""A shorter prompt is timed several times, and each side's best time counts."""


def timed(call: Callable[[], T], cpu: bool) -> tuple[T, float, float]:
    """What it gives, its seconds, and the process's peak GB."""
    release_freed_memory()
    with metered() as reading:
        began = time.process_time()
        result = call()
        used = time.process_time() - began
    return result, used if cpu else reading.seconds, reading.peak_bytes / 1e9


def best_of(rounds: int, call: Callable[[], T], cpu: bool) -> tuple[T, float, float]:
    return min((timed(call, cpu) for _ in range(max(1, rounds))), key=lambda found: found[1])


def text_tokens(model: Any, count: int) -> Tensor:
    ids = model.tokenizer(TEXT.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids * (1 + count // len(ids)))[:count]


def require_equal(ours: ArrayLike, theirs: ArrayLike) -> float:
    gap = float(np.abs(np.subtract(ours, theirs)).max())
    if not gap <= TOLERANCE:
        raise SystemExit(f"the answers differ by {gap:.2g}")
    return gap


class Loops:
    """Torch hooks on the Hugging Face model, with fused attention, and only the last position unembedded."""

    def __init__(self) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")

    @contextmanager
    def zeroed(self, head: Head | None) -> Iterator[None]:
        width = self.model.config.head_dim

        def zero(module: object, inputs: tuple[Tensor]) -> None:
            assert head is not None
            inputs[0][:, -1, head[1] * width : (head[1] + 1) * width] = 0

        with ExitStack() as hooks:
            if head is not None:
                hooks.enter_context(self.model.model.layers[head[0]].self_attn.o_proj.register_forward_pre_hook(zero))
            yield

    def logprob(self, tokens: Tensor, answer: int, head: Head | None = None, cache: Any = None) -> float:
        with self.zeroed(head):
            output = self.model(tokens[None], past_key_values=cache, use_cache=cache is not None, logits_to_keep=1)
        return float(output.logits[0, -1].log_softmax(0)[answer])

    def cache(self, tokens: Tensor) -> Any:
        return self.model.model(tokens[None, :-1], use_cache=True).past_key_values

    def on_cache(self, cache: Any, tokens: Tensor, answer: int, heads: Sequence[Head]) -> list[float]:
        found = []
        for head in heads:
            found.append(self.logprob(tokens[-1:], answer, head, cache))
            cache.crop(-1)
        return found


def late_edits(lengths: Sequence[int], cpu: bool) -> None:
    """Each head zeroed at the last token. Our memory is read before the loops' model is loaded.

    One pass is that which fills the KV cache. The plain loop makes one for each head, so its time is scaled from that.
    """
    model = hw.load_pretrained(MODEL)
    ours = {}
    for length in lengths:
        *prompt, answer = text_tokens(model, length + 1).tolist()
        batch = hw.Batch.from_tokens([prompt], [answer])
        _, checking, _ = timed(partial(choose_backend, model, batch, "engine"), cpu)
        ablate = partial(hw.ablate_heads, model, batch, method="zero", positions=-1)
        ours[length] = (*best_of(_TOKENS_TIMED // length, ablate, cpu), checking)
    heads = [(layer, head) for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]
    loops = Loops()
    names = ("Headwise, s", "One pass, s", "In passes", "Plain loop, s", "On a KV cache, s", "Gap", "Peak GB")
    print_heading("Tokens", *names, "Self-check, s")
    for length, (scores, seconds, peak, checking) in ours.items():
        text = text_tokens(model, length + 1)
        tokens, answer = text[:-1], int(text[-1])
        ablated = scores.to_frame().ablated.to_numpy()
        top = int(scores.to_frame().effect.abs().argmax())
        compared = [top, *range(0, len(heads), _STRIDE)]
        cache, one_pass, _ = best_of(_TOKENS_TIMED // length, partial(loops.cache, tokens), cpu)
        values, stepping, _ = timed(partial(loops.on_cache, cache, tokens, answer, [heads[n] for n in compared]), cpu)
        gap = require_equal(ablated[compared], values)
        loop_seconds = f"{one_pass * (1 + len(heads)):.0f}", f"{one_pass + stepping * len(heads) / len(values):.0f}"
        own = f"{seconds:.2f}", f"{one_pass:.2f}", f"{seconds / one_pass:.2f}"
        print(
            table_line(f"{length:,}", *own, *loop_seconds, f"{gap:.0e}", f"{peak:.1f}", f"{checking:.1f}"), flush=True
        )


def system_prompt(cpu: bool, shared: int = 1000, own: int = 12, prompts: int = 32) -> None:
    """A layer's heads zeroed at the last token of prompts that begin alike, beside one pass over one of them."""
    model = hw.load_pretrained(MODEL)
    text = text_tokens(model, shared + prompts * (own + 1))
    rows = [torch.cat([text[:shared], rest]) for rest in text[shared:].split(own + 1)]
    batch = hw.Batch.from_tokens([row[:-1] for row in rows], [int(row[-1]) for row in rows])
    choose_backend(model, batch, "engine")
    heads = [f"L15H{head}" for head in range(model.cfg.n_heads)]
    scores, seconds, peak = timed(partial(hw.ablate_heads, model, batch, heads=heads, method="zero", positions=-1), cpu)
    loops = Loops()
    value, one_pass, _ = timed(partial(loops.logprob, rows[-1][:-1], int(rows[-1][-1]), (15, 0)), cpu)
    assert scores.effects.baseline is not None
    gap = require_equal([scores.effects.baseline[-1] - scores.effects.values[0, -1]], [value])
    print_heading("Prompts", "Common tokens", "Own tokens", "Headwise, s", "In passes of one", "Gap", "Peak GB")
    figures = f"{seconds:.2f}", f"{seconds / one_pass:.2f}", f"{gap:.0e}", f"{peak:.1f}"
    print(table_line(prompts, f"{shared:,}", own, *figures), flush=True)


def beside_ablation(cpu: bool) -> None:
    """What a call costs beyond its numbers."""
    generator = torch.Generator().manual_seed(0)
    config = hw.Config(d_vocab=100, n_ctx=2048, d_model=64, n_layers=4, n_heads=8, d_head=8, d_mlp=256)
    tiny = build(config, {name: 0.2 * torch.randn(size, generator=generator) for name, size in shapes(config).items()})
    long = hw.Batch.from_tokens(torch.randint(100, (2, 2000), generator=generator), [1, 2])
    choose_backend(tiny, long, "engine")
    _, _, ablating = timed(partial(hw.ablate_heads, tiny, long, method="zero"), cpu)
    _, _, attending = timed(partial(hw.attention, tiny, long), cpu)
    print_heading("Call", "Cost", "Beside", "Ratio")
    beside = f"Ablating every head, {ablating:.2f} GB"
    print(
        table_line(
            "`attention`, two prompts of 2,000 tokens", f"{attending:.2f} GB", beside, f"{attending / ablating:.2f}"
        )
    )

    model = hw.load_pretrained("gpt2")
    text = text_tokens(model, 440).view(2, -1)
    batch = hw.Batch.from_tokens(text[:, :20], text[:, 20:])
    heads = ["L5H5", "L9H9"]
    choose_backend(model, batch, "engine")
    bare = partial(bare_sweep, model, batch, heads)
    whole = partial(hw.ablate_heads, model, batch, heads=heads, method="zero")
    values, bare_seconds, _ = best_of(2, bare, cpu)
    scores, seconds, _ = best_of(2, whole, cpu)
    require_equal(scores.to_frame().ablated / 200, values / 200)
    beside = f"Its sweep alone, {bare_seconds:.2f} s"
    print(
        table_line(
            "Two heads ablated, answers of 200 tokens", f"{seconds:.2f} s", beside, f"{seconds / bare_seconds:.2f}"
        )
    )


def bare_sweep(model: Any, batch: hw.Batch, heads: Sequence[str]) -> np.ndarray:
    backend = choose_backend(model, batch, "engine")
    trials = [[edit] for edit in bind(backend, batch, [hw.Edit(head, hw.Zero()) for head in heads])]
    return sweep(backend, batch, trials, [LOGPROB]).edited[0].mean(1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="of evidence, late and system; all unless given")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 4000], help="for late")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is busy")
    options = parser.parse_args()
    parts: dict[str, Callable[[bool], None]] = {
        "evidence": beside_ablation,
        "late": partial(late_edits, options.tokens),
        "system": system_prompt,
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    with torch.no_grad():
        for name in options.parts or parts:
            parts[name](options.cpu_time)
            print()


if __name__ == "__main__":
    main()
