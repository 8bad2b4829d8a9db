"""The table in docs/models.md, from what the tests check. `python tests/support/model_table.py` rewrites it."""

import re
from pathlib import Path

from zoo_table import TABLE

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
# For each row of TABLE, the published models that have its architecture.
MODELS = {
    "gpt2": "GPT-2, DistilGPT2",
    "neox-parallel": "Pythia",
    "gpt-neo": "GPT-Neo",
    "llama-tied-llama3": "Llama 3.1 and 3.2, SmolLM2",
    "mistral-window": "Mistral 7B",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2.5, DeepSeek-R1-Distill-Qwen",
    "qwen3": "Qwen3",
    "qwen3-moe": "Qwen3-30B-A3B",
    "gemma": "Gemma 2B",
    "gemma2-capped": "Gemma 2",
    "gemma3": "Gemma 3 1B",
    "gemma3-multimodal": "Gemma 3 4B",
    "gemma4": "Gemma 4",
    "gpt-oss": "gpt-oss",
    "olmo": "OLMo 1B",
    "olmo2": "OLMo 2",
    "olmo3": "OLMo 3 and 3.1",
    "olmoe": "OLMoE",
    "phi": "Phi-1.5, Phi-2",
    "phi3-longrope-unreached": "Phi-3-mini, Phi-3.5-mini, Phi-4-mini",
    "bigcode": "StarCoder",
    "starcoder2": "StarCoder2",
    "stablelm": "Stable LM 2 1.6B",
    "gptj": "GPT-J",
    "opt": "OPT, except 350M",
    "falcon": "Falcon 7B",
    "mpt": "MPT",
    "smollm3": "SmolLM3",
    "bloom": "BLOOM",
    "granite-scaled-stream": "Granite 3",
}
# By model type, those of test_hybrids.py and test_families.py. They run on hooks, and take these other analyses.
ON_HOOKS = {
    "t5": ("T5", ("weights", "attribute")),
    "qwen3_5_text": ("Qwen3.5", ("attribute",)),
    "qwen3_5_moe_text": ("Qwen3.5 with experts", ("attribute",)),
    "qwen3_next": ("Qwen3-Next", ("attribute",)),
    "lfm2": ("LFM2", ("attribute",)),
    "jamba": ("Jamba", ("attribute",)),
    "lfm2_moe": ("LFM2 with experts", ()),
    "bamba": ("Bamba", ()),
    "falcon_h1": ("Falcon-H1", ()),
    "granitemoehybrid": ("Granite 4.0-H", ()),
    "bert": ("BERT", ()),
}
# By model type, the checkpoints of benchmarks/real_weights.py and of test_pretrained.py.
REAL_WEIGHTS = {
    "gpt2": "gpt2",
    "gpt_neox": "EleutherAI/pythia-70m",
    "gpt_neo": "EleutherAI/gpt-neo-125m",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "phi": "microsoft/phi-1_5",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
}
COLUMNS = {"Engine and circuits": "circuit", "Weights": "weights", "Attribution": "attribute"}


def _line(models, model_type, analyses):
    cells = ["Yes" if analysis in analyses else "No" for analysis in COLUMNS.values()]
    checkpoint = f"`{REAL_WEIGHTS[model_type]}`" if model_type in REAL_WEIGHTS else "None"
    return f"| {' | '.join([models, f'`{model_type}`', *cells, checkpoint])} |"


def page():
    lines = [f"| Models | `model_type` | {' | '.join(COLUMNS)} | Real weights checked |", "|---" * 6 + "|"]
    for row, models in MODELS.items():
        model_type, _, refused = TABLE[row]
        lines.append(_line(models, model_type, set(COLUMNS.values()) - set(refused)))
    lines += [_line(models, model_type, analyses) for model_type, (models, analyses) in ON_HOOKS.items()]
    text, tables = re.subn(r"(?m)^\| Models \|.*\n(\|.*\n)*", "\n".join([*lines, ""]), PAGE.read_text("utf-8"))
    assert tables == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
