"""What a reader with no other context must know before a finding: the model, the task, an example and the metric."""

from collections.abc import Mapping
from typing import Any

from interp.data.batch import Batch
from interp.models.config import Config
from interp.models.tokens import unpadded
from interp.report.words import counted, number

_METRICS = {
    "accuracy": "the share of examples whose whole answer is right",
    "pair_accuracy": "the share of examples in which the answer is likelier than the wrong answer",
    "logit_diff": "how far the answer's logit lies above the wrong answer's",
    "logprob": "the log-probability of the answer",
    "loss": "the cross-entropy of each token of the answer (lower is better)",
    "kl": "how far the output is from that of the unedited model, in nats (lower is better)",
    "prob_diff": "the probability of all right answers less that of all wrong ones",
}
_LONGEST = 240


def describe_model(name: str | None, config: Config) -> dict[str, str]:
    """To keep in a summary, under `about`."""
    layers = f"{config.n_encoder_layers} + {config.n_layers} layers" if config.has_encoder else None
    shape = f"{layers or counted(config.n_layers, 'layer')} of {counted(config.n_heads, 'head')}"
    kind = "masked language model" if config.architecture == "masked" else config.architecture
    widths = f"a stream of {config.d_model}, heads of {config.d_head} and MLPs of {config.d_mlp}"
    return {"model": name or "", "shape": f"{kind}, {shape}", "widths": widths}


def describe_setting(name: str | None, config: Config, batch: Batch) -> dict[str, str]:
    """The model, with the task and its first example."""
    codec, first = batch.codec, batch[0]
    given = codec.decode(unpadded(first.prompts[0])[1:]) if first.source is not None else ""
    texts = {"prompt": codec.show(unpadded(first.inputs[0])), "given": given}
    texts |= {} if first.corrupt is None else {"corrupt": codec.show(unpadded(first.corrupt[0]))}
    for part, tokens in (("answer", first.answers), ("wrong", first.wrong)):
        texts |= {} if tokens is None else {part: codec.decode(unpadded(tokens[0]))}
    task = batch.topic or getattr(codec, "_topic", str)()
    brief = {part: x if len(x) <= _LONGEST else f"{x[:80]} \u2026 {x[-150:]}" for part, x in texts.items()}
    return describe_model(name, config) | {"task": task} | brief


def facts(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Names and texts. Results that were stored without `about` have none."""
    if not (about := summary.get("about")):
        return []
    quoted = {part: f"\u201c{text.strip()}\u201d" for part, text in about.items() if text}
    name, metric = about.get("model"), summary.get("metric")
    joints = {"prompt": "", "answer": " \u2192 ", "given": " after ", "wrong": ", not "}
    example = "".join(joint + quoted[part] for part, joint in joints.items() if part in quoted)
    data = f"from {summary['data']}" if summary.get("data") and not about.get("task") else ""
    examples = f"{summary['examples']:,} {data}".strip() if example and summary.get("examples") else ""
    values = [
        f" {text} it is {number(summary[key])}."
        for key, text in (("baseline", "Unedited,"), ("corrupt", "On the corrupt prompts"), ("noised", "With noise"))
        if isinstance(summary.get(key), float)
    ]
    rows = {
        "Model": f"{name} ({about['shape']})" if name else about.get("shape"),
        "Task": about.get("task"),
        "Example": example,
        "Corrupt": quoted.get("corrupt"),
        "Examples": examples,
        "Metric": example
        and metric
        and f"{metric}: {_METRICS.get(metric, 'a function of the logits')}.{''.join(values)}",
    }
    return [(name, text) for name, text in rows.items() if text]
