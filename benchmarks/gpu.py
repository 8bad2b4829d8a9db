"""Head patching on a GPU, beside a bfloat16 hook loop: `python -m benchmarks.gpu`. Nothing is downloaded.

The model has random bfloat16 weights in the shape of Llama 3 8B, and needs 24 GB. Both sides are compared with plain
hooks in float32.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

import headwise as hw
from benchmarks.hook_loop import patched_heads
from benchmarks.markdown import print_heading, table_line
from interp.devices import checked_device
from interp.flags import Parser

T = TypeVar("T")

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_TOKENS = 15
_CHANGED = 10
"""The position at which a corrupt prompt differs, as the second mention of a name does in IOI."""
_HEADS_COMPARED = 16
_HEADS_TIMED = 128
"""Every head costs the loop the same whole pass, so it is timed on this many and scaled."""
_LIMIT = 2e-4


@dataclass(frozen=True)
class Race:
    our_seconds: float
    loop_seconds: float
    median_effect: float
    our_error: float
    loop_error: float


def random_model(shape: dict[str, int], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def random_pairs(model: Any, count: int) -> hw.Batch:
    """The answer is the token that the corruption lowers most, and the wrong one is that which it raises most."""
    vocabulary = model.config.vocab_size
    clean = torch.randint(vocabulary, (count, _TOKENS), generator=torch.Generator().manual_seed(0))
    corrupt = clean.clone()
    corrupt[:, _CHANGED] = (clean[:, _CHANGED] + 1) % vocabulary
    before, after = (model(tokens.to(model.device), logits_to_keep=1).logits[:, 0] for tokens in (clean, corrupt))
    change = (before.float() - after.float()).cpu()
    return hw.Batch.from_tokens(clean, change.argmax(1), wrong=change.argmin(1), corrupt=corrupt)


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """With none of Headwise's code, and without a second copy of the model."""

    def widened(layer: nn.Linear, x: Tensor) -> Tensor:
        return x @ layer.weight.float().T

    with ExitStack() as changes:
        changes.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.float()))
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                changes.enter_context(mock.patch.object(layer, "forward", partial(widened, layer)))
        yield


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    """Both sides end by bringing their numbers to the host, which waits for the device."""
    began = time.perf_counter()
    result = work()
    return result, time.perf_counter() - began


def race(model: Any, data: hw.Batch) -> Race:
    config = model.config
    heads = {
        f"L{layer}H{head}": (layer, head)
        for layer in range(config.num_hidden_layers)
        for head in range(config.num_attention_heads)
    }
    hw.patch(model, data, components="L0H0", executor="engine")  # the self-check, and the device's warming up
    scores, our_seconds = _timed(lambda: hw.patch(model, data, executor="engine"))
    ours = scores.to_frame().set_index("component").patched - scores.summary["corrupt"]
    largest = ours.abs().nlargest(_HEADS_COMPARED).index

    def by_hooks() -> np.ndarray:
        corrupt, patched = patched_heads(model, data, [heads[name] for name in largest])
        return patched - corrupt

    in_half = by_hooks()
    with _in_float32(model):
        expected = by_hooks()
    timed = list(heads.values())[:_HEADS_TIMED]
    _, loop_seconds = _timed(lambda: patched_heads(model, data, timed))
    return Race(
        our_seconds,
        loop_seconds * (len(heads) + 2) / (len(timed) + 2),  # it also runs the clean and the corrupt prompts
        median_effect=float(np.median(np.abs(expected))),
        our_error=float(np.abs(ours[largest].to_numpy() - expected).max()),
        loop_error=float(np.abs(in_half - expected).max()),
    )


def report(shape: dict[str, int], device: str, prompts: tuple[int, ...] = (8, 64)) -> list[Race]:
    model = random_model(shape, checked_device(device))
    races = []
    print_heading("Prompts", "Headwise, s", "Loop, s", "Ratio", "Median effect", "Headwise's error", "The loop's error")
    for count in prompts:
        run = race(model, random_pairs(model, count))
        races.append(run)
        times = (f"{x:.3g}" for x in (run.our_seconds, run.loop_seconds, run.loop_seconds / run.our_seconds))
        errors = (f"{x:.1e}" for x in (run.median_effect, run.our_error, run.loop_error))
        print(table_line(count, *times, *errors), flush=True)
    if not all(run.our_error <= _LIMIT for run in races):
        raise SystemExit(f"Headwise's effects are further than {_LIMIT} from float32's")
    return races


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LLAMA_8B["num_hidden_layers"], help="Fewer, for a smaller GPU.")
    report(LLAMA_8B | {"num_hidden_layers": parser.parse_args().layers}, "cuda")
