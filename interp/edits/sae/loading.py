"""Reading a sparse autoencoder as SAELens saves it, from a folder or the hub."""

import os
from pathlib import Path

from interp.arithmetic import exact
from interp.edits.sae import cfg
from interp.edits.sae.autoencoder import SAE
from interp.edits.sae.catalogue import origin_of
from interp.edits.sae.locating import CONFIG, WEIGHTS, required_file
from interp.edits.sae.tensors import find_scaler, folded, read_weights
from interp.errors import InputError, shown
from interp.models import sites
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Component, Site


@exact
def load_sae(name: str | os.PathLike[str], model: AnyModel, *, centre: bool | None = None) -> SAE:
    """Load a standard, TopK or JumpReLU sparse autoencoder, as SAELens saves it.

    Its activations are those of sae-lens, with the centring and scale of its catalogue or of a training checkpoint.

    Args:
        name: Its folder, or its place on the Hugging Face hub, as in `"owner/repository/blocks.8.hook_resid_pre"`.
        model: The model that it is for. An SAE for a site or width that the model lacks is refused.
        centre: Whether it was trained on a centred residual stream. By default, its config or the catalogue says.

    Returns:
        An SAE for `features`. `encode(x)` and `reconstruct(x)` apply it to activations at its `component`;
        `add(features, activation)` and `remove(features)` each give an `Edit`.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise InputError(f"expected an SAE's folder, or its name on the hub, not {shown(name)}")
    if not isinstance(centre, bool | None):
        raise InputError(f"centre is True or False, not {shown(centre)}")
    config = open_model(model).config
    name = os.fspath(name)
    origin = origin_of(name)
    fields = cfg.read_fields(required_file(name, CONFIG), origin.overrides if origin else {})
    kind = cfg.kind_of(name, fields)
    normalisation = cfg.normalisation_of(name, fields)
    site, head = cfg.site_of(name, fields, config)

    # Whatever can be refused is refused before a download of gigabytes.
    if isinstance(fields.get("d_in"), int):
        _check_width(name, fields["d_in"], site, head, config)
    if centre is None and origin is None and normalisation != "layer_norm":
        cfg.require_known_centring(name, fields, site, config)
    scaler = find_scaler(name, fields, origin)

    path = required_file(name, WEIGHTS)
    weights = folded(name, read_weights(path, kind), fields, scaler)
    sae = SAE(
        name,
        site,
        head,
        kind,
        **weights,  # type: ignore[arg-type]
        k=_checked_k(path, fields, len(weights["W_dec"])) if kind == "topk" else None,
        subtracts_b_dec=cfg.subtracts_b_dec(fields),
        normalisation=normalisation,
        centre=cfg.is_centred(name, fields, site, config, centre),
        model_name=fields.get("model_name"),
        prepend_bos=fields.get("prepend_bos"),
    )
    check_fits(sae, config)
    return sae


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


def _checked_k(path: Path, fields: cfg.Fields, features: int) -> int:
    k = fields.get("k")
    if not isinstance(k, int) or not 1 <= k <= features:
        raise InputError(f"{path.with_name(CONFIG)} is of a TopK SAE, but has no k from 1 to {features}")
    return k
