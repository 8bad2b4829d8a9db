"""Peak memory on random bfloat16 checkpoints of real models' shapes: `python -m benchmarks.large [SHAPE...]`.

Each command runs in a fresh process, with the weights stored in bfloat16 and then in float32. The larger shape needs
7 GB of disk and, for its run in float32, 20 GB of memory.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.markdown import print_heading, table_line
from benchmarks.processes import in_fresh_process, peak_resident_bytes

_QWEN_3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": _QWEN_3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 28},
    "3B": _QWEN_3
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_hidden_layers": 26},
}
"""Qwen3-0.6B, and Qwen3-4B with 26 of its 36 layers."""
COMMANDS = {
    "0.6B": ["ablate --components L0H0,L0H1,L14H3,L14H4,L27H5,L3.mlp", "patch --screen 4"],
    "3B": ["ablate --components L0H0,L13H1,L25H2"],
}
_TOLERANCE = 1e-3


def random_weights(sizes: dict[str, torch.Size], generator: torch.Generator) -> dict[str, torch.Tensor]:
    pool = (torch.randn(2**24, generator=generator) * 0.02).bfloat16()

    def drawn(size: torch.Size) -> torch.Tensor:
        """Runs of a pool, which is far quicker than drawing billions of numbers."""
        starts = torch.randint(len(pool) - size[-1], (size.numel() // size[-1],), generator=generator)
        values = pool.unfold(0, size[-1], 1)[starts].view(size)
        is_gain = len(size) == 1
        return values + 1 if is_gain else values

    return {name: drawn(size) for name, size in sizes.items()}


def save_random(folder: Path, shape: dict[str, Any]) -> int:
    """Gives the checkpoint's size in bytes."""
    settings = transformers.Qwen3Config(**shape)
    generator = torch.Generator().manual_seed(0)
    with torch.device("meta"):
        sizes = {name: x.shape for name, x in transformers.Qwen3ForCausalLM(settings).named_parameters()}
    settings.save_pretrained(folder)
    save_file(random_weights(sizes, generator), folder / "model.safetensors")
    clean = torch.randint(1000, 100_000, (8, 15), generator=generator)
    corrupt = torch.cat([clean[:, :10], clean[:, 10:] + 1], 1)
    columns = {"clean": clean, "corrupt": corrupt, "answer": clean[:, -1:], "wrong": corrupt[:, -1:]}
    table = pd.DataFrame({name: [" ".join(map(str, row)) for row in ids.tolist()] for name, ids in columns.items()})
    table.to_csv(folder / "prompts.csv", index=False)
    return (folder / "model.safetensors").stat().st_size


@dataclass(frozen=True, eq=False)
class Measured:
    effects: pd.Series
    peak_bytes: int
    """Of resident memory."""
    seconds: float

    @property
    def cells(self) -> tuple[str, str]:
        return f"{self.peak_bytes / 1e9:.2f}", f"{self.seconds:.0f}"


def run(command: str, folder: Path, dtype: str) -> Measured:
    technique, *flags = command.split()
    out = folder / f"{technique}-{dtype}"
    arguments = [technique, folder, "--data", folder / "prompts.csv", *flags, "--dtype", dtype, "--out", out]
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "headwise", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status or json.loads((out / "summary.json").read_text())["executor"] != "engine":
        raise SystemExit(f"{command} failed in {dtype}, or did not run on the engine")
    effects = pd.read_csv(out / "scores.csv").set_index("component").effect
    return Measured(effects, peak_resident_bytes(usage), seconds)


def compared(command: str, folder: Path) -> list[str]:
    """The table's cells for one command, in both precisions."""
    half = run(command, folder, "bfloat16")
    full = run(command, folder, "float32")
    gap = (half.effects - full.effects).abs().max()
    if not gap <= _TOLERANCE:
        raise SystemExit(f"{command}: the effects differ from float32's by {gap:.2g}")
    return [f"`{command.split()[0]}`", *half.cells, *full.cells, f"{full.effects.abs().max():.2g}", f"{gap:.0e}"]


def main() -> None:
    names = "Shape", "Checkpoint, GB", "Command", "Peak GB", "Seconds", "In float32: peak GB", "Seconds"
    print_heading(*names, "Largest effect", "Gap")
    for shape in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            size = in_fresh_process(save_random, folder, SHAPES[shape])  # a child's peak starts from its parent's
            for command in COMMANDS[shape]:
                print(table_line(shape, f"{size / 1e9:.2f}", *compared(command, folder)), flush=True)


if __name__ == "__main__":
    main()
