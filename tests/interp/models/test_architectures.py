"""Our own architectures against plain torch."""

import math

import pytest
import torch
from models import SMALL, random_model, random_state

from analyses.ablate import ablate_heads
from interp import Batch, Config
from interp.backends.build import build


def torch_block(state, name, cross=False):
    """One of our blocks as `torch.nn.TransformerEncoderLayer`, or with `cross` as the decoder's, holds it."""
    ours = {key.removeprefix(f"{name}."): x for key, x in state.items() if key.startswith(f"{name}.")}
    block = {"linear1.weight": ours["mlp.W_in"].T, "linear1.bias": ours["mlp.b_in"]}
    block |= {"linear2.weight": ours["mlp.W_out"].T, "linear2.bias": ours["mlp.b_out"]}
    for n in range(1, 3 + cross):
        block |= {f"norm{n}.weight": ours[f"ln{n}.w"], f"norm{n}.bias": ours[f"ln{n}.b"]}
    for a, b in [("attn", "self_attn"), ("cross_attn", "multihead_attn")][: 1 + cross]:
        block[f"{b}.in_proj_weight"] = torch.cat([ours[f"{a}.W_{x}"].mT.flatten(0, 1) for x in "QKV"])
        block[f"{b}.in_proj_bias"] = torch.cat([ours[f"{a}.b_{x}"].flatten() for x in "QKV"])
        block |= {f"{b}.out_proj.weight": ours[f"{a}.W_O"].flatten(0, 1).T, f"{b}.out_proj.bias": ours[f"{a}.b_O"]}
    return block


def torch_names(state):
    """Our weights as `torch.nn.Transformer` holds them."""
    found = {f"{s}.norm.{b}": state[f"{s}_final_ln.{b[0]}"] for s in ("encoder", "decoder") for b in ("weight", "bias")}
    for stack, layer in ((stack, layer) for stack in ("encoder", "decoder") for layer in range(2)):
        block = torch_block(state, f"{stack}.{layer}", cross=stack == "decoder")
        found |= {f"{stack}.layers.{layer}.{name}": x for name, x in block.items()}
    return found


def sinusoids(length, width):
    """Vaswani et al. (2017), section 3.5."""
    waves = [(math.cos if i % 2 else math.sin, 10000 ** (2 * (i // 2) / width)) for i in range(width)]
    return torch.tensor([[wave(place / period) for wave, period in waves] for place in range(length)])


def embedded(config, state, row):
    x = state["embed.W_E"][row]
    if config.positional_embedding_type == "standard":
        return x + state["pos_embed.W_pos"][: len(row)]
    return x + sinusoids(len(row), config.d_model) if config.positional_embedding_type == "sinusoidal" else x


def score_mask(config, length, causal):
    """`[head, query, key]`. ALiBi takes a slope times the distance off each score; our slopes are 2, 1, 1/2, ..."""

    def entry(slope, query, key):
        if (causal and key > query) or abs(query - key) >= (config.window_size or length):
            return -math.inf
        return -slope * abs(query - key) if config.positional_embedding_type == "alibi" else 0.0

    places = range(length)
    return torch.tensor([[[entry(m, q, k) for k in places] for q in places] for m in (2.0, 1.0, 0.5)])


def torch_classifier(config, state, row):
    x = embedded(config, state, row)
    for name in ("blocks.0", "blocks.1"):
        layer = torch.nn.TransformerEncoderLayer(12, 3, 10, 0, norm_first=True)
        layer.load_state_dict(torch_block(state, name))
        x = layer(x, score_mask(config, len(row), config.attention_dir == "causal"))
    logits = torch.nn.functional.layer_norm(x, [12], state["ln_final.w"], state["ln_final.b"]) @ state["unembed.W_U"]
    return logits.mean(0) if config.pooling == "mean" else logits[logits.softmax(1)[:, -1].argmin()]


@pytest.mark.parametrize("positions", ["standard", "sinusoidal", "alibi", "none"])
@pytest.mark.parametrize(
    "fields",
    [
        {"attention_dir": "bidirectional"},
        {"attention_dir": "bidirectional", "pooling": "min", "window_size": 2},
        {"attention_dir": "causal", "pooling": "min"},
    ],
)
def test_the_classifier_is_torchs_encoder_pooled(positions, fields):
    shape = SMALL | {"n_heads": 3, "d_vocab_out": 3}
    config = Config(**shape, **fields, architecture="classifier", positional_embedding_type=positions)
    state, rows = random_state(config), [[1, 2, 3, 4, 5, 9, 9, 0], [6, 7, 8], [10, 3, 3, 1, 2]]
    model, padded = build(config, state), torch.tensor([row + [-1] * (8 - len(row)) for row in rows])
    expected = torch.stack([torch_classifier(config, state, row) for row in rows]).detach()
    torch.testing.assert_close(model(padded), expected, atol=1e-5, rtol=0)

    without = state | {"blocks.0.attn.W_O": state["blocks.0.attn.W_O"] * torch.tensor([1, 0, 1])[:, None, None]}
    ablated = torch.stack([torch_classifier(config, without, row) for row in rows]).detach()
    drop = (expected.log_softmax(1) - ablated.log_softmax(1))[:, 2].mean()
    scores = ablate_heads(model, Batch.from_tokens(rows, [2] * 3), heads="L0H1", method="zero", metric="logprob")
    assert (scores.summary["executor"], scores["L0H1"]) == ("engine", pytest.approx(float(drop), abs=1e-5))


@pytest.mark.parametrize("positions", ["sinusoidal", "alibi"])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_encoder_decoders_positions_are_the_papers(positions):
    shape = SMALL | {"n_heads": 3, "n_encoder_layers": 2}
    config = Config(**shape, architecture="encoder-decoder", positional_embedding_type=positions)
    state, reference = random_state(config), torch.nn.Transformer(12, 3, 2, 2, 10, 0, norm_first=True)
    reference.load_state_dict(torch_names(state))
    source, target = [1, 2, 3, 4, 5, 7], [0, 9, 3, 6]
    hidden = reference(
        embedded(config, state, source),
        embedded(config, state, target),
        src_mask=score_mask(config, len(source), causal=False),
        tgt_mask=score_mask(config, len(target), causal=True),
    )
    logits = build(config, state)(torch.tensor([source]), torch.tensor([target]))[0]
    torch.testing.assert_close(logits, hidden @ state["unembed.W_U"], atol=1e-5, rtol=0)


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
