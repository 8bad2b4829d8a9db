"""The optimizers that a recipe can ask for.

They are no `torch.optim.Optimizer`s: the first of those imports torch's compiler, which takes seconds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tasks.recipe import Recipe


class AdamW:
    """`torch.optim.AdamW(fused=True)` in its functional form. Each group of tensors has its own weight decay."""

    def __init__(self, groups: Sequence[tuple[list[Tensor], float]], betas: tuple[float, float]) -> None:
        every = [tensor for tensors, _ in groups for tensor in tensors]
        self._betas = betas
        self.moments = {
            tensor: {
                "step": tensor.new_zeros(()),
                "exp_avg": torch.zeros_like(tensor),
                "exp_avg_sq": torch.zeros_like(tensor),
            }
            for tensor in every
        }
        self._by_decay: dict[float, list[Tensor]] = defaultdict(list)
        for tensors, decay in groups:
            self._by_decay[decay] += tensors

    @torch.no_grad()
    def step(self, gradients: Mapping[Tensor, Tensor], lr: float) -> None:
        for decay, tensors in self._by_decay.items():
            moments = [self.moments[tensor] for tensor in tensors]
            adamw(
                tensors,
                [gradients[tensor] for tensor in tensors],
                [each["exp_avg"] for each in moments],
                [each["exp_avg_sq"] for each in moments],
                [],
                [each["step"] for each in moments],
                fused=True,
                lr=lr,
                beta1=self._betas[0],
                beta2=self._betas[1],
                weight_decay=decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )


class Muon:
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, but in float32 and on all matrices of a shape at once.

    torch's orthogonalises in bfloat16, which most CPUs emulate several times slower.
    """

    def __init__(self, matrices: Sequence[Tensor], weight_decay: float) -> None:
        self._decay = weight_decay
        self.moments = {matrix: {"momentum": torch.zeros_like(matrix)} for matrix in matrices}

    @torch.no_grad()
    def step(self, gradients: Mapping[Tensor, Tensor], lr: float) -> None:
        alike: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix, moments in self.moments.items():
            momentum = moments["momentum"].lerp_(gradients[matrix], 0.05)
            update = gradients[matrix].lerp(momentum, 0.95)
            if matrix.shape[0] > matrix.shape[1]:
                alike[tuple(matrix.T.shape)].append((matrix.T, update.T))
            else:
                alike[tuple(matrix.shape)].append((matrix, update))
        for shape, members in alike.items():
            updates = _orthogonalised(torch.stack([update for _, update in members]))
            for (matrix, _), update in zip(members, updates, strict=True):
                matrix.mul_(1 - lr * self._decay)
                matrix.add_(update, alpha=-lr * 0.2 * max(shape) ** 0.5)


def _orthogonalised(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def make_optimizers(recipe: Recipe, tensors: Mapping[str, Tensor]) -> list[AdamW | Muon]:
    """A stored run names moments by the order of these optimizers and of their tensors, so that must not change."""
    in_blocks = {name for name in tensors if name.endswith(".weight") and name != "unembed.weight"}
    matrices = [tensor for name, tensor in tensors.items() if name in in_blocks]
    decay = recipe.weight_decay if recipe.other_decay is None else recipe.other_decay
    rest = [tensor for name, tensor in tensors.items() if name not in in_blocks]
    betas = recipe.beta1, recipe.beta2
    if recipe.optimizer == "adamw":
        return [AdamW([(rest, decay), (matrices, recipe.weight_decay)], betas)]
    return [AdamW([(rest, decay)], betas), Muon(matrices, recipe.weight_decay)]
