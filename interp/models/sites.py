"""The places in a model that can be read and replaced, and the names that users call them by."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast

from interp.errors import InputError, shown
from interp.models.config import Config
from interp.models.layers import Attention, Dense, Experts, OtherMixer

Stack = Literal["", "enc", "dec", "cross"]
Kind = Literal[
    "resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "mixer_out", "resid_mid",
    "neurons", "router", "expert", "mlp_out", "ple_out", "resid_post",
]  # fmt: skip

HEAD_KINDS: tuple[Kind, ...] = ("q", "k", "v", "pattern", "z")
_ATTENTION: tuple[Kind, ...] = (*HEAD_KINDS, "attn_out")
MIXTURE_KINDS: tuple[Kind, ...] = ("router", "expert")
"""A router's activation is each expert's weight, and an expert's is its output times that. Both are zero for an expert
that the token is not sent to."""
WRITER_KINDS: tuple[Kind, ...] = ("z", "mixer_out", "mlp_out", "ple_out")
"""All that writes to the residual stream: heads, headless mixers, MLPs, and Gemma 4's per-layer embeddings."""
SETS: dict[str, tuple[Kind, ...]] = {
    "heads": ("z",),
    "mlps": ("mlp_out",),
    "experts": ("expert",),
    "routers": ("router",),
    "all": WRITER_KINDS,
}
"""The words that stand for every component of some kinds."""
_CROSS_ATTENTION = tuple(f"cross {kind}" for kind in _ATTENTION)
_AFTER_ATTENTION = ("neurons", *MIXTURE_KINDS, "mlp_out", "ple_out", "resid_post")
_STEPS = ("resid_pre", *_ATTENTION, "mixer_out", "resid_mid", *_CROSS_ATTENTION, *_AFTER_ATTENTION)
_SUFFIXES = {"z": "", "mlp_out": ".mlp", "attn_out": ".attn", "mixer_out": ".mixer", "ple_out": ".ple"}
_KINDS = {None: "z", "experts": "expert"} | {suffix[1:]: kind for kind, suffix in _SUFFIXES.items() if suffix}
_EXPERT = re.compile(r"l(\d+)e(\d+)")
_NAME = re.compile(r"(?:(enc|dec|cross)\.)?l(\d+)(?:h(\d+))?(?:\.([a-z_]+))?")
_OWN_FORM = "Its experts are not kept in Transformers's usual form, so neither they nor the router can be named"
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
    expert: int | None = None
    """Each expert is a site of its own, since all their outputs together would be too large to hold. None stands
    for their sum."""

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
        if self.site.kind == "expert":
            return f"L{self.site.layer}" + (".experts" if self.site.expert is None else f"E{self.site.expert}")
        head = "" if self.head is None else f"H{self.head}"
        return f"{stack}L{self.site.layer}{head}{_SUFFIXES.get(self.site.kind, '.' + self.site.kind)}"


def output_stack(config: Config) -> Stack:
    return "dec" if config.has_encoder else ""


def sites(config: Config, kind: Kind) -> list[Site]:
    """Every site of one kind that the model has."""
    if kind == "expert":
        routers = sites(config, "router")
        return [site for router in routers for site in experts_of(router, expert_count(config, router))]
    depths: dict[Stack, int] = {"enc": config.n_encoder_layers, output_stack(config): config.n_layers}
    if config.has_encoder and kind in _ATTENTION:
        depths["cross"] = config.n_layers
    every = (Site(kind, layer, stack) for stack, depth in depths.items() for layer in range(depth))
    return [site for site in every if _exists(config, site)]


def _exists(config: Config, site: Site) -> bool:
    layer = config.layer(site.layer)
    if site.kind in ("k", "v"):
        return isinstance(layer.mixer, Attention) and layer.mixer.keys_from is None
    if site.kind in _ATTENTION:
        return isinstance(layer.mixer, Attention)
    if site.kind == "mixer_out":
        return isinstance(layer.mixer, OtherMixer) or layer.beside is not None
    if site.kind == "resid_mid":
        return layer.mixer is not None and layer.mlp is not None and not config.parallel_attn_mlp
    if site.kind == "neurons":
        return neuron_count(config, site) > 0
    if site.kind == "router":
        return expert_count(config, site) > 0
    if site.kind == "ple_out":
        return config.extras.ple_width > 0
    if site.kind == "mlp_out":
        return layer.mlp is not None
    return True


