"""An induction circuit wired in by hand, among heads that are busy but change nothing."""

import torch

from interp import Batch, Config
from interp.backends.build import build
from interp.models.weight_names import shapes

TOKENS = PLACES = 8
PLANTED = {"embed->L0H1.v", "L0H1->L1H2.k", "L1H2->logits"}
"""What tells a clean prompt from a corrupt one. The query and the value of L1H2 are alike in both."""


def model():
    """The stream has five parts: the token, its place, the previous token, the output, and one that nothing scores."""
    config = Config(TOKENS, PLACES, 40, 2, 3, 8, normalization_type=None)
    token, place, previous, output, junk = torch.eye(40).split(8)
    state, generator = {name: torch.zeros(shape) for name, shape in shapes(config).items()}, torch.Generator()
    state |= {"embed.W_E": token, "pos_embed.W_pos": place, "unembed.W_U": 5 * output.T}
    heads = {
        (0, 1): (40 * place.T, place.T.roll(1, 1), token.T, previous),
        (1, 2): (12 * token.T, previous.T, token.T, output),
    }
    for layer in range(2):
        for head in range(3):
            noise = [torch.randn(40, 8, generator=generator.manual_seed(9 * layer + 3 * head + n)) for n in range(3)]
            for letter, weight in zip("QKVO", heads.get((layer, head), (*noise, junk)), strict=True):
                state[f"blocks.{layer}.attn.W_{letter}"][head] = weight
    return build(config, state)


def pairs(count, seed):
    """`x A B C D A` gives B. The corrupt prompt is `x C B A D A`, which gives D: the same tokens stand at B and D."""
    generator = torch.Generator().manual_seed(seed)
    x, a, b, c, d = torch.rand(count, TOKENS, generator=generator).argsort()[:, :5].T
    clean, corrupt = torch.stack([x, a, b, c, d, a], 1), torch.stack([x, c, b, a, d, a], 1)
    return Batch.from_tokens(clean, b, wrong=d, corrupt=corrupt)
