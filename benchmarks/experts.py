"""Head ablation on a random mixture of experts of a billion parameters: `python -m benchmarks.experts`.

The checkpoint is in bfloat16, and takes 2.3 GB of disk. Each backend loads it in a fresh process.
"""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from safetensors.torch import save_file

import headwise as hw
from benchmarks.large import random_weights
from benchmarks.markdown import print_heading, table_line
from benchmarks.processes import in_fresh_process, peak_resident_bytes
from interp.backends.backend import Choice

SHAPE: dict[str, Any] = {
    "vocab_size": 50_257,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 640,
    "norm_topk_prob": True,
}
PROMPTS = Path(__file__).parent.parent / "examples" / "ioi-8.csv"
_TOLERANCE = 1e-4


def save_random(folder: Path) -> int:
    """With a tensor for each expert's each matrix, as Qwen publishes them. Gives the checkpoint's size in bytes."""
    settings = transformers.Qwen3MoeConfig(**SHAPE, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(settings)
    sizes = {name: weight.shape for name, weight in model.named_parameters() if ".experts." not in name}
    inward = torch.Size([SHAPE["moe_intermediate_size"], SHAPE["hidden_size"]])
    for layer in range(SHAPE["num_hidden_layers"]):
        for expert in range(SHAPE["num_experts"]):
            name = f"model.layers.{layer}.mlp.experts.{expert}"
            sizes[f"{name}.gate_proj.weight"] = sizes[f"{name}.up_proj.weight"] = inward
            sizes[f"{name}.down_proj.weight"] = inward[::-1]
    settings.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)
    save_file(random_weights(sizes, torch.Generator().manual_seed(0)), folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


@dataclass(frozen=True, eq=False)
class Measured:
    effects: pd.Series
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Of resident memory, loading included."""


def ablate(folder: Path, executor: Choice) -> Measured:
    model = hw.load_pretrained(folder, dtype="auto")
    data = hw.read_prompts(PROMPTS, model)
    began = time.process_time()
    scores = hw.ablate_heads(model, data, executor=executor)
    cpu_seconds = time.process_time() - began
    return Measured(scores.to_frame().effect, scores.summary["seconds"], cpu_seconds, peak_resident_bytes())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        size = in_fresh_process(save_random, Path(name))
        runs = {executor: in_fresh_process(ablate, Path(name), executor) for executor in ("engine", "hooks")}
    print_heading("Backend", "Seconds", "CPU seconds", "Peak GB")
    for executor, run in runs.items():
        print(table_line(executor, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_bytes / 1e9:.2f}"))
    engine, hooks = runs.values()
    gap = (engine.effects - hooks.effects).abs().max()
    print(f"\nThe checkpoint is {size / 1e9:.2f} GB. The largest effect is {hooks.effects.abs().max():.2g}.")
    print(f"The engine is {hooks.seconds / engine.seconds:.1f} times as fast, and its effects differ by {gap:.0e}.")
    if not gap <= _TOLERANCE:
        raise SystemExit("the backends disagree")


if __name__ == "__main__":
    main()
