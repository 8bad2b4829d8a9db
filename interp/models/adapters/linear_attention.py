"""A patch to TransformerLens 3's linear attention, which calls kernels that Transformers no longer keeps there."""

from interp.models.lens import LensModule, is_bridge, major_version


def use_own_linear_attention(model: LensModule) -> None:
    """Each such layer runs Hugging Face's code, as it does in generation. Its input and output keep their hooks."""
    if major_version() != 3 or not is_bridge(model):
        return
    for module in model.original_model.modules():
        if type(module).__name__ == "GatedDeltaNetBridge":
            vars(module)["_hooked_forward"] = module._native_forward
