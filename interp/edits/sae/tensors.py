"""An SAE's weights: read, checked, and with any scale or whitening of its training folded in."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch

from interp.edits.sae import scaling
from interp.edits.sae.autoencoder import Kind
from interp.edits.sae.catalogue import Origin
from interp.edits.sae.cfg import SCALED, WHITENED, subtracts_b_dec
from interp.edits.sae.locating import optional_file
from interp.edits.sae.scaling import Scaler
from interp.edits.sae.stored import Fields, Weights
from interp.errors import InputError, shown
from interp.models.downloads import first_line

_OF_EACH_FEATURE: dict[Kind, tuple[str, ...]] = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "r_mag", "b_mag"),
}


def read(path: Path) -> Weights:
    try:
        if path.suffix != ".npz":
            return safetensors.torch.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {key: torch.from_numpy(array) for key, array in arrays.items()}
    except (safetensors.SafetensorError, BadZipFile, ValueError, TypeError, EOFError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def checked(source: Path | str, found: Weights, kind: Kind) -> Weights:
    """In float32, and under the names that `SAE` has."""
    weights = {key: tensor.float() for key, tensor in found.items()}
    if "log_threshold" in weights:  # as a JumpReLU is trained
        weights["threshold"] = weights.pop("log_threshold").exp()
    if "scaling_factor" in weights and (weights["scaling_factor"] == 1).all():
        del weights["scaling_factor"]
    _check_names(source, weights, kind)
    _check_values(source, weights)
    return _gate_as_threshold(weights) if kind == "gated" else weights


def _gate_as_threshold(weights: Weights) -> Weights:
    """A feature's gate and magnitude read one direction, so the gate opens where the magnitude passes a threshold."""
    gain = weights["r_mag"].exp()
    return {
        "W_enc": weights["W_enc"] * gain,
        "b_enc": weights["b_mag"],
        "threshold": weights["b_mag"] - gain * weights["b_gate"],
        "W_dec": weights["W_dec"],
        "b_dec": weights["b_dec"],
    }


def _check_names(path: Path | str, weights: Weights, kind: Kind) -> None:
    expected = ["W_enc", "W_dec", "b_dec", *_OF_EACH_FEATURE[kind]]
    mismatched = sorted(set(expected) ^ set(weights))
    if mismatched:
        fault = "lacks" if mismatched[0] in expected else "also holds"
        raise InputError(f"{path} {fault} {mismatched[0]}; a {kind} SAE has just {', '.join(expected)}")


def _check_values(path: Path | str, weights: Weights) -> None:
    features = weights["b_mag" if "b_mag" in weights else "b_enc"].numel()
    width = weights["b_dec"].numel()
    shapes = {"W_enc": [width, features], "W_dec": [features, width], "b_dec": [width]}
    for key, tensor in weights.items():
        shape = list(tensor.shape)
        expected = shapes.get(key, [features])
        if shape != expected:
            raise InputError(f"{path} has {key} of the shape {shape}, where its biases call for {expected}")
        allowed = torch.isfinite(tensor)
        if key == "threshold":  # a feature that never fires
            allowed |= tensor.isposinf()
        if not allowed.all():
            raise InputError(f"{path} is damaged: {key} holds numbers that are not finite")


def find_scaler(name: str, fields: Fields, origin: Origin | None) -> Scaler:
    given = fields.get("normalize_activations")
    if path := optional_file(name, scaling.SCALER):
        return scaling.read_scaler(path)
    if given == WHITENED:
        return Scaler(has_whitening=True)
    if given not in SCALED:
        return Scaler()
    if origin and origin.scale:
        return Scaler(origin.scale)
    raise InputError(
        f"the SAE {name} was trained on scaled activations (normalize_activations={shown(given)}), but the factor is "
        f"neither in its folder nor in sae-lens's catalogue. In a local copy, add {scaling.SCALER} with "
        '{"scaling_factor": FACTOR}; the factor is 1 if it has been folded into the weights'
    )


def folded(name: str, weights: Weights, fields: Fields, scaler: Scaler) -> Weights:
    """In sae-lens's order, on which the features' scale depends."""
    weights = scaling.scaled(weights, scaler.factor)
    if fields.get("rescale_acts_by_decoder_norm"):
        weights = scaling.with_unit_decoder(weights)
    if scaler.has_whitening is False:
        return weights
    if path := optional_file(name, scaling.WHITENING):
        whitening = _read_whitening(path, width=len(weights["b_dec"]))
        return scaling.whitened(weights, whitening, subtracts_b_dec(fields))
    if scaler.has_whitening:
        raise InputError(
            f"the SAE {name} was trained on whitened activations, but has no {scaling.WHITENING}; use the SAE "
            "that SAELens saved when training ended, or the whole checkpoint"
        )
    return weights


def _read_whitening(path: Path, width: int) -> Weights:
    whitening = read(path)
    expected = {"mean": (width,), "matrix": (width, width), "inverse_matrix": (width, width)}
    shapes = {key: tensor.shape for key, tensor in whitening.items() if tensor.isfinite().all()}
    if shapes != expected:
        raise InputError(
            f"{path} is damaged, or of another SAE: it should hold finite tensors of the shapes {expected}"
        )
    return whitening
