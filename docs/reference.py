"""Writes docs/api.md from the docstrings of `headwise`: `python docs/reference.py`."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import headwise

GROUPS = {
    "Models and examples": "load_pretrained read_prompts load_dataset Batch",
    "Analyses": (
        "explain report ablate_heads ablate prune_heads patch trace knockout attribute lens attention routing "
        "attention_patterns weights qk_circuit ov_circuit"
    ),
    "Circuits": "find_circuit check_circuit Circuit",
    "Directions and features": "probe steer features load_sae",
    "Your own edits": "Edit measure edited ablated activations Zero Mean Resample Add Set Scale Noise Project Knockout",
    "Generated text": "generate Generated",
    "Results": "Scores Explanation compare Comparison Report PlotlyFigure InputError",
    "Training": "train load evaluate Run Recipe Task Config",
}
_GROUPED = " ".join(GROUPS.values()).split()
GROUPS["Analyses"] += "".join(f" {name}" for name in headwise.__all__ if name not in _GROUPED)  # a new technique's
MEMBERS = {
    "Batch": "from_tokens columns with_columns corrupted to_frame",
    "Circuit": "load save",
    "Scores": "baseline top to_frame to_array per_example per_token by split figures directions save load",
    "Explanation": "save load",
    "Comparison": "to_frame save",
    "Report": "save html",
    "Run": "model task steps at task_with save",
    "Task": "data pairs",
}
_NOT_CALLED = ("Batch", "Scores", "Explanation", "Comparison", "PlotlyFigure", "Run", "Task", "InputError")
_OPENING = """# API reference

`import headwise as hw` gives every name on this page, and `help(hw.patch)` prints the same text. These names are public
and will keep working, also from `interp`, `tasks` and the modules of `analyses` that define them. All else may change.
`python docs/reference.py` writes this page from the docstrings.
"""


def call(name: str, item: Any) -> str:
    """Without annotations, which are long and are said in words."""
    if isinstance(item, property | cached_property):
        return name
    own = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))


def markdown(item: Any) -> str:
    text = re.sub(r"\n {8}", " ", inspect.getdoc(item) or "")
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", re.sub(r"(Args|Attributes):\n", "", text))
    return re.sub(r"\n {4}", " ", text.replace("Returns:", "**Returns:**"))


def page() -> str:
    parts = [_OPENING]
    for title, names in GROUPS.items():
        parts.append(f"## {title}\n")
        for name in names.split():
            item = getattr(headwise, name)
            parts.append(f"### {name}\n")
            if name not in _NOT_CALLED:
                parts.append(f"`{call(name, item)}`\n")
            parts.append(f"{markdown(item)}\n")
            for member in MEMBERS.get(name, "").split():
                own = getattr(item, member)
                signature = call(f"{name}.{member}", own)
                one_line = " ".join(markdown(own).split())
                parts.append(f"`{signature}`: {one_line}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
