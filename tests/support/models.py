"""Small random models and examples."""

import torch
from hypothesis import strategies as st

from interp import Batch, Config
from interp.backends.build import build
from interp.edits.edit import BoundEdit
from interp.models.weight_names import shapes

SMALL = {"d_vocab": 11, "n_ctx": 12, "d_model": 12, "n_layers": 2, "n_heads": 2, "d_head": 4, "d_mlp": 10}


def random_state(config, seed=0):
    """Large enough, biases and gains too, for every component to matter."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator) * 0.35 + name.endswith(".w")
        for name, shape in shapes(config).items()
    }


def random_model(seed=0, **fields):
    if fields.get("architecture") == "encoder-decoder":
        fields = {"n_encoder_layers": 2} | fields
    config = Config(**SMALL | fields)
    return build(config, random_state(config, seed))


def random_batch(config, rows=6, seed=0, ragged=True, answer=1):
    """Few distinct tokens, so that rows share prefixes; a corrupt prompt differs from some position on."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(low, high, top):
        sizes = torch.randint(low if ragged else high, high + 1, (rows,), generator=generator)
        return [torch.randint(top, (int(size),), generator=generator) for size in sizes]

    inputs = tokens(3, 5, 2)
    for row in inputs:
        row[-1] = torch.randint(config.d_vocab, (), generator=generator)
    corrupt = [row.clone() for row in inputs]
    for row in corrupt:
        place = int(torch.randint(len(row), (), generator=generator))
        row[place] = (row[place] + 1 + torch.randint(3, (), generator=generator)) % config.d_vocab
    answers, wrong = tokens(1, answer, config.outputs), tokens(1, answer, config.outputs)
    for right, other in zip(answers, wrong, strict=True):
        other[0] = (right[0] + 1) % config.outputs
    if config.has_encoder:
        return Batch.from_tokens(tokens(1, 2, 3), answers, wrong=wrong, corrupt=corrupt, source=inputs)
    return Batch.from_tokens(inputs, answers, wrong=wrong, corrupt=corrupt)


@st.composite
def configs(draw):
    architecture = draw(st.sampled_from(["decoder", "decoder", "encoder-decoder", "classifier"]))
    schemes = ["standard", "rotary"] + ([] if architecture == "decoder" else ["sinusoidal", "alibi", "none"])
    heads = draw(st.sampled_from([(1, None), (2, None), (4, 2)]))
    fields = {
        "architecture": architecture,
        "n_layers": draw(st.integers(1, 3)),
        "n_heads": heads[0],
        "n_key_value_heads": heads[1],
        "d_mlp": draw(st.sampled_from([0, 10])),
        "act_fn": draw(st.sampled_from(["relu", "gelu", "gelu_new", "silu"])),
        "normalization_type": draw(st.sampled_from(["LN", "LNPre", "RMS", "RMSPre", None])),
        "positional_embedding_type": draw(st.sampled_from(schemes)),
        "rotary_adjacent_pairs": True,
    }
    # Without norms, gated MLPs square the stream at each layer, and rounding swamps any comparison.
    fields["gated_mlp"] = draw(st.booleans()) and fields["normalization_type"] is not None
    if architecture == "encoder-decoder":
        fields["n_encoder_layers"] = draw(st.integers(1, 2))
        fields["cross_attention"] = draw(st.sampled_from(["dot", "dot", "mean", "dummy"]))
        fields["summary"] = draw(st.booleans())
    else:
        fields["attention_dir"] = draw(st.sampled_from(["causal", "causal", "bidirectional"]))
    if architecture == "classifier":
        fields |= {"d_vocab_out": 2, "pooling": draw(st.sampled_from(["mean", "min"]))}
        fields["window_size"] = draw(st.sampled_from([None, 2]))
    return Config(**SMALL | fields)


def answer_length(config, wanted):
    return wanted if config.causal and config.architecture != "classifier" else 1


def trials(parts, operation, positions=None):
    """For a sweep: each component edited alone."""
    return [[BoundEdit((part,), operation, positions)] for part in parts]
