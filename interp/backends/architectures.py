"""The encoder-decoder and the encoder classifier, which a TransformerLens config alone cannot express.

They hold weights and hook points only; the arithmetic is the engine's.
"""

from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from interp.backends.engine import forward
from interp.backends.engine.weights import Weights
from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.hooks import HOOKS, hook_names
from interp.models.sites import Site, sites
from interp.models.tokens import lengths
from interp.models.weight_names import shapes


class _Hooked(HookedRootModule):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self._hook_names = {site: hook_names(site)[0] for kind in HOOKS for site in sites(cfg, kind)}
        for name, shape in shapes(cfg).items():
            self._place(name, nn.Parameter(torch.zeros(shape)))
        for name in self._hook_names.values():
            self._place(name, HookPoint())
        self.setup()

    def _place(self, name: str, leaf: nn.Parameter | nn.Module) -> None:
        """Put a weight or hook point at a dotted name, making the modules on the way."""
        parts = name.split(".")
        owner = self
        for part, below in pairwise(parts):
            if not hasattr(owner, part):
                owner.add_module(part, nn.ModuleList() if below.isdecimal() else nn.Module())
            owner = getattr(owner, part)
        setattr(owner, parts[-1], leaf)

    def _at(self, site: Site, value: Tensor) -> Tensor:
        point = self.hook_dict[self._hook_names[site]]
        if site.kind == "pattern":  # TransformerLens has heads before queries
            return point(value.transpose(1, 2)).transpose(1, 2)
        return point(value.clone() if site.kind in ("q", "k", "v") else value)  # hooks may write in place

    def _logits(self, tokens: Tensor, source: Tensor | None) -> Tensor:
        longest = max(tokens.shape[1], 0 if source is None else source.shape[1])
        if longest > self.cfg.n_ctx:
            raise InputError(f"{longest} tokens are more than the model's context of {self.cfg.n_ctx}")
        weights = Weights.from_state(self.cfg, dict(self.named_parameters()))
        everywhere = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        feed = Feed(tokens, everywhere, lengths(tokens), source)
        return forward.unembed(weights, forward.hidden(weights, feed, self._at), feed)


class EncoderDecoder(_Hooked):
    """Hooks are named as in TransformerLens's T5: `encoder.0.attn.hook_z`, `decoder.1.cross_attn.hook_pattern`."""

    def forward(
        self, source: Int[Tensor, "row source"], decoder_input: Int[Tensor, "row position"]
    ) -> Float[Tensor, "row position token"]:
        """Pad rows on the right with -1."""
        return self._logits(decoder_input, source)


class Classifier(_Hooked):
    """Hooks are named as in a `HookedTransformer`: `blocks.0.attn.hook_z`."""

    def forward(self, tokens: Int[Tensor, "row position"]) -> Float[Tensor, "row class"]:
        """Pad rows on the right with -1."""
        return self._logits(tokens, None)[:, 0]
