"""What is timed. Both sides give a value for each edit, so that answers can be compared before times are."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import interp
from analyses.ablate import ablate_heads, prune_heads
from analyses.patch import patch
from benchmarks.peers import Peer, addition_loop, decoder_input
from interp.backends.build import build
from interp.models.tokens import PAD
from tasks.training.loop import make_spec, train_once
from tasks.training.trainer import Trainer

PROMPTS = Path(__file__).parent.parent / "examples" / "ioi-8.csv"
_STEPS, _SCREENED = 40, 20

Values = Sequence[float]


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Callable[[], tuple[Values, float | None]]
    """All the values, and the seconds that its summary reports if it has one."""
    edits: Sequence[Any]
    peers: Mapping[str, Callable[[Any], Values]]
    stride: int = 1
    """In a round, a peer takes every so many edits, and its time is scaled to all."""
    scale: float = 1.0
    """How many such edits a peer needs to get our result, over how many are listed."""
    rated: bool = True
    """Whether it is the engine's float32 forward passes, whose share of the matrix rate means something."""
    repeats: int = 1
    """Rounds for each one asked for, where a round is short and so noisy."""


def pretrained(name: str, label: str, stride: int, device: str = "cpu") -> Iterator[Workload]:
    model = interp.load_pretrained(name, device=device)
    batch, cfg = interp.read_prompts(PROMPTS, model), model.cfg
    peer, receiver = Peer(name, model, batch.on(torch.device(device))), (cfg.n_layers * 3 // 4, cfg.n_heads * 3 // 4)
    heads = list(itertools.product(range(cfg.n_layers), range(cfg.n_heads)))
    cells = list(itertools.product(range(cfg.n_layers), range(batch.prompts.shape[1])))

    def ours(analysis: Callable[..., interp.Scores], **options: Any) -> Callable[[], tuple[Values, float]]:
        column = "patched" if analysis is patch else "ablated"
        return lambda: _measured(analysis(model, batch, **options), column)

    peers: dict[str, Callable[..., Values]] = {"TransformerLens": peer.patch_heads, "nnsight": peer.trace_heads}
    yield Workload(f"{label}: head patching", ours(patch), heads, peers, stride)
    peers = {"TransformerLens": peer.patch_stream, "nnsight": peer.trace_stream}
    yield Workload(
        f"{label}: stream by position", ours(patch, site="resid_pre", by_position=True), cells, peers, 3 * stride + 2
    )
    peers = {"TransformerLens": peer.ablate_heads, "nnsight": partial(peer.trace_heads, ablate=True)}
    yield Workload(f"{label}: head ablation", ours(ablate_heads), heads, peers, 2 * stride + 1)
    senders, to = heads[: receiver[0] * cfg.n_heads], "L{}H{}.q".format(*receiver)
    peers = {"TransformerLens": peer.patch_paths, "nnsight": peer.trace_paths}
    peers = {name: partial(function, receiver=receiver) for name, function in peers.items()}
    yield Workload(f"{label}: path patching", ours(patch, to=to), senders, peers, 4 * stride + 1)
    if label == "GPT-2":
        some, peers = heads[::3], {"TransformerLens": peer.patch_heads}
        on_hooks = ours(patch, components=[f"L{layer}H{head}" for layer, head in some], executor="hooks")
        yield Workload(f"{label}: {len(some)} heads patched on hooks", on_hooks, some, peers, 2 * stride, rated=False)
        top = patch(model, batch, screen=_SCREENED).to_frame().query("exact").index
        if missed := {*patch(model, batch).top(10)} - {"L{}H{}".format(*heads[index]) for index in top}:
            raise SystemExit(f"the screen missed {', '.join(missed)}, of the true top ten")

        def screened() -> tuple[Values, float]:
            values, seconds = ours(patch, screen=_SCREENED)()
            return [values[index] for index in top], seconds

        title, exact = f"{label}: head patching, screened to {_SCREENED}", [heads[index] for index in top]
        yield Workload(title, screened, exact, peers, 2, scale=len(heads) / len(top), rated=False)


def addition() -> Iterator[Workload]:
    run = train_once("addition")
    model, batch, validation = run.model, run.task.data("test", 10_000), run.task.data("validation", 1000)

    def loop(reference: interp.Batch) -> Mapping[str, Callable[[Any], Values]]:
        cache = model.run_with_cache(reference.source, decoder_input(reference), names_filter=lambda n: "hook_z" in n)[
            1
        ]
        means = {name: z.mean(0, keepdim=True) for name, z in cache.items()}
        return {"TransformerLens": partial(addition_loop, model, batch, means)}

    prune = partial(prune_heads, model, batch, validation=validation)
    heads, order = ablate_heads(model, batch[:2]).to_frame().component, list(prune().to_frame().component)
    singles, joint = [[head] for head in heads], [order[: count + 1] for count in range(len(order))]
    yield Workload(
        "addition: ablation", lambda: _measured(ablate_heads(model, batch), "ablated"), singles, loop(batch), 6
    )
    # A greedy order takes n (n + 1) / 2 passes over validation data; the curve and its prediction, 2 n over the rest.
    passes = len(order) * (len(order) + 1) / 2 * len(validation) / len(batch) + 2 * len(order)
    yield Workload(
        "addition: pruning", lambda: _measured(prune(), "measured"), joint, loop(validation), 6, passes / len(order)
    )


def training(task: str, **settings: Any) -> Workload:
    """The same batches, loss, clipping and AdamW on both sides; the values are the first step's loss."""
    spec = make_spec(task, 0, settings | {"optimizer": "adamw", "pool": 4096})
    trainer, device = Trainer(spec, torch.device("cpu")), torch.device("cpu")
    model, pool = build(spec.config, trainer.state()).train(), spec.task.data("train", spec.recipe.pool)
    batch, start = pool[trainer._rows()], {name: x.clone() for name, x in trainer.snapshot().items()}
    feed, initial = batch.feed(spec.config, device), {name: x.clone() for name, x in model.state_dict().items()}

    def ours() -> tuple[Values, None]:
        trainer.restore(0, start)
        return [trainer.advance() for _ in range(_STEPS)][:1], None

    @torch.enable_grad()
    def theirs(_: Any) -> Values:
        model.load_state_dict(initial)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
        for _ in range(_STEPS):
            logits = model(feed.tokens.clamp(min=0))[torch.arange(len(batch))[:, None], feed.scored]
            loss = functional.cross_entropy(logits.flatten(0, 1), batch.answers.flatten(), ignore_index=PAD)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        return losses[:1]

    label = f"{task}, {settings['layers']} layers" if settings else task
    title, peers = f"{label}: {_STEPS} training steps", {"TransformerLens": theirs}
    return Workload(title, torch.enable_grad()(ours), [0], peers, rated=False, repeats=3)


def _measured(scores: interp.Scores, column: str) -> tuple[Values, float]:
    return scores.to_frame()[column].tolist(), scores.summary["seconds"]


GROUPS: dict[str, Callable[..., Iterator[Workload]]] = {
    "gpt2": partial(pretrained, "gpt2", "GPT-2", 3),
    "llama": partial(pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", 23),
    "addition": addition,
    "training": lambda: iter([training("max-list"), training("modular", layers=2)]),
}
