"""Gemma 4's per-layer embeddings: at the end of each layer, the stream gates a further embedding of the token."""

from functools import partial

from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine.embeddings import embedded_ids, token_embeddings
from interp.backends.engine.layout import Layout
from interp.backends.engine.nonlinearities import ACTIVATIONS
from interp.backends.engine.weights import Weights
from interp.models.precision import widened
from interp.models.sites import Site
from interp.models.weight_names import block_name


def gated_embedding(w: Weights, site: Site, x: Tensor, tokens: Int[Tensor, "row position"], layout: Layout) -> Tensor:
    """What it adds to the residual stream `x`."""
    if (output := layout.known(site)) is not None:
        return layout.at(site, output)
    name = block_name(site) + ".ple"
    gate = ACTIVATIONS[w.config.act_fn](w.linear(f"{name}.gate", layout.read(site, x)))
    embedding = layout.embedded(partial(_embedding, w, site.layer), tokens)
    output = w.linear(f"{name}.out", gate * embedding)
    return layout.at(site, w.rms_norm(f"{name}.norm", output))


def _embedding(w: Weights, layer: int, tokens: Int[Tensor, "*token"]) -> Float[Tensor, "*token feature"]:
    """Half is looked up in the layer's own table, and half is projected from the usual embedding."""
    width = w.config.extras.ple_width
    start = layer * width
    stop = start + width
    own = widened(w.tensors["ple.W_E"][:, start:stop][embedded_ids(w, tokens)]) * width**0.5
    projected = w.linear("ple.in", token_embeddings(w, tokens), start, stop) * w.config.d_model**-0.5
    return (own + w.rms_norm("ple.norm", projected)) * 2**-0.5