@lru_cache(maxsize=1024)
def experts_of(site: Site, count: int) -> tuple[Site, ...]:
    """Those of this site's layer."""
    return tuple(Site("expert", site.layer, site.stack, number) for number in range(count))


def keys_of(config: Config, site: Site) -> Site:
    """The keys that this layer's heads score, which may be an earlier layer's. Their values are beside them."""
    shared = config.extras.keys_from[site.layer] if config.extras.keys_from else None
    return Site("k", site.layer if shared is None else shared, site.stack)


def mixer_output(config: Config, site: Site) -> Site:
    """What the mixer of this site's layer adds to the stream."""
    is_attention = isinstance(config.layer(site.layer).mixer, Attention)
    return site.at("attn_out" if is_attention else "mixer_out")


def components(config: Config, kind: Kind) -> list[Component]:
    """Every component of one kind. Keys and values belong to key/value heads, of which there may be fewer.

    Neurons are many, so each layer's are one component here.
    """
    if kind not in HEAD_KINDS:
        return [Component(site) for site in sites(config, kind)]
    return [Component(site, head) for site in sites(config, kind) for head in range(_head_count(config, site))]


def _head_count(config: Config, site: Site) -> int:
    attention = config.attention(site.layer)
    return attention.kv_heads if site.kind in ("k", "v") else attention.n_heads


def features(config: Config, site: Site) -> int | None:
    """How wide a site's activation is, or one head's. None for a pattern, which is as wide as the example is long."""
    if site.kind == "pattern":
        return None
    if site.kind == "neurons":
        return neuron_count(config, site)
    if site.kind == "router":
        return expert_count(config, site)
    if site.kind in HEAD_KINDS:
        return config.attention(site.layer).d_head
    return config.d_model


def neuron_count(config: Config, site: Site) -> int:
    mlp = config.layer(site.layer).mlp
    dense = mlp.shared if isinstance(mlp, Experts) else mlp
    return dense.width if isinstance(dense, Dense) else 0


def expert_count(config: Config, site: Site) -> int:
    mlp = config.layer(site.layer).mlp
    return mlp.count if isinstance(mlp, Experts) else 0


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
    if expert := _EXPERT.fullmatch(name.lower()):
        return Component(Site("expert", int(expert[1]), "", int(expert[2])))
    match = _NAME.fullmatch(name.lower())
    if not match:
        return None
    stack, layer, head, suffix = match.groups()
    kind = _KINDS.get(suffix, suffix)
    if kind not in _STEPS or not (head or suffix):
        return None
    return Component(Site(cast(Kind, kind), int(layer), cast(Stack, stack or "")), int(head) if head else None)


def is_head(name: object) -> bool:
    """Whether it names a head, or an input of one."""
    return isinstance(name, str) and (part := parse_name(name)) is not None and part.head is not None


def is_neuron(name: object) -> bool:
    return isinstance(name, str) and _NEURON.fullmatch(name.lower()) is not None


def is_expert(name: object) -> bool:
    return isinstance(name, str) and _EXPERT.fullmatch(name.lower()) is not None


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
    """The model's components by name, each once, in the order given.

    `L9.pattern` stands for all the layer's heads, and `L9.experts` for all its experts.
    """
    found: dict[Component, None] = {}
    for name in split_names(names):
        asked = parse_name(name)
        if asked and asked.embed:
            asked = Component(Site("resid_pre", 0, asked.site.stack or output_stack(config)), embed=True)
        at_site = _at_sites(config, asked.site.kind).get(asked.site, []) if asked else []
        if asked and asked.neuron is not None:
            at_site = [asked] if at_site and asked.neuron < neuron_count(config, asked.site) else []
        if asked is None or not (meant := [part for part in at_site if asked.head in (None, part.head)]):
            raise InputError(
                f"this model has no component {name!r}; it has {_inventory(config, asked)}{_hint(config, name, asked)}"
            )
        found |= dict.fromkeys([asked] if asked.embed else meant)
    if not found:
        raise InputError(f"no component was named; this model has {_inventory(config, None)}")
    return tuple(found)


