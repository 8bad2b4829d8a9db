"""Direct logit attribution, the logit lens, and direct beside total effects."""

from analyses.attribute.compute import attribute

__all__ = ["attribute"]
