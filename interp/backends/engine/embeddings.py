"""From token ids to their embeddings."""

from torch import Tensor
from torch.nn import functional

from interp.backends.engine.weights import Weights
from interp.models.precision import widened


def embedded_ids(w: Weights, tokens: Tensor) -> Tensor:
    """Each token's row of an embedding. That of padding is arbitrary."""
    for token, other in w.config.extras.embedded_as:
        tokens = tokens.masked_fill(tokens == token, other)
    return tokens.clamp(min=0)


def token_embeddings(w: Weights, tokens: Tensor) -> Tensor:
    x = widened(functional.embedding(embedded_ids(w, tokens), w.tensors["embed.W_E"]))
    scale = w.config.extras.embed_scale
    return x if scale == 1 else x * scale
