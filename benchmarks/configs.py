"""Tiny random models against plain torch hooks: `python -m benchmarks.configs FOLDER [NAME ...]`.

Each JSON file in the folder is a model's `config.json`, with its sizes and its window made small. The prompts have four
lengths, on both sides of the window. The status is 1 if a model is refused, or if a gap is above 1e-4.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.models.describe import describe
from interp.models.opening import open_model
from interp.models.sites import sites

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

_ANALYSES = ("ablation", "patching", "attribution", "circuit")
_TOLERANCE = 1e-4
_RIGHT = [7]
_WRONG = [9]
_HEAD = 1


def built(config: Path, folder: Path) -> tuple[Any, Any]:
    """Ours, loaded from a folder that has this very file, and Hugging Face's."""
    import zoo  # the tests' own, which knows nothing of Headwise

    shutil.copy(config, folder / "config.json")
    original = zoo.original(transformers.AutoConfig.from_pretrained(folder)).float()
    original.save_pretrained(folder)
    shutil.copy(config, folder / "config.json")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return hw.load_pretrained(folder), zoo.Reference(plain)


def prompts(config: Path) -> tuple[list[list[int]], list[list[int]]]:
    """Clean and corrupt."""
    fields = json.loads(config.read_text())
    window = min(fields.get("text_config", fields).get("sliding_window") or 8, 32)
    generator = torch.Generator().manual_seed(0)
    sizes = (4, window + 1, window + 6, 2 * window + 3)
    clean = [torch.randint(10, 100, (size,), generator=generator).tolist() for size in sizes]
    corrupt = [[row[0], row[1] + 1, *row[2:-1], row[-1] + 2] for row in clean]
    return clean, corrupt


def gaps(model: Any, plain: Any, clean: list[list[int]], corrupt: list[list[int]]) -> tuple[str, dict[str, float]]:
    """The executor, and the largest gap of each analysis that takes the model, over one head of every layer."""
    config = describe(model)
    data = hw.Batch.from_tokens(clean, [_RIGHT] * len(clean), wrong=[_WRONG] * len(clean), corrupt=corrupt)
    layers = {f"L{site.layer}H{_HEAD}": site.layer for site in sites(config, "z")}
    every_head = [f"L{layer}H{head}" for layer in layers.values() for head in range(config.attention(layer).n_heads)]
    ablated = hw.ablate(model, data, components=list(layers), method="zero", metric="logprob")
    patched = hw.patch(model, data, components=list(layers), metric="logprob")
    on_engine = ablated.summary["executor"] == "engine"
    attributed = None if open_model(model).obstacle("attribution") else hw.attribute(model, data, total=False)

    found: dict[str, list[float]] = {analysis: [] for analysis in _ANALYSES}
    for head, layer in layers.items():
        module = plain.heads(layer)
        width = config.attention(layer).d_head
        features = slice(_HEAD * width, (_HEAD + 1) * width)
        kept = torch.arange(config.attention(layer).n_heads * width) // width != _HEAD
        zeroed = [(module, kept.mul)]
        expected = fmean(plain.logprob(row, _RIGHT, inputs=zeroed) for row in clean)
        found["ablation"].append(ablated.to_frame().set_index("component").ablated[head] - expected)
        pairs = list(zip(clean, corrupt, strict=True))
        expected = fmean(plain.patched(source, row, _RIGHT, module, features) for source, row in pairs)
        found["patching"].append(patched.to_frame().set_index("component").patched[head] - expected)
        if attributed is not None:
            direct = [plain.direct_logits(row, module, features) for row in clean]
            found["attribution"].append(attributed[head] - fmean(float(row[_RIGHT] - row[_WRONG]) for row in direct))
        if not on_engine:
            continue
        circuit = hw.check_circuit(model, data, [other for other in every_head if other != head], metric="logprob")
        expected = fmean(plain.patched(source, row, _RIGHT, module, features) for row, source in pairs)
        found["circuit"].append(circuit.to_frame().value[0] - expected)
    executor = "engine" if on_engine else f"hooks: {ablated.summary['executor_reason']}"
    return executor, {analysis: max(map(abs, each)) for analysis, each in found.items() if each}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Only the files whose names begin with one of these.")
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print_heading("Config", "Executor", *(f"Gap in {analysis}" for analysis in _ANALYSES))
    failed = False
    for config in sorted(given.folder.glob("*.json")):
        if given.names and not config.name.startswith(tuple(given.names)):
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                executor, largest = gaps(*built(config, Path(folder)), *prompts(config))
        except hw.InputError as error:
            print(table_line(config.stem, f"refused: {error}"))
            failed = True
            continue
        cells = [f"{largest[analysis]:.0e}" if analysis in largest else "" for analysis in _ANALYSES]
        print(table_line(config.stem, executor, *cells))
        failed |= not all(gap <= _TOLERANCE for gap in largest.values())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
