"""Small sparse autoencoders, as sae-lens saves them."""

import json

import torch

HOOK, SITE, FEATURES = "blocks.0.hook_resid_post", "L0.resid_post", 24
KINDS = {
    "standard": ("Standard", {}),
    "topk": ("TopK", {"k": 5}),
    "jumprelu": ("JumpReLU", {}),
    "gated": ("Gated", {}),
    "topk, by decoder norm": ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    "no b_dec": ("Standard", {"apply_b_dec_to_input": False}),
    "layer norm": ("TopK", {"k": 5, "normalize_activations": "layer_norm"}),
    "constant norm": ("JumpReLU", {"normalize_activations": "constant_norm_rescale"}),
}


def saved(folder, kind="standard", width=12, hook=HOOK, **metadata):
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    name, fields = KINDS[kind]
    about = SAEMetadata(hook_name=hook, **metadata)
    config = getattr(sae_lens, f"{name}SAEConfig")(d_in=width, d_sae=FEATURES, metadata=about, **fields)
    sae, generator = getattr(sae_lens, f"{name}SAE")(config), torch.Generator().manual_seed(0)
    for key, parameter in sae.named_parameters():
        drawn = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data = drawn.abs() if key == "threshold" else drawn
    sae.save_model(folder)
    return sae_lens.SAE.load_from_disk(folder).requires_grad_(False)


def reconfigured(folder, change):
    fields = json.loads((folder / "cfg.json").read_text())
    (folder / "cfg.json").write_text(json.dumps(change(fields)))
    return folder
