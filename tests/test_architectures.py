"""Our own architectures against plain torch."""

import pytest
import torch
from models import SMALL, random_model, random_state

from interp import Config
from interp.lens.build import build


def torch_names(state):
    """Our weights as `torch.nn.Transformer` holds them."""
    found = {f"{s}.norm.{b}": state[f"{s}_final_ln.{b[0]}"] for s in ("encoder", "decoder") for b in ("weight", "bias")}
    for stack, layer in ((stack, layer) for stack in ("encoder", "decoder") for layer in range(2)):
        ours = {name.split(".", 2)[2]: x for name, x in state.items() if name.startswith(f"{stack}.{layer}.")}
        block = {"linear1.weight": ours["mlp.W_in"].T, "linear1.bias": ours["mlp.b_in"]}
        block |= {"linear2.weight": ours["mlp.W_out"].T, "linear2.bias": ours["mlp.b_out"]}
        for n in range(1, 3 + (stack == "decoder")):
            block |= {f"norm{n}.weight": ours[f"ln{n}.w"], f"norm{n}.bias": ours[f"ln{n}.b"]}
        for a, b in [("attn", "self_attn"), ("cross_attn", "multihead_attn")][: 1 + (stack == "decoder")]:
            block[f"{b}.in_proj_weight"] = torch.cat([ours[f"{a}.W_{x}"].mT.flatten(0, 1) for x in "QKV"])
            block[f"{b}.in_proj_bias"] = torch.cat([ours[f"{a}.b_{x}"].flatten() for x in "QKV"])
            block |= {f"{b}.out_proj.weight": ours[f"{a}.W_O"].flatten(0, 1).T, f"{b}.out_proj.bias": ours[f"{a}.b_O"]}
        found |= {f"{stack}.layers.{layer}.{name}": x for name, x in block.items()}
    return found


@pytest.mark.lens
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_encoder_decoder_is_torchs_transformer():
    config = Config(**SMALL | {"d_head": 6}, architecture="encoder-decoder", n_encoder_layers=2)
    state, reference = random_state(config), torch.nn.Transformer(12, 2, 2, 2, 10, 0, batch_first=True, norm_first=True)
    reference.load_state_dict(torch_names(state))
    source, target = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, -1, -1]]), torch.tensor([[0, 9, 3], [0, 4, 4]])
    hidden = reference(
        state["embed.W_E"][source] + state["encoder_pos_embed.W_pos"][:5],
        state["embed.W_E"][target] + state["pos_embed.W_pos"][:3],
        tgt_mask=torch.nn.Transformer.generate_square_subsequent_mask(3),
        src_key_padding_mask=source < 0,
        memory_key_padding_mask=source < 0,
    )
    logits, cache = build(config, state).run_with_cache(source, target)
    torch.testing.assert_close(logits, hidden @ state["unembed.W_U"], atol=1e-5, rtol=0)
    assert cache["decoder.1.cross_attn.hook_pattern"].shape == (2, 2, 3, 5)


@pytest.mark.lens
@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_a_decoder_cannot_see_later_tokens(architecture):
    model, source = random_model(architecture=architecture), [torch.tensor([[1, 2]])] * (architecture != "decoder")
    first, second = (model(*source, torch.tensor([[3, 4, last]]))[0] for last in (5, 6))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2], second[2])


def test_dummy_attention_sees_the_source_only_through_the_summary():
    def gap(summary):
        model = random_model(architecture="encoder-decoder", cross_attention="dummy", summary=summary)
        first, second = (model(torch.tensor([source]), torch.tensor([[0, 3]])) for source in ([1, 2], [5, 6]))
        return (first - second).abs().max()

    assert gap(False) == 0 < gap(True)
