"""Measures any TransformerLens model. What is named here is public; the modules below are not."""

from typing import TYPE_CHECKING

from interp.lazy import lazy_exports

if TYPE_CHECKING:
    from interp.config import Config
    from interp.data import Batch
    from interp.datasets import load_dataset
    from interp.errors import InputError
    from interp.lens.pretrained import load_pretrained
    from interp.prompts import read_prompts
    from interp.report.page import Report
    from interp.scores import Scores

__all__ = ["Batch", "Config", "InputError", "Report", "Scores", "load_dataset", "load_pretrained", "read_prompts"]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "config": ["Config"],
        "data": ["Batch"],
        "datasets": ["load_dataset"],
        "errors": ["InputError"],
        "lens.pretrained": ["load_pretrained"],
        "prompts": ["read_prompts"],
        "report.page": ["Report"],
        "scores": ["Scores"],
    },
)
