"""The device that a user named, checked before any work starts."""

import torch

from interp.errors import InputError


def checked_device(name: str) -> torch.device:
    """Nothing but the CPU is ever chosen unasked: Apple's MPS has been seen to give wrong signs."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name!r} is unknown or not available here; try cpu or cuda") from error
    return device
