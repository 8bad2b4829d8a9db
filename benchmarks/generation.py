"""Generation under an edit, beside Hugging Face's, and its memory: `python -m benchmarks.generation`."""

import time
from argparse import ArgumentParser
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import Reading, metered
from benchmarks.processes import in_fresh_process
from interp.models.tokens import lengths, unpadded

TOKENS = 32
LAYER = 5
CASES = [("gpt2", False, None), ("HuggingFaceTB/SmolLM2-135M-Instruct", True, "generated")]
"""A model, whether the prompts are chats, and the positions at which a vector is added."""
MEMORY_MODEL = "EleutherAI/pythia-70m"
MEMORY_PROMPTS = (150, 600)
_SENTENCES = [
    "The harbour town had one bakery and two churches.",
    "Every winter the ferry stopped for six weeks.",
    "A teacher from the mainland kept a diary of the storms.",
    "Nobody knew who had painted the lighthouse green.",
]
_TOPICS = ["the town", "the sea in winter", "an old map", "a long journey by train"]


def prompts() -> list[str]:
    """Sixteen, with one to four sentences before the request."""
    texts = []
    for first, topic in enumerate(_TOPICS):
        sentences = _SENTENCES[first:] + _SENTENCES[:first]
        texts += [" ".join([*sentences[:count], f"Write a story about {topic}."]) for count in range(1, 5)]
    return texts


def hugging_face(name: str, batch: hw.Batch, vector: Tensor, positions: str | None) -> Callable[[], list[str]]:
    """Its batched `generate`, padded on the left, with its own attention kernel and KV cache."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer.pad({"input_ids": [unpadded(row) for row in batch.prompts]}, return_tensors="pt")
    edited = slice(None) if positions is None else slice(-1, None)

    def add(_: object, __: object, stream: Tensor) -> None:
        stream[:, edited] += vector

    blocks = model.transformer.h if name == "gpt2" else model.model.layers
    blocks[LAYER].register_forward_hook(add)

    def run() -> list[str]:
        whole = model.generate(**given, max_new_tokens=TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        written = whole[:, given["input_ids"].shape[1] :]
        return tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    return run


def compare(name: str, chat: bool, positions: str | None, rounds: int, clock: Callable[[], float]) -> str:
    model = hw.load_pretrained(name)
    batch = hw.read_prompts([{"clean": text} for text in prompts()], model, chat=chat)
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    edit = hw.Edit(f"L{LAYER}.resid_post", hw.Add(vector), positions)

    def ours() -> list[str]:
        return hw.generate(model, batch, edits=edit, max_tokens=TOKENS)

    sides = [ours, hugging_face(name, batch, vector, positions)]
    seconds: list[list[float]] = [[], []]
    texts = []
    for _ in range(1 + rounds):
        for side, times in zip(sides, seconds, strict=True):
            began = clock()
            texts.append(side())
            times.append(clock() - began)
    own, theirs = (median(times[1:]) for times in seconds)
    same = sum(one == other for one, other in zip(*texts[:2], strict=True))
    sizes = lengths(batch.prompts)
    figures = f"{own:.2f}", f"{seconds[0][0]:.2f}", f"{theirs:.2f}", f"{theirs / own:.2f}", f"{same} of {len(batch)}"
    return table_line(name, positions or "all", f"{sizes.min()} to {sizes.max()}", *figures)


def peak(count: int) -> Reading:
    model = hw.load_pretrained(MEMORY_MODEL)
    batch = hw.load_dataset("ioi", model, examples=count)
    with metered() as reading:
        hw.generate(model, batch, edits=hw.Edit("L3H0", hw.Mean()), max_tokens=TOKENS)
    return reading


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after the first call")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    print_heading(
        "Model", "Positions", "Prompt tokens", "Headwise, s", "Its first call", "Hugging Face, s", "Ratio", "Same texts"
    )
    for case in CASES:
        print(compare(*case, given.rounds, clock), flush=True)
    print()
    print_heading("Model", "Prompts", "Peak GB")
    for count in MEMORY_PROMPTS:
        reading = in_fresh_process(peak, count)
        print(table_line(MEMORY_MODEL, f"{count:,}", f"{reading.peak_bytes / 1e9:.2f}"), flush=True)


if __name__ == "__main__":
    main()
