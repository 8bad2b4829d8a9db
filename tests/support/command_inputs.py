"""Commands that do long work, and the files for them to work on."""

import json
import shutil
from functools import partial

import pandas as pd
import safetensors.torch
import torch

import headwise as hw

COMMANDS = {
    "ablate": "ablate --positions who",
    "patch": "patch",
    "neurons": "ablate --components L1.neurons --screen 6",
    "circuit": "circuit --steps 1 --exact 2 --removal-pairs 2",
    "steer": "steer --label side --components L0.resid_post,L1.resid_post",
    "das": "steer --method das --steps 6 --components L0.resid_post,L1.resid_post",
    "probe": "probe --label side",
    "features": "features --sae sae --screen 6",
}


def write_inputs(folder, llama):
    """A model, a prompt file and an SAE."""
    shutil.copytree(llama.folder, folder / "model")
    data = hw.load_dataset("ioi", llama.model, examples=24)
    parts = {"clean": data.prompts, "corrupt": data.corrupt, "answer": data.answers, "wrong": data.wrong}
    decode = partial(data.codec.tokenizer.decode, skip_special_tokens=True)
    table = pd.DataFrame({name: [decode(row[row >= 0]) for row in rows] for name, rows in parts.items()})
    table = table.assign(side=["left", "right"] * 12, who=3)
    table.to_csv(folder / "data.csv", index=False)

    drawn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weights = {"W_enc": drawn(16, 12), "W_dec": drawn(12, 16), "b_enc": drawn(12), "b_dec": drawn(16)}
    settings = {"architecture": "jumprelu", "d_in": 16, "d_sae": 12, "hook_name": "blocks.0.hook_resid_post"}
    (folder / "sae").mkdir()
    safetensors.torch.save_file(weights | {"threshold": torch.zeros(12)}, folder / "sae/sae_weights.safetensors")
    (folder / "sae/cfg.json").write_text(json.dumps(settings))
    return folder
