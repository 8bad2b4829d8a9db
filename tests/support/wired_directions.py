"""A variable wired into one direction, and a decoy in another that can be read but that nothing uses."""

import torch

from interp import Batch, Config
from interp.backends.build import build
from interp.models.weight_names import shapes

WIDTH, FILLERS = 16, 40
AXES = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))).Q.T
TRUE, DECOY, OUTPUT = AXES[:3]
EQUALS = 4 + FILLERS


def model():
    """Layer 0 averages all tokens into the last. Layer 1 adds nothing but the true variable, turned to the output."""
    config = Config(EQUALS + 1, 5, WIDTH, 2, 1, WIDTH, normalization_type=None)
    state = {name: torch.zeros(shape) for name, shape in shapes(config).items()}
    noise = torch.randn(FILLERS, WIDTH - 3, generator=torch.Generator().manual_seed(1)) @ AXES[3:]
    state["embed.W_E"] = torch.cat([torch.stack([-TRUE, TRUE, -DECOY, DECOY]) * 5, noise, torch.zeros(1, WIDTH)])
    state["blocks.0.attn.W_V"][0] = state["blocks.0.attn.W_O"][0] = torch.eye(WIDTH)
    state["pos_embed.W_pos"][-1] = AXES[-1] * 100
    state["blocks.1.attn.b_Q"][0, 0], state["blocks.1.attn.W_K"][0, :, 0] = 10, AXES[-1]  # the last token sees itself
    state["blocks.1.attn.W_V"][0, :, 0], state["blocks.1.attn.W_O"][0, 0] = TRUE, OUTPUT
    state["unembed.W_U"][:, 0], state["unembed.W_U"][:, 1] = -8 * OUTPUT, 8 * OUTPUT
    return build(config, state)


def pairs(count, seed=0):
    """`variable decoy filler filler =` gives the variable. Its partner has the other one, and a decoy drawn anew."""
    generator = torch.Generator().manual_seed(seed)
    variable, decoy, other = torch.randint(2, (3, count), generator=generator)
    rest = [*torch.randint(4, EQUALS, (2, count), generator=generator), torch.full((count,), EQUALS)]
    clean, corrupt = torch.stack([variable, 2 + decoy, *rest], 1), torch.stack([1 - variable, 2 + other, *rest], 1)
    batch = Batch.from_tokens(clean, variable, wrong=1 - variable, corrupt=corrupt)
    return batch.with_columns(variable=variable.tolist(), decoy=decoy.tolist())
