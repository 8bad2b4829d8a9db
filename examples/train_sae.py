"""Train a small TopK SAE on distilgpt2, on text that the model writes itself: `python examples/train_sae.py FOLDER`.

It is for trying `headwise features` without a published SAE, and is far too briefly trained for research.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER, FEATURES, K = "distilgpt2", 3, 2048, 32
OPENINGS = ["When Mary and", "The war lasted", "After lunch, John", "The capital of", "She said that", "In the morning"]


@torch.no_grad()
def stream(texts: int, tokens: int = 24) -> torch.Tensor:
    """The residual stream before `LAYER`, at every token but the BOS."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    found = []
    for opening in OPENINGS:
        start = tokenizer([tokenizer.bos_token + opening] * (texts // len(OPENINGS)), return_tensors="pt")
        written = model.generate(**start, do_sample=True, min_length=tokens, max_length=tokens, pad_token_id=0)  # type: ignore[misc]
        found.append(model.transformer(written, output_hidden_states=True).hidden_states[LAYER][:, 1:].flatten(0, 1))
    return torch.cat(found)


def fit(x: torch.Tensor, steps: int) -> dict[str, torch.Tensor]:
    """On the centred and scaled stream. The scale is folded back into the weights."""
    centre, scale = x.mean(0), x.std(0).mean()
    x = (x - centre) / scale
    decoder = torch.nn.functional.normalize(
        x[torch.randint(len(x), (FEATURES,))] + 0.3 * torch.randn(FEATURES, x.shape[1])
    )
    weights = [0.1 * decoder.T.contiguous(), torch.zeros(FEATURES), decoder]
    encoder, bias, decoder = (weight.requires_grad_() for weight in weights)
    optimizer = torch.optim.Adam([encoder, bias, decoder], 1e-3)
    for _ in range(steps):
        batch = x[torch.randint(len(x), (256,))]
        top = (batch @ encoder + bias).topk(K)
        active = torch.zeros(len(batch), FEATURES).scatter(1, top.indices, top.values.relu())
        optimizer.zero_grad()
        (active @ decoder - batch).square().mean().backward()
        optimizer.step()
    return {"W_enc": encoder / scale, "b_enc": bias, "W_dec": decoder * scale, "b_dec": centre}


def main(folder: Path, texts: int = 720, steps: int = 500) -> None:
    torch.manual_seed(0)
    weights = fit(stream(texts), steps)
    about = {"model_name": MODEL, "hook_name": f"blocks.{LAYER}.hook_resid_pre", "prepend_bos": True}
    config = {"architecture": "topk", "k": K, "d_in": len(weights["b_dec"]), "d_sae": FEATURES, "metadata": about}
    folder.mkdir(parents=True)
    (folder / "cfg.json").write_text(json.dumps(config))
    save_file(
        {name: weight.detach().contiguous() for name, weight in weights.items()}, folder / "sae_weights.safetensors"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
