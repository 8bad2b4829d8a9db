"""Follows the calls that a user makes to a model, to know which token of which example each activation belongs to.

A hook sees a bare tensor. It cannot tell padding from text, or how many tokens are already in the KV cache.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from inspect import signature
from threading import get_ident
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.models.adapters.kv_cache import CACHE_UPDATE, caching_layers, with_cache_found
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.hooks import OWN_FEED
from interp.models.lens import LensModule, inner
from interp.models.model import Model
from interp.models.sites import Site
from interp.models.tokens import PAD

Real = Bool[Tensor, "row position"]


@dataclass(eq=False)
class Calls:
    model: Model
    moving_end: bool
    """Whether the prompt is taken to end with each call's last token, and not where generation began."""
    _cached: int = 0
    _given: dict[bool, Real | None] = field(default_factory=dict)
    """The real tokens of this call's own input, for the source (True) and the output, where that is known."""
    _prompt: Real | None = None
    _generating: bool = False
    _generation_mask: Tensor | None = None
    """What `generate` was given. With a static cache, it passes the model a mask of another form."""
    _generation_prompts: int | None = None
    """How many it was given. Each may become several rows, one for each beam or sample, which stand together."""
    _ids: Any = None
    """What the model was given in the pass that began the prompts."""
    _prompt_tokens: Tensor | None = None
    _laid_out: Real | None = None

    def layout(self, on_source: bool, rows: int, width: int, device: torch.device) -> tuple[Feed, Tensor]:
        """For an activation of this shape: the rows so far without their padding, and each of its tokens' position."""
        if (own := OWN_FEED.get()) is not None:
            return own, torch.arange(width, device=device).masked_fill(~own.mask(on_source), -1)
        cached = 0 if on_source else self._cached
        real = torch.ones(rows, cached + width, dtype=torch.bool, device=device)
        given = self._given.get(on_source)
        prompt = None if on_source else self._prompt
        if given is not None and len(given) == rows and given.shape[1] in (width, cached + width):
            real[:, -given.shape[1] :] = given
        if prompt is not None and len(prompt) == rows and prompt.shape[1] <= real.shape[1]:
            real[:, : prompt.shape[1]] = prompt
        else:
            prompt = real if self._generating else real[:, : cached or None]
            self._prompt = self._prompt if on_source else prompt
        ends = (real if self.moving_end else prompt).sum(1)
        tokens = _packed(real)
        source = self._given.get(True)
        if on_source:
            source = tokens
        elif source is not None:
            source = _packed(source.to(device)) if len(source) == rows else None
        self._laid_out = real
        examples = torch.arange(rows, device=device) // (rows // self.examples(rows))
        feed = Feed(tokens, ends[:, None] - 1, ends, source, examples, may_hold_answers=not self._generating)
        return feed, (real.cumsum(1) - 1).masked_fill(~real, -1)[:, cached:]

    def examples(self, rows: int) -> int:
        """How many examples these rows are of."""
        prompts = self._generation_prompts
        return prompts if prompts and rows % prompts == 0 else rows

    def real_keys(self, site: Site) -> Real | None:
        """Which keys of the pattern that was last laid out are no padding, if that is known."""
        return self._given.get(True) if site.stack == "cross" else self._laid_out

    def prompt_tokens(self) -> Int[Tensor, "row position"] | None:
        """A decoder's, padded on the right, if it was given ids. It is one object until other prompts begin."""
        real = self._prompt
        if self._prompt_tokens is None and real is not None and getattr(self._ids, "shape", None) == real.shape:
            rows = [ids[own].cpu() for ids, own in zip(self._ids.to(real.device), real, strict=True)]
            self._prompt_tokens = pad_sequence(rows, batch_first=True, padding_value=PAD)
        return self._prompt_tokens

    def begin(self, given: dict[str, Any]) -> None:
        """A forward pass begins, with these arguments."""
        self._cached = _cached_tokens(given)
        if not (self._cached or self._generating):
            self._prompt = None
        tokens = _first(given, "input_ids", "input", "source", "tokens")
        is_text = isinstance(tokens, str | list)
        if is_text and not self.model.config.has_encoder and hasattr(self.model.module, "to_tokens"):
            options = {name: given[name] for name in ("prepend_bos", "padding_side") if given.get(name) is not None}
            tokens = self.model.module.to_tokens(tokens, **options)
        if self._prompt is None:
            self._ids = tokens
            self._prompt_tokens = None
        mask = _first(given, "attention_mask", "one_zero_attention_mask")
        if not _is_flat(mask) and self._generation_mask is not None and not self._cached and tokens is not None:
            mask = self._generation_mask.repeat_interleave(len(tokens) // len(self._generation_mask), 0)
        real = mask.bool() if _is_flat(mask) else self._real(tokens)
        self._given = {self.model.config.has_encoder: real}
        if self.model.config.has_encoder and isinstance(output := _first(given, "decoder_input"), Tensor):
            self._given[False] = output != PAD

    @contextmanager
    def generating(self, prompts: Any, mask: Any) -> Iterator[None]:
        """Without a KV cache, each step is a whole new pass, and only the first shows where the prompt ends."""
        self._generating = True
        self._prompt = None
        self._generation_mask = mask if _is_flat(mask) else None
        self._generation_prompts = _row_count(prompts)
        try:
            yield
        finally:
            self._generating = False
            self._generation_mask = None
            self._generation_prompts = None

    def _real(self, tokens: Any) -> Real | None:
        """With no mask, padding is a run of the padding token at either end of some row of several."""
        if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim != 2 or self._cached:
            return None
        tokenizer = self.model.lens_tokenizer
        if (pad := getattr(tokenizer, "pad_token_id", None)) is None or len(tokens) == 1:
            return tokens != PAD
        padding = tokens == pad
        before = padding.cumprod(1).sum(1, keepdim=True)
        after = padding.flip(1).cumprod(1).sum(1, keepdim=True)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        # What every row has, such as a BOS that is also the padding token, is no padding.
        return (places >= before - before.min()) & (places < tokens.shape[1] - (after - after.min()))


@contextmanager
def followed(model: LensModule, calls: Calls) -> Iterator[None]:
    """TransformerLens calls `forward` directly, past torch's hooks, so the methods themselves are wrapped."""
    running = set[int]()

    def forward(names: list[str], original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if get_ident() in running:  # one part of the model is calling another
            return original(*arguments, **keywords)
        calls.begin(dict(zip(names, arguments, strict=False)) | keywords)
        running.add(get_ident())
        try:
            return original(*arguments, **keywords)
        finally:
            running.remove(get_ident())

    def generate(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        prompts = arguments[0] if arguments else _first(keywords, "input_ids", "inputs", "input", "inputs_embeds")
        with calls.generating(prompts, keywords.get("attention_mask")):
            return original(*arguments, **keywords)

    with ExitStack() as stack:
        for entrance in _entrances(inner(model), calls.model.config):
            names = list(signature(entrance.forward).parameters)
            stack.enter_context(replaced(entrance, "forward", partial(forward, names)))
        for owner in {model, inner(model)}:
            if hasattr(type(owner), "generate"):
                stack.enter_context(replaced(owner, "generate", generate))
        for layer in caching_layers(model):
            stack.enter_context(replaced(layer, CACHE_UPDATE, with_cache_found))
        yield


def _entrances(model: Any, config: Config) -> set[Any]:
    """The modules that take tokens. A Hugging Face model's body does too, and `generate` calls its encoder alone."""
    if not hasattr(type(model), "base_model"):
        return {model}
    return {model, model.base_model, model.get_encoder() if config.has_encoder else model.get_decoder()}


@contextmanager
def replaced(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, a method is `wrapper(method, ...)`."""
    original = getattr(owner, name)
    own = name in vars(owner)
    vars(owner)[name] = _Replacement(original, wrapper)
    try:
        yield
    finally:
        if own:
            vars(owner)[name] = original
        else:
            del vars(owner)[name]


class _Replacement:
    def __init__(self, method: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        update_wrapper(self, method, updated=())  # generation reads its signature
        self._method = method
        self._wrapper = wrapper

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapper(self._method, *arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model gets its own method."""
        return copy.deepcopy(self._method, memo)


def _row_count(prompts: Any) -> int | None:
    if isinstance(prompts, str):
        return 1
    has_rows = isinstance(prompts, list) or (isinstance(prompts, Tensor) and prompts.ndim > 1)
    return len(prompts) if has_rows else None


def _is_flat(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _first(given: dict[str, Any], *names: str) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)


def _cached_tokens(given: dict[str, Any]) -> int:
    if (cache := given.get("past_kv_cache")) is not None:
        return int(cache[0].past_keys.shape[1])
    cache = _first(given, "past_key_values", "cache")
    return 0 if cache is None else int(cache.get_seq_length())


def _packed(real: Real) -> Int[Tensor, "row position"]:
    """Rows of these lengths, padded on the right. Which tokens they hold does not matter."""
    return torch.where(torch.arange(real.shape[1], device=real.device) < real.sum(1, keepdim=True), 0, PAD)
