"""What each layer of a bridge is made of. Its `cfg` takes all to be alike, so this is read from its hook points."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from interp.models.adapters.lens_model import find
from interp.models.config import Config, ExtendedConfig
from interp.models.expert_hooks import experts_in
from interp.models.hooks import hook_names
from interp.models.layers import Attention, Dense, Experts, Layer, OtherMixer
from interp.models.lens import LensModule
from interp.models.sites import Site, sites

Points = Mapping[str, Any]


def with_own_layers(config: Config, bridge: LensModule, points: Points) -> Config:
    """The config, with each layer described wherever that is not what the `cfg` says."""
    if config.has_encoder:
        layers = list(config.layers)
        if any(_is_mixture(points, site) for site in sites(config, "neurons")):
            layers = [replace(layer, mlp=Experts()) for layer in layers]
    else:
        mixers = _mixers(config, bridge, points)
        mlps = _mlps(config, bridge, points)
        if all(isinstance(mixer, OtherMixer) for mixer in mixers) and not any(".mlp." in name for name in points):
            mlps = [None for _ in mixers]  # as in Mamba, whose config has a width for MLPs all the same
        besides = [_beside(mixer, points, number) for number, mixer in enumerate(mixers)]
        layers = [Layer(mixer, mlp, beside=beside) for mixer, mlp, beside in zip(mixers, mlps, besides, strict=True)]
    if tuple(layers) == config.layers:
        return config
    fields: dict[str, Any] = vars(config) | {"added": replace(config.extras, layers=tuple(layers))}
    widths = {layer.mlp.width for layer in layers if isinstance(layer.mlp, Dense)}
    if len(widths) == 1:
        fields["d_mlp"] = widths.pop()
    return ExtendedConfig(**fields)


def _point(points: Points, site: Site) -> Any:
    return next((points[name] for name in hook_names(site) if name in points), None)


def _have(config: Config, points: Points, *hooks: str) -> list[bool]:
    """Which layers have one of these hooks. If none has, the bridge only lacks the hook, and all have the part."""
    found = [any(f"blocks.{number}.{hook}" in points for hook in hooks) for number in range(config.n_layers)]
    return found if any(found) else [True] * config.n_layers


def _mixers(config: Config, bridge: LensModule, points: Points) -> list[Attention | OtherMixer | None]:
    mixers: list[Attention | OtherMixer | None] = []
    for number, has_attention in enumerate(_have(config, points, "attn.hook_z", "attn.hook_out")):
        has_heads = _point(points, Site("z", number)) is not None
        if not has_heads and _point(points, Site("mixer_out", number)) is not None:
            mixers.append(OtherMixer())
        elif has_attention:
            mixers.append(_attention(config.attention(number), bridge.cfg, number))
        else:
            mixers.append(None)
    return mixers


def _beside(mixer: Attention | OtherMixer | None, points: Points, number: int) -> OtherMixer | None:
    has_both = isinstance(mixer, Attention) and _point(points, Site("mixer_out", number)) is not None
    return OtherMixer() if has_both else None


def _attention(usual: Attention, cfg: Any, number: int) -> Attention:
    if widths := getattr(cfg, "per_layer_head_dim", None):
        usual = replace(usual, d_head=widths[number] or usual.d_head)
    if counts := getattr(cfg, "per_layer_num_key_value_heads", None):
        usual = replace(usual, kv_heads=counts[number] or usual.kv_heads)
    return usual


def _mlps(config: Config, bridge: LensModule, points: Points) -> list[Dense | Experts | None]:
    mlps: list[Dense | Experts | None] = []
    for number, has_mlp in enumerate(_have(config, points, "hook_mlp_out", "mlp.hook_out")):
        neurons = Site("neurons", number)
        experts = experts_in(bridge.blocks[number])
        count = 0 if experts is None else experts.num_experts
        if not has_mlp or not config.d_mlp:
            mlps.append(None)
        elif _is_mixture(points, neurons):
            mlps.append(Experts(count))
        else:
            dense = Dense(_width(bridge, number, _point(points, neurons)) or config.d_mlp)
            mlps.append(Experts(count, dense) if count else dense)
    return mlps


def _is_mixture(points: Points, neurons: Site) -> bool:
    """On a mixture of experts, the hook of the neurons is only another name for that of the output."""
    names = [name for name in hook_names(neurons) if name in points]
    return any(points[name] is points.get(name.replace("hook_post", "hook_out")) for name in names)


def _width(bridge: LensModule, number: int, neurons: Any) -> int | None:
    """The neurons are the input of the MLP's last linear layer. LFM2's are not as many as its config says."""
    mlp = bridge.blocks[number]._modules.get("mlp")
    for part in () if mlp is None or neurons is None else mlp._modules.values():
        if part is not None and part._modules.get("hook_in") is neurons:
            return find(part, "original_component.in_features")
    return None
