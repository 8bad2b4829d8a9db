"""What is timed. Both sides give a value for each edit, so that answers can be compared before times are."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import headwise as hw
from benchmarks.peers import Peer, addition_loop, decoder_input
from interp.backends.build import build
from interp.models.tokens import PAD
from tasks.training.loop import make_spec, train_once
from tasks.training.trainer import Trainer

PROMPTS = Path(__file__).parent.parent / "examples" / "ioi-8.csv"
LENS = "TransformerLens"
NNSIGHT = "nnsight"
_STEPS = 40
_SCREENED = 20

Values = Sequence[float]
Peers = Mapping[str, Callable[[Any], Values]]
"""By name, a function from some edits to a value for each."""


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Callable[[], tuple[Values, float | None]]
    """All the values, and the seconds that its summary reports if it has one."""
    edits: Sequence[Any]
    peers: Peers
    stride: int = 1
    """In a round, a peer takes every so many edits, and its time is scaled to all."""
    scale: float = 1.0
    """How many such edits a peer needs to get our result, over how many are listed."""
    rated: bool = True
    """Whether it is the engine's float32 forward passes, whose share of the matrix rate means something."""
    repeats: int = 1
    """Rounds for each one asked for, where a round is short and so noisy."""


@dataclass(frozen=True, eq=False)
class Pretrained:
    """The workloads of one downloaded model, on the IOI prompts."""

    label: str
    model: Any
    batch: hw.Batch
    peer: Peer
    stride: int

    @classmethod
    def load(cls, name: str, label: str, stride: int, device: str) -> "Pretrained":
        model = hw.load_pretrained(name, device=device)
        batch = hw.read_prompts(PROMPTS, model)
        return cls(label, model, batch, Peer(name, model, batch.on(torch.device(device))), stride)

    @property
    def heads(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.model.cfg.n_layers), range(self.model.cfg.n_heads)))

    def patch(self, **options: Any) -> tuple[Values, float]:
        return _measured(hw.patch(self.model, self.batch, **options), "patched")

    def head_patching(self) -> Workload:
        peers = {LENS: self.peer.patch_heads, NNSIGHT: self.peer.trace_heads}
        return Workload(f"{self.label}: head patching", self.patch, self.heads, peers, self.stride)

    def stream_by_position(self) -> Workload:
        ours = partial(self.patch, site="resid_pre", by_position=True)
        cells = list(itertools.product(range(self.model.cfg.n_layers), range(self.batch.prompts.shape[1])))
        peers = {LENS: self.peer.patch_stream, NNSIGHT: self.peer.trace_stream}
        return Workload(f"{self.label}: stream by position", ours, cells, peers, 3 * self.stride + 2)

    def head_ablation(self) -> Workload:
        def ours() -> tuple[Values, float]:
            return _measured(hw.ablate_heads(self.model, self.batch), "ablated")

        peers: Peers = {LENS: self.peer.ablate_heads, NNSIGHT: partial(self.peer.trace_heads, ablate=True)}
        return Workload(f"{self.label}: head ablation", ours, self.heads, peers, 2 * self.stride + 1)

    def path_patching(self) -> Workload:
        receiver = (self.model.cfg.n_layers * 3 // 4, self.model.cfg.n_heads * 3 // 4)
        senders = [(layer, head) for layer, head in self.heads if layer < receiver[0]]
        ours = partial(self.patch, to=f"{_name(receiver)}.q")
        peers = {
            LENS: partial(self.peer.patch_paths, receiver=receiver),
            NNSIGHT: partial(self.peer.trace_paths, receiver=receiver),
        }
        return Workload(f"{self.label}: path patching", ours, senders, peers, 4 * self.stride + 1)

    def on_hooks(self) -> Workload:
        heads = self.heads[::3]
        ours = partial(self.patch, components=[_name(head) for head in heads], executor="hooks")
        title = f"{self.label}: {len(heads)} heads patched on hooks"
        return Workload(title, ours, heads, {LENS: self.peer.patch_heads}, 2 * self.stride, rated=False)

    def screened(self) -> Workload:
        """The peer patches the heads that the screen reports, and is charged for all."""
        screen = partial(hw.patch, self.model, self.batch, screen=_SCREENED)
        reported = set(screen().to_frame().query("exact").component)
        missed = [name for name in hw.patch(self.model, self.batch).top(10) if name not in reported]
        if missed:
            raise SystemExit(f"the screen missed {', '.join(missed)}, of the true top ten")
        heads = [head for head in self.heads if _name(head) in reported]

        def ours() -> tuple[Values, float]:
            scores = screen()
            patched = scores.to_frame().set_index("component").patched
            return [patched[_name(head)] for head in heads], scores.summary["seconds"]

        title = f"{self.label}: head patching, screened to {_SCREENED}"
        scale = len(self.heads) / len(heads)
        return Workload(title, ours, heads, {LENS: self.peer.patch_heads}, stride=2, scale=scale, rated=False)

    def sweeps(self) -> list[Workload]:
        return [self.head_patching(), self.stream_by_position(), self.head_ablation(), self.path_patching()]


def gpt2(device: str) -> Iterator[Workload]:
    pretrained = Pretrained.load("gpt2", "GPT-2", 3, device)
    yield from pretrained.sweeps()
    yield pretrained.on_hooks()
    yield pretrained.screened()


def llama(device: str) -> Iterator[Workload]:
    yield from Pretrained.load("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", 23, device).sweeps()


def addition() -> Iterator[Workload]:
    run = train_once("addition")
    model = run.model
    batch = run.task.data("test", 10_000)
    validation = run.task.data("validation", 1000)

    def loop(reference: hw.Batch) -> Peers:
        _, cache = model.run_with_cache(
            reference.source, decoder_input(reference), names_filter=lambda name: "hook_z" in name
        )
        means = {name: z.mean(0, keepdim=True) for name, z in cache.items()}
        return {LENS: partial(addition_loop, model, batch, means)}

    ablate = partial(hw.ablate_heads, model, batch)
    each_head = [[head] for head in hw.ablate_heads(model, batch[:2]).to_frame().component]
    yield Workload("addition: ablation", lambda: _measured(ablate(), "ablated"), each_head, loop(batch), stride=6)

    prune = partial(hw.prune_heads, model, batch, validation=validation)
    order = list(prune().to_frame().component)
    heads = len(order)
    pruned = [order[: count + 1] for count in range(heads)]
    # A greedy order takes n (n + 1) / 2 passes over validation data; the curve and its prediction, 2 n over the rest.
    passes = heads * (heads + 1) / 2 * len(validation) / len(batch) + 2 * heads
    peers = loop(validation)
    yield Workload("addition: pruning", lambda: _measured(prune(), "measured"), pruned, peers, 6, passes / heads)


def training(task: str, **settings: Any) -> Workload:
    """The same batches, loss, clipping and AdamW on both sides; the values are the first step's loss."""
    spec = make_spec(task, 0, settings | {"optimizer": "adamw", "pool": 4096})
    device = torch.device("cpu")
    trainer = Trainer(spec, device)
    model = build(spec.config, trainer.state()).train()
    batch = spec.task.data("train", spec.recipe.pool)[trainer._rows()]
    feed = batch.feed(spec.config, device)
    our_start = {name: x.clone() for name, x in trainer.snapshot().items()}
    their_start = {name: x.clone() for name, x in model.state_dict().items()}

    def ours() -> tuple[Values, None]:
        trainer.restore(0, our_start)
        losses = [trainer.advance() for _ in range(_STEPS)]
        return losses[:1], None

    @torch.enable_grad()
    def theirs(_: Any) -> Values:
        model.load_state_dict(their_start)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        losses = []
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
    title = f"{label}: {_STEPS} training steps"
    return Workload(title, torch.enable_grad()(ours), [0], {LENS: theirs}, rated=False, repeats=3)


def _name(head: tuple[int, int]) -> str:
    return "L{}H{}".format(*head)


def _measured(scores: hw.Scores, column: str) -> tuple[Values, float]:
    return scores.to_frame()[column].tolist(), scores.summary["seconds"]


GROUPS: dict[str, Callable[[str], Iterable[Workload]]] = {
    "gpt2": gpt2,
    "llama": llama,
    "addition": lambda device: addition(),
    "training": lambda device: [training("max-list"), training("modular", layers=2)],
}
"""From a device to the workloads. The last two run on the CPU alone."""
