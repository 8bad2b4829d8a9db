"""Reading a sparse autoencoder from a folder, the hub or sae-lens, and checking it against a model."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from interp.arithmetic import exact
from interp.edits.sae import cfg
from interp.edits.sae.autoencoder import SAE
from interp.edits.sae.catalogue import origin_of
from interp.edits.sae.from_sae_lens import from_object, from_release, is_sae_lens
from interp.edits.sae.layouts import FILES, NO_PICKLES, from_files
from interp.edits.sae.stored import Fields, Stored
from interp.errors import InputError, shown
from interp.models import sites
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Component, Site


@exact
def load_sae(
    name: str | os.PathLike[str] | nn.Module, model: AnyModel, *, centre: bool | None = None, site: str | None = None
) -> SAE:
    """Load a sparse autoencoder, as SAELens, Gemma Scope, Llama Scope or sparsify saves it.

    Its activations are those of sae-lens, with the centring and scale of its catalogue or of a training checkpoint.

    Args:
        name: Its folder; its place on the Hugging Face hub, as in `"owner/repository/blocks.8.hook_resid_pre"`; its
            release and id in sae-lens, as in `"gpt2-small-res-jb/blocks.8.hook_resid_pre"`; or a `sae_lens.SAE`.
        model: The model that it is for. An SAE for a site or width that the model lacks is refused.
        centre: Whether it was trained on a centred residual stream. By default, its config or the catalogue says.
        site: What it reads, such as `"L8.resid_post"`. By default, its config or its folders' names say.

    Returns:
        An SAE for `features`. `encode(x)` and `reconstruct(x)` apply it to activations at its `component`;
        `add(features, activation)` and `remove(features)` each give an `Edit`.
    """
    if not isinstance(centre, bool | None):
        raise InputError(f"centre is True or False, not {shown(centre)}")
    if not isinstance(site, str | None):
        raise InputError(f'a site is a name, such as "L8.resid_post", not {shown(site)}')
    config = open_model(model).config
    stored = _found(name)
    name = stored.name
    fields = stored.fields
    kind = cfg.kind_of(name, fields) if stored.encoder is None else fields["architecture"]
    normalisation = cfg.normalisation_of(name, fields)
    place, head = cfg.site_of(name, fields, config, site)

    # Whatever can be refused is refused before a download of gigabytes.
    if isinstance(fields.get("d_in"), int):
        _check_width(name, fields["d_in"], place, head, config)
    if centre is None and stored.may_hide_centring and normalisation != "layer_norm":
        cfg.require_known_centring(name, fields, place, config)

    weights = stored.weights()
    sae = SAE(
        name,
        place,
        head,
        kind,
        **weights,  # type: ignore[arg-type]
        k=_checked_k(name, fields, len(weights["W_dec"])) if kind == "topk" else None,
        subtracts_b_dec=cfg.subtracts_b_dec(fields),
        normalisation=normalisation,
        centre=cfg.is_centred(name, fields, place, config, centre),
        model_name=fields.get("model_name"),
        prepend_bos=fields.get("prepend_bos"),
        encoder=stored.encoder,
    )
    check_fits(sae, config)
    return sae


def _found(given: Any) -> Stored:
    if is_sae_lens(given):
        return from_object(given)
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise InputError(f"expected an SAE's folder, its name on the hub, or a sae_lens.SAE, not {shown(given)}")
    name = _folder_of(os.fspath(given))
    return from_release(name) or from_files(name, origin_of(name))


def _folder_of(name: str) -> str:
    """A download gives the path of one of an SAE's files. Llama Scope keeps its weights one folder further in."""
    path = Path(name)
    if not path.is_file():
        return name
    if path.name not in FILES:
        raise InputError(f"{name} is a file of no layout that Headwise reads. {NO_PICKLES}")
    return str(path.parents[1] if path.match("checkpoints/final.safetensors") else path.parent)


def check_fits(sae: SAE, config: Config) -> None:
    sites.parse(sae.component, config)
    _check_width(sae.name, len(sae.W_enc), sae.site, sae.head, config)


def _check_width(name: str, width: int, site: Site, head: int | None, config: Config) -> None:
    component = str(Component(site, head))
    own = sites.features(config, site) or 0
    if site.kind == "z" and head is None:
        component += ".z"
        own *= config.n_heads
    if width != own:
        raise InputError(
            f"the SAE {name} reads {width} features, but {component} of this model has {own}; it was trained on "
            "another model"
        )


def _checked_k(name: str, fields: Fields, features: int) -> int:
    k = fields.get("k")
    if not isinstance(k, int) or not 1 <= k <= features:
        raise InputError(f"{name} is a TopK SAE, but its config has no k from 1 to {features}")
    return k
