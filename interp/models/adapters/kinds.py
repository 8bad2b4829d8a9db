"""Which adapter a TransformerLens model takes."""

from interp.errors import InputError
from interp.models.adapters.bridge import Bridge
from interp.models.adapters.hooked_module import HookedModule
from interp.models.adapters.hooked_transformer import HookedTransformer
from interp.models.adapters.hugging_face_bridge import HuggingFaceBridge
from interp.models.adapters.native_bridge import NativeBridge
from interp.models.config import Config
from interp.models.lens import LensModule, is_bridge
from interp.models.model import Model


def adapter_for(module: LensModule) -> Model:
    # Asked of the class first, since a bridge makes its `hook_dict` anew each time.
    has_hook_points = hasattr(type(module), "hook_dict") or hasattr(module, "hook_dict")
    if not has_hook_points or not hasattr(module, "cfg"):
        raise InputError(
            f"expected a TransformerLens model or a Hugging Face one, not a {type(module).__name__}; "
            "use run.model, or hw.load_pretrained(name)"
        )
    if isinstance(module.cfg, Config):
        return HookedModule(module)
    if not is_bridge(module):
        return HookedTransformer(module)
    if getattr(module.cfg, "architecture", None) == "TransformerLensNative":
        return NativeBridge(module)
    if hasattr(module.original_model, "config"):
        return HuggingFaceBridge(module)
    return Bridge(module)
