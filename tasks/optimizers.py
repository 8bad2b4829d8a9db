"""The optimizers that a recipe can ask for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from tasks.recipe import Recipe


class Muon(Optimizer):
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, but in float32 and on all matrices of a shape at once.

    torch's orthogonalises in bfloat16, which most CPUs emulate several times slower.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        alike: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix in group["params"]:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            update = matrix.grad.lerp(self.state[matrix]["momentum"].lerp_(matrix.grad, 0.05), 0.95)
            wide = (matrix.T, update.T) if matrix.shape[0] > matrix.shape[1] else (matrix, update)
            alike[tuple(wide[0].shape)].append(wide)
        for shape, members in alike.items():
            updates = _orthogonalised(torch.stack([update for _, update in members]))
            for (matrix, _), update in zip(members, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)


def _orthogonalised(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimizers(recipe: Recipe, tensors: Mapping[str, Tensor]) -> list[Optimizer]:
    in_blocks = {name for name in tensors if name.endswith(".weight") and name != "unembed.weight"}
    matrices = [tensor for name, tensor in tensors.items() if name in in_blocks]
    decay = recipe.weight_decay if recipe.other_decay is None else recipe.other_decay
    groups = [{"params": [tensor for name, tensor in tensors.items() if name not in in_blocks], "weight_decay": decay}]
    if recipe.optimizer == "adamw":
        groups.append({"params": matrices, "weight_decay": recipe.weight_decay})
    adamw = AdamW(groups, recipe.lr, (recipe.beta1, recipe.beta2), fused=True)
    return [adamw] if recipe.optimizer == "adamw" else [adamw, Muon(matrices, recipe.lr, recipe.weight_decay)]