def _hint(config: Config, name: str, asked: Component | None) -> str:
    if is_feature(name.upper()):
        return ". An SAE's feature is measured by features(), and edited by the SAE's remove() and add()"
    if name.lower().endswith(".result"):
        return ". A head's result is read by activations(); edit the head itself, or add a vector to its layer's attn"
    if asked is None or asked.site.layer >= len(config.layers):
        return ""
    site = asked.site
    layer = config.layer(site.layer)
    if site.kind == "neurons" and isinstance(layer.mlp, Experts) and not layer.mlp.shared:
        return f". {Component(site.at('mlp_out'))} is a mixture of experts, whose neurons cannot be named"
    if site.kind in MIXTURE_KINDS and not expert_count(config, site):
        is_mixture = isinstance(layer.mlp, Experts)
        return f". {_OWN_FORM}" if is_mixture else f". Layer {site.layer} is no mixture of experts"
    if site.kind in ("k", "v") and (keys := keys_of(config, site)).layer != site.layer:
        return f". Layer {site.layer} shares the keys and values of layer {keys.layer}"
    if site.kind in _ATTENTION and isinstance(layer.mixer, OtherMixer):
        return f". Layer {site.layer} has no attention, and {Component(site.at('mixer_out'))} is what takes its place"
    return ""


def why_none(config: Config, kind: Kind) -> str:
    """For a model that has no heads, no MLPs, no experts or no neurons."""
    is_mixture = any(isinstance(layer.mlp, Experts) for layer in config.layers)
    if kind in MIXTURE_KINDS:
        return (
            f"this model has no {kind}s to edit. {_OWN_FORM}" if is_mixture else "this model is no mixture of experts"
        )
    if kind == "neurons" and is_mixture:
        expert = ", and L0E0 one expert" if sites(config, "router") else ""
        return f"this model is a mixture of experts, whose neurons cannot be named; L0.mlp is an MLP as a whole{expert}"
    lacking = {"z": "heads", "neurons": "neurons"}.get(kind, "MLPs")
    if sites(config, "mixer_out"):
        return f"this model has no {lacking}; it has {_inventory(config, None)}"
    return f"this model is attention-only: it has no {lacking}"


@lru_cache(maxsize=64)
def _at_sites(config: Config, kind: Kind) -> dict[Site, list[Component]]:
    found: dict[Site, list[Component]] = {}
    for part in components(config, kind):
        found.setdefault(part.site, []).append(part)
        if kind == "expert":
            found.setdefault(part.site.at(kind), []).append(part)
    return found


def group_name(group: Iterable[Component]) -> str:
    return "+".join(map(str, group))


def _inventory(config: Config, asked: Component | None) -> str:
    kinds: list[Kind] = [*WRITER_KINDS, "expert", *([asked.site.kind] if asked else [])]
    spans = []
    for kind in dict.fromkeys(kinds):
        for stack in dict.fromkeys(site.stack for site in sites(config, kind)):
            members = [c for c in components(config, kind) if c.site.stack == stack]
            for run in _neighbouring(members):
                first = run[0]
                last = run[-1]
                if kind == "neurons":
                    first = Component(first.site, neuron=0)
                    last = Component(last.site, neuron=neuron_count(config, last.site) - 1)
                spans.append(str(first) if first == last else f"{first} to {last}")
    return ", ".join(spans)


def _neighbouring(parts: list[Component]) -> list[list[Component]]:
    """Split wherever a layer is skipped."""
    runs: list[list[Component]] = []
    for part in parts:
        if not runs or part.site.layer > runs[-1][-1].site.layer + 1:
            runs.append([])
        runs[-1].append(part)
    return runs
