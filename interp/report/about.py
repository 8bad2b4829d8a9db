"""What a reader with no other context must know before a finding: the model, the task, an example and the metric."""

from collections.abc import Iterable, Mapping
from typing import Any

from interp.data.batch import Batch
from interp.models.config import Config
from interp.models.sites import expert_count, features, sites
from interp.models.tokens import unpadded
from interp.report.words import counted, number
from interp.results.arrays import axis_sizes

_METRICS = {
    "accuracy": "the share of examples whose whole answer is right",
    "pair_accuracy": "the share of examples in which the answer is likelier than the wrong answer",
    "logit_diff": "how far the answer's logit lies above the wrong answer's",
    "logprob": "the log-probability of the answer",
    "prob": "the probability of the whole answer",
    "loss": "the cross-entropy of each token of the answer (lower is better)",
    "kl": "how far the output is from that of the unedited model, in nats (lower is better)",
    "prob_diff": "the probability of all right answers less that of all wrong ones",
}
_OF_TEXTS = {"contains_answer": "whether the answer occurs in the model's text"}
_LONGEST = 240
_EXAMPLE_PARTS = {"prompt": "", "answer": " \u2192 ", "others": " or ", "given": " after ", "wrong": ", not "}
"""In order, each with the words that come before it."""
_RUNS = {"baseline": "Unedited,", "corrupt": "On the corrupt prompts", "noised": "With noise"}


def describe_model(name: str | None, config: Config) -> dict[str, Any]:
    """To keep in a summary, under `about`."""
    layers = counted(config.n_layers, "layer")
    if config.has_encoder:
        layers = f"{config.n_encoder_layers} + {config.n_layers} layers"
    shape = f"{layers} of {counted(config.n_heads, 'head')}"
    with_heads = len({site.layer for site in sites(config, "z")})
    if with_heads < config.n_layers:
        shape = f"{layers}, {with_heads} of them with {counted(config.n_heads, 'head')}"
    kind = "masked language model" if config.architecture == "masked" else config.architecture
    return {"model": name or "", "shape": f"{kind}, {shape}", "widths": _widths(config), "sizes": axis_sizes(config)}


def _widths(config: Config) -> str:
    def each(sizes: Iterable[int | None], usual: int) -> str:
        return " or ".join(map(str, sorted(set(filter(None, sizes))) or [usual]))

    heads = each((features(config, site) for site in sites(config, "z")), config.d_head)
    mlps = f"MLPs of {each((features(config, site) for site in sites(config, 'neurons')), config.d_mlp)}"
    if routers := sites(config, "router"):
        experts = f"{expert_count(config, routers[0])} experts a layer"
        mlps = f"{mlps}, with {experts}" if sites(config, "neurons") else experts
    return f"a stream of {config.d_model}, heads of {heads} and {mlps}"


def describe_setting(name: str | None, config: Config, batch: Batch) -> dict[str, Any]:
    """The model, with the task and its first example."""
    codec = batch.codec
    first = batch[0]
    texts = {"prompt": codec.show(unpadded(first.inputs[0])), "given": ""}
    if first.source is not None:
        texts["given"] = codec.decode(unpadded(first.prompts[0])[1:])
    if first.corrupt is not None:
        texts["corrupt"] = codec.show(unpadded(first.corrupt[0]))
    for part, tokens in (("answer", first.answers), ("wrong", first.wrong)):
        if tokens is not None:
            texts[part] = codec.decode(unpadded(tokens[0]))
    if first.other_answers:
        texts["others"] = "\u201d or \u201c".join(codec.decode(unpadded(own[0])).strip() for own in first.other_answers)
    task = batch.topic or getattr(codec, "_topic", str)()
    shortened = {part: _shortened(text) for part, text in texts.items()}
    return describe_model(name, config) | {"task": task} | shortened


def facts(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Names and texts. Results that were stored without `about` have none."""
    about = summary.get("about")
    if not about:
        return []
    quoted = {part: f"\u201c{text.strip()}\u201d" for part, text in about.items() if text and part != "sizes"}
    example = "".join(before + quoted[part] for part, before in _EXAMPLE_PARTS.items() if part in quoted)
    rows = {
        "Model": f"{about['model']} ({about['shape']})" if about.get("model") else about.get("shape"),
        "Task": about.get("task"),
        "Example": example,
        "Corrupt": quoted.get("corrupt"),
    }
    if example:
        rows["Examples"] = _examples(summary)
        rows["Metric"] = _metric(summary)
    return [(name, text) for name, text in rows.items() if text]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:80]} \u2026 {text[-150:]}"


def _examples(summary: Mapping[str, Any]) -> str:
    if not summary.get("examples") or (summary["examples"] == 1 and not summary.get("data")):
        return ""
    if summary.get("data") and not summary["about"].get("task"):
        return f"{summary['examples']:,} from {summary['data']}"
    return f"{summary['examples']:,}"


def _metric(summary: Mapping[str, Any]) -> str:
    metric = summary.get("metric")
    if not metric:
        return ""
    meaning = _METRICS.get(metric, "a function of the logits")
    if "texts_cut_off" in summary:
        how = f"at temperature {number(summary['temperature'])}" if summary["temperature"] else "greedily"
        of_text = _OF_TEXTS.get(metric, "a function of the model's text")
        meaning = f"{of_text}, written {how} for up to {counted(summary['max_tokens'], 'token')}"
    sentences = [f"{metric}: {meaning}."]
    for key, opening in _RUNS.items():
        if isinstance(summary.get(key), float):
            sentences.append(f"{opening} it is {number(summary[key])}.")
    return " ".join(sentences)
