"""The engine against plain torch hooks on a downloaded model: `python -m benchmarks.real_weights NAME [--dtype D]`.

The prompts are the IOI examples after some text, so much that they are longer than any window of up to 512 tokens.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from torch.nn.utils.parametrize import register_parametrization

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.workloads import PROMPTS
from interp.flags import Parser, add_flags, passed_to
from interp.models.describe import describe
from interp.models.sites import sites

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))


_SENTENCE = "It was a long and quiet day in the town. "
"""At least ten tokens."""
_HEAD = 1


class _InFloat32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def plain_model(name: str, dtype: torch.dtype) -> Any:
    """Hugging Face's own. Its weights are stored in `dtype`, and each is converted to float32 when it is read."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    for module in list(model.modules()):
        for weight, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, weight, _InFloat32(), unsafe=True)
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which loading has rounded
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    return model.eval()


def opening(model: Any) -> str:
    config = describe(model)
    windows = [config.attention(site.layer).window or 0 for site in sites(config, "z")]
    longest = max(window for window in (30, *windows) if window <= 512)
    return _SENTENCE * (longest // 10)


def both_ways(name: str, model: Any, data: hw.Batch) -> tuple[str, dict[str, tuple[float, float]]]:
    """The executor, and for each analysis of one head our value and that of plain hooks."""
    from zoo import Reference  # the tests' own, which knows nothing of Headwise

    assert data.corrupt is not None and data.wrong is not None
    clean = data.prompts[0].tolist()
    corrupt = data.corrupt[0].tolist()
    answer = data.answers[0].tolist()
    config = describe(model)
    layer = config.n_layers * 3 // 4 - 1
    head = f"L{layer}H{_HEAD}"
    every_head = [f"L{n}H{h}" for n in range(config.n_layers) for h in range(config.n_heads)]

    ablated = hw.ablate(model, data, components=head, method="zero", metric="logprob")
    patched = hw.patch(model, data, components=head, metric="logprob")
    attributed = hw.attribute(model, data, total=False)
    circuit = hw.check_circuit(model, data, [other for other in every_head if other != head], metric="logprob")

    plain = Reference(plain_model(name, next(model.parameters()).dtype))
    module = plain.heads(layer)
    features = slice(_HEAD * config.d_head, (_HEAD + 1) * config.d_head)
    of_other_heads = torch.arange(config.n_heads * config.d_head) // config.d_head != _HEAD
    without_head = plain.logprob(clean, answer, inputs=[(module, lambda z: z * of_other_heads)])
    direct = plain.direct_logits(clean, module, features)
    return ablated.summary["executor"], {
        "ablation": (ablated.to_frame().ablated[0], without_head),
        "patching": (patched.to_frame().patched[0], plain.patched(clean, corrupt, answer, module, features)),
        "attribution": (attributed[head], float(direct[answer] - direct[data.wrong[0]])),
        "edge patching": (circuit.to_frame().value[0], plain.patched(corrupt, clean, answer, module, features)),
    }


def main() -> None:
    parser = Parser(description=__doc__)
    add_flags(parser, hw.load_pretrained)
    parser.add_argument("name")
    given = parser.parse_args()
    model = hw.load_pretrained(given.name, **passed_to(hw.load_pretrained, given))
    table = pd.read_csv(PROMPTS)[:1]
    text = opening(model)
    data = hw.read_prompts(table.assign(clean=text + table.clean, corrupt=text + table.corrupt), model)
    executor, pairs = both_ways(given.name, model, data)
    print_heading("Model", "Tokens", "Executor", *(f"Gap in {name}" for name in pairs))
    gaps = [f"{abs(ours - theirs):.0e}" for ours, theirs in pairs.values()]
    print(table_line(given.name, data.prompts.shape[1], executor, *gaps))


if __name__ == "__main__":
    main()
