"""Patching against TransformerLens's own functions, and path patching against hooks written by hand."""

from dataclasses import replace

import pytest
import torch
from models import random_batch, random_model
from transformer_lens import patching

from analyses.patch import patch
from interp import InputError
from interp.models.describe import describe

THEIRS = {
    ("resid_pre", True): "resid_pre",
    ("resid_mid", True): "resid_mid",
    ("attn_out", True): "attn_out",
    ("mlp_out", True): "mlp_out",
    **{(site, True): f"attn_head_{name}_by_pos" for site, name in (("head", "out"), *zip("qkv", "qkv", strict=True))},
    **{(site, False): f"attn_head_{name}_all_pos" for site, name in (("head", "out"), *zip("qkv", "qkv", strict=True))},
    ("pattern", True): "attn_head_pattern_by_pos",
    ("pattern", False): "attn_head_pattern_all_pos",
}


@pytest.fixture(scope="module")
def model():
    return random_model().requires_grad_(False)


@pytest.fixture(scope="module")
def pairs(model):
    return random_batch(describe(model), ragged=False)


def logit_diff(logits, batch):
    return (logits[:, -1].gather(1, batch.answers) - logits[:, -1].gather(1, batch.wrong)).mean()


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize(("site", "by_position"), THEIRS)
def test_every_shared_site_equals_transformer_lens(model, pairs, site, by_position, direction):
    lender, target = (pairs.prompts, pairs.corrupt)[:: 1 if direction == "denoise" else -1]
    start, end = (logit_diff(model(tokens), pairs) for tokens in (target, lender))
    theirs = getattr(patching, f"get_act_patch_{THEIRS[site, by_position]}")(
        model,
        target,
        model.run_with_cache(lender)[1],
        lambda logits: (logit_diff(logits, pairs) - start) / (end - start),
    )
    if by_position and site in ("head", "q", "k", "v"):  # theirs is [layer, position, head]
        theirs = theirs.transpose(1, 2)
    ours = patch(model, pairs, site=site, by_position=by_position, direction=direction)
    assert ours.summary["executor"] == "engine"
    assert ours.to_frame().effect.tolist() == pytest.approx(theirs.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("to", ["L2H1.q", "L2H1.k", "L2H1.v", "logits"])
def test_a_path_holds_every_other_head_still(pairs, to):
    model = random_model(n_layers=3).requires_grad_(False)
    clean, corrupt = (model.run_with_cache(tokens)[1] for tokens in (pairs.prompts, pairs.corrupt))

    def held(z, hook):
        z = corrupt[hook.name].clone()
        if hook.layer() == 0:
            z[:, :, 1] = clean[hook.name][:, :, 1]
        return z

    with model.hooks([(lambda name: name.endswith("hook_z"), held)]):
        logits, arrived = model.run_with_cache(pairs.corrupt)

    def receive(value, hook):
        value[:, :, 1] = arrived[hook.name][:, :, 1]

    if to != "logits":
        logits = model.run_with_hooks(pairs.corrupt, fwd_hooks=[(f"blocks.2.attn.hook_{to[-1]}", receive)])
    found = patch(model, pairs, to=to).to_frame().set_index("component")
    assert found.patched["L0H1"] == pytest.approx(float(logit_diff(logits, pairs)), abs=1e-5)
    assert len(found) == (6 if to == "logits" else 4)


@pytest.mark.lens
@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_patching_the_whole_stream_restores_everything(architecture):
    model = random_model(architecture=architecture)
    batch, stack = random_batch(describe(model), answer=3), "enc." * (architecture != "decoder")
    for direction in ("denoise", "noise"):
        row = patch(model, batch, components=f"{stack}L1.resid_pre", direction=direction).to_frame().iloc[0]
        assert [row.effect, row.low, row.high] == pytest.approx([1, 1, 1], abs=1e-3)


def test_what_cannot_be_measured_is_an_error(model, pairs):
    with pytest.raises(InputError, match="gap so near zero"):
        patch(model, replace(pairs, corrupt=pairs.prompts))
    with pytest.raises(InputError, match="needs corrupt prompts"):
        patch(model, replace(pairs, corrupt=None))
    with pytest.raises(InputError, match="no direct path"):
        patch(model, pairs, to="L0H0.q")
    with pytest.raises(InputError, match="no mlp_out"):
        patch(random_model(d_mlp=0), pairs, site="mlp_out")


def test_ragged_prompts_are_lined_up_at_their_ends(model):
    batch = random_batch(describe(model), rows=8)
    table = patch(model, batch, site="resid_post", by_position=True).to_frame().set_index(["component", "position"])
    assert table.effect["L1.resid_post"].to_dict() == pytest.approx({-5: 0, -4: 0, -3: 0, -2: 0, -1: 1}, abs=1e-4)
    assert torch.tensor(table.effect["L0.resid_post"].to_numpy()).abs()[:-1].sum() > 1e-3
