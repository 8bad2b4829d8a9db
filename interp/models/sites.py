"""The places in a model that can be read and replaced, and the names that users call them by."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast

from interp.errors import InputError, shown
from interp.models.config import Config

Stack = Literal["", "enc", "dec", "cross"]
Kind = Literal[
    "resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "neurons", "mlp_out", "resid_post"
]  # fmt: skip

HEAD_KINDS: tuple[Kind, ...] = ("q", "k", "v", "pattern", "z")
_ATTENTION: tuple[Kind, ...] = (*HEAD_KINDS, "attn_out")
_STEPS = (
    "resid_pre", *_ATTENTION, "resid_mid", *(f"cross {kind}" for kind in _ATTENTION), "neurons", "mlp_out", "resid_post"
)  # fmt: skip
_SUFFIXES = {"z": "", "mlp_out": ".mlp", "attn_out": ".attn"}
_NAME = re.compile(r"(?:(enc|dec|cross)\.)?l(\d+)(?:h(\d+))?(?:\.([a-z_]+))?")
_NEURON = re.compile(r"(?:(enc|dec)\.)?l(\d+)n(\d+)")

Names = str | Iterable[str]
"""Components as users give them: `"L9H6"`, `"L9H6,L9H9"`, or a list of such strings."""


@dataclass(frozen=True)
class Site:
    """One activation of one layer, laid out `[row, position, feature]` or `[row, position, head, feature]`.

    A pattern's features are its key positions, so that it is sliced and patched like any other activation.
    """

    kind: Kind
    layer: int
    stack: Stack = ""

    def at(self, kind: Kind) -> "Site":
        return Site(kind, self.layer, self.stack)

    @property
    def order(self) -> tuple[int, int]:
        """Sorts the sites of the encoder, or of the decoder, as the forward pass meets them."""
        return self.layer, _STEPS.index(f"cross {self.kind}" if self.stack == "cross" else self.kind)

    @property
    def on_source(self) -> bool:
        """Whether its positions are those of the encoder's input."""
        return self.stack == "enc" or (self.stack == "cross" and self.kind in ("k", "v"))

    @property
    def keys_on_source(self) -> bool:
        """Whether its attention looks at the encoder's input."""
        return self.stack in ("enc", "cross")

    def feeds(self, reader: "Site") -> bool:
        """Whether what is written here reaches `reader` along one residual stream."""
        crosses = (self.stack, reader.stack) == ("enc", "cross")
        return self.on_source == reader.on_source and (crosses or self.order < reader.order)


@dataclass(frozen=True)
class Component:
    """A site, or one head or neuron of it."""

    site: Site
    head: int | None = None
    embed: bool = False
    """Whether it goes by the name `embed`: the first `resid_pre`, which is the token and position embeddings."""
    neuron: int | None = None

    def __str__(self) -> str:
        stack = f"{self.site.stack}." if self.site.stack else ""
        if self.embed:
            return f"{stack}embed"
        if self.neuron is not None:
            return f"{stack}L{self.site.layer}N{self.neuron}"
        head = "" if self.head is None else f"H{self.head}"
        return f"{stack}L{self.site.layer}{head}{_SUFFIXES.get(self.site.kind, '.' + self.site.kind)}"


def output_stack(config: Config) -> Stack:
    return "dec" if config.has_encoder else ""


def sites(config: Config, kind: Kind) -> list[Site]:
    """Every site of one kind that the model has."""
    if kind in ("neurons", "mlp_out") and not config.d_mlp:
        return []
    if kind == "resid_mid" and (config.parallel_attn_mlp or not config.d_mlp):
        return []
    depths: dict[Stack, int] = {"enc": config.n_encoder_layers, output_stack(config): config.n_layers}
    if config.has_encoder and kind in _ATTENTION:
        depths["cross"] = config.n_layers
    return [Site(kind, layer, stack) for stack, depth in depths.items() for layer in range(depth)]


def components(config: Config, kind: Kind) -> list[Component]:
    """Every component of one kind. Keys and values belong to key/value heads, of which there may be fewer.

    Neurons are many, so each layer's are one component here.
    """
    heads = range(config.kv_heads if kind in ("k", "v") else config.n_heads) if kind in HEAD_KINDS else [None]
    return [Component(site, head) for site in sites(config, kind) for head in heads]


def features(config: Config, site: Site) -> int | None:
    """How wide a site's activation is, or one head's. None for a pattern, which is as wide as the example is long."""
    if site.kind == "neurons":
        return config.d_mlp
    return None if site.kind == "pattern" else config.d_head if site.kind in HEAD_KINDS else config.d_model


