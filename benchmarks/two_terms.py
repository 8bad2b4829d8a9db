"""What half precision does to the effects of heads: `python -m benchmarks.two_terms`.

SmolLM2's weights are published in bfloat16. Heads are patched in float32, in the two terms that a GPU's tensor cores
are given (emulated here), and by plain torch hooks on the model in bfloat16.
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import headwise as hw
from benchmarks.hook_loop import patched_heads
from benchmarks.markdown import print_heading, table_line
from benchmarks.workloads import PROMPTS
from interp.models.tensor_cores import two_terms

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HEADS = 15
_LIMIT = 2e-4


def report() -> None:
    model = hw.load_pretrained(_MODEL, dtype="bfloat16")
    data = hw.read_prompts(PROMPTS, model)
    names = hw.patch(model, data, screen=_HEADS).top(_HEADS)
    heads = [(int(layer), int(head)) for layer, head in (name[1:].split("H") for name in names)]

    def ours() -> np.ndarray:
        scores = hw.patch(model, data, components=names)
        assert scores.summary["executor"] == "engine"
        return scores.to_frame().set_index("component").patched[names].to_numpy() - scores.summary["corrupt"]

    def by_hooks(dtype: torch.dtype) -> np.ndarray:
        corrupt, patched = patched_heads(AutoModelForCausalLM.from_pretrained(_MODEL, dtype=dtype), data, heads)
        return patched - corrupt

    expected = by_hooks(torch.float32)
    found = {"Headwise on a CPU: weights widened": ours()}
    with two_terms(True):
        found["Headwise on tensor cores: two terms"] = in_terms = ours()
    found["A hook loop in bfloat16"] = by_hooks(torch.bfloat16)

    sizes = np.abs(expected)
    print(f"{_HEADS} heads change the logit difference by {sizes.min():.2g} to {sizes.max():.2g}", end="")
    print(f", with a median of {np.median(sizes):.2g}.\n")
    print_heading("Arithmetic", "Largest error of an effect", "Largest as a share of that effect")
    for name, effects in found.items():
        errors = np.abs(effects - expected)
        print(table_line(name, f"{errors.max():.1g}", f"{100 * (errors / sizes).max():.2g}%"))
    if not np.abs(in_terms - expected).max() <= _LIMIT:
        raise SystemExit(f"two terms are further than {_LIMIT} from float32")


if __name__ == "__main__":
    report()
