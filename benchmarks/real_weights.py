"""The engine against plain torch hooks on a downloaded model: `python -m benchmarks.real_weights NAME [--dtype D]`.

The prompts are the IOI examples after so much text that they are longer than any window of up to 256 tokens.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
import transformers

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.workloads import PROMPTS
from interp.flags import Parser, add_flags, passed_to
from interp.models.describe import describe

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))


def main() -> None:
    from zoo import Reference  # the tests' own, which knows nothing of Headwise

    add_flags(parser := Parser(description=__doc__), hw.load_pretrained)
    parser.add_argument("name")
    given = parser.parse_args()
    model, table = hw.load_pretrained(given.name, **passed_to(hw.load_pretrained, given)), pd.read_csv(PROMPTS)[:1]
    opening, config = "It was a long and quiet day in the town. " * 25, describe(model)
    data = hw.read_prompts(table.assign(clean=opening + table.clean, corrupt=opening + table.corrupt), model)
    assert data.corrupt is not None and data.wrong is not None
    clean, corrupt, answer = (x[0].tolist() for x in (data.prompts, data.corrupt, data.answers))
    plain = Reference(transformers.AutoModelForCausalLM.from_pretrained(given.name, dtype=torch.float32).eval())
    layer = config.n_layers * 3 // 4 - 1
    head, module, features = f"L{layer}H1", plain.heads(layer), slice(config.d_head, 2 * config.d_head)
    others = torch.arange(config.n_heads * config.d_head) // config.d_head != 1
    rest = [f"L{n}H{h}" for n in range(config.n_layers) for h in range(config.n_heads) if (n, h) != (layer, 1)]
    ablated = hw.ablate(model, data, components=head, method="zero", metric="logprob")
    circuit, direct = (
        hw.check_circuit(model, data, rest, metric="logprob"),
        plain.direct_logits(clean, module, features),
    )
    pairs = {
        "ablation": (
            ablated.to_frame().ablated[0],
            plain.logprob(clean, answer, inputs=[(module, lambda z: z * others)]),
        ),
        "patching": (
            hw.patch(model, data, components=head, metric="logprob").to_frame().patched[0],
            plain.patched(clean, corrupt, answer, module, features),
        ),
        "attribution": (hw.attribute(model, data, total=False)[head], float(direct[answer] - direct[data.wrong[0]])),
        "edge patching": (circuit.to_frame().value[0], plain.patched(corrupt, clean, answer, module, features)),
    }
    print_heading("Model", "Tokens", "Executor", *(f"Gap in {name}" for name in pairs))
    gaps = (f"{abs(ours - theirs):.0e}" for ours, theirs in pairs.values())
    print(table_line(given.name, len(clean), ablated.summary["executor"], *gaps))


if __name__ == "__main__":
    main()