def by_site(parts: Iterable[Component]) -> dict[Site, list[int] | None]:
    """The heads meant at each site; None at a site that has none."""
    heads: dict[Site, list[int]] = {}
    for part in parts:
        heads.setdefault(part.site, []).extend([] if part.head is None else [part.head])
    return {site: chosen or None for site, chosen in heads.items()}


def parse_name(name: str) -> Component | None:
    """The component that a name spells, whether or not a given model has it."""
    if embed := re.fullmatch(r"(?:(enc|dec)\.)?embed", name.lower()):
        return Component(Site("resid_pre", 0, cast(Stack, embed[1] or "")), embed=True)
    if neuron := _NEURON.fullmatch(name.lower()):
        return Component(Site("neurons", int(neuron[2]), cast(Stack, neuron[1] or "")), neuron=int(neuron[3]))
    match = _NAME.fullmatch(name.lower())
    if not match:
        return None
    stack, layer, head, suffix = match.groups()
    kind = {None: "z", "mlp": "mlp_out", "attn": "attn_out"}.get(suffix, suffix)
    if kind not in _STEPS or not (head or suffix):
        return None
    return Component(Site(cast(Kind, kind), int(layer), cast(Stack, stack or "")), int(head) if head else None)


def is_head(name: object) -> bool:
    """Whether it names a head, or an input of one."""
    return isinstance(name, str) and (part := parse_name(name)) is not None and part.head is not None


def is_neuron(name: object) -> bool:
    return isinstance(name, str) and _NEURON.fullmatch(name.lower()) is not None


def is_feature(name: object) -> bool:
    """Whether it names a feature of a sparse autoencoder."""
    return isinstance(name, str) and re.fullmatch(r"F[0-9]+", name) is not None


def split_names(names: Names | Iterable[Component]) -> tuple[str, ...]:
    """Single names, from a list or from text with commas."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if odd := [name for name in given if not isinstance(name, str | Component)]:
        hint = "; scores.top(5) gives the names in a result" if hasattr(odd[0], "top") else ""
        raise InputError(f'components are given by name, such as "L9H6" or "L3.mlp", not as {shown(odd[0])}{hint}')
    return tuple(re.findall(r"[^\s,+]+", ",".join(map(str, given))))


def parse(names: Names, config: Config) -> tuple[Component, ...]:
    """The model's components by name, each once, in the order given. `L9.pattern` stands for all the layer's heads."""
    found: dict[Component, None] = {}
    for name in split_names(names):
        asked = parse_name(name)
        if asked and asked.embed:
            asked = Component(Site("resid_pre", 0, asked.site.stack or output_stack(config)), embed=True)
        at_site = _at_sites(config, asked.site.kind).get(asked.site, []) if asked else []
        if asked and asked.neuron is not None:
            at_site = [asked] if at_site and asked.neuron < config.d_mlp else []
        if asked is None or not (meant := [part for part in at_site if asked.head in (None, part.head)]):
            hint = ". An SAE's feature is measured by features(), and edited by the SAE's remove() and add()"
            hint *= is_feature(name.upper())
            raise InputError(f"this model has no component {name!r}; it has {_inventory(config, asked)}{hint}")
        found |= dict.fromkeys([asked] if asked.embed else meant)
    if not found:
        raise InputError(f"no component was named; this model has {_inventory(config, None)}")
    return tuple(found)


@lru_cache(maxsize=64)
def _at_sites(config: Config, kind: Kind) -> dict[Site, list[Component]]:
    found: dict[Site, list[Component]] = {}
    for part in components(config, kind):
        found.setdefault(part.site, []).append(part)
    return found


def group_name(group: Iterable[Component]) -> str:
    return "+".join(map(str, group))


def _inventory(config: Config, asked: Component | None) -> str:
    kinds: list[Kind] = ["z", "mlp_out", *([asked.site.kind] if asked else [])]
    spans = []
    for kind in dict.fromkeys(kinds):
        for stack in dict.fromkeys(site.stack for site in sites(config, kind)):
            members = [c for c in components(config, kind) if c.site.stack == stack]
            if kind == "neurons":
                members = [Component(members[0].site, neuron=0), Component(members[-1].site, neuron=config.d_mlp - 1)]
            spans.append(f"{members[0]} to {members[-1]}" if len(members) > 1 else str(members[0]))
    return ", ".join(spans)
