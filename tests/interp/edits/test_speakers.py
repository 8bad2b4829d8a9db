"""The positions `system`, `user`, `assistant` and `generated`, against plain hooks on the Hugging Face model."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from chats import TEMPLATES, chat_model, turns
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwise as hw

CHATS = [
    turns("Tom gave a book", "to Mary", "When", "Sam and Kate", system="Once"),
    turns("Mary went to the park and", "Tom drove to"),
    turns("Anna", "Ben walked", "a key to", "the ball", "Carl", "Amy and Adam", system="While Eric"),
]
PROMPTS = [chat[:-1] for chat in CHATS]
NAMES = ["system", "user", "assistant", "generated"]


@pytest.fixture(scope="module")
def made(family, tmp_path_factory):
    folder = chat_model(family, tmp_path_factory.mktemp("chat"), TEMPLATES["turns"])
    words = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = hw.load_pretrained(folder)
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    data = hw.read_prompts([{"messages": chat} for chat in CHATS], model)
    return SimpleNamespace(model=model, words=words, plain=plain, data=data)


def spelt_out(words, prompt):
    """The prompt's ids, made piece by piece, and whose each is."""
    pieces = []
    for turn in prompt:
        pieces += [(f"<s>{turn['role']}\n", ""), (turn["content"], turn["role"]), ("</s>\n", "")]
    owned = [(token, owner) for text, owner in [*pieces, ("<s>assistant\n", "")] for token in words.encode(text)]
    return [token for token, _ in owned], [owner for _, owner in owned]


def chosen(owners, name, length):
    if name == "generated":
        return torch.arange(length) >= len(owners) - 1
    return torch.tensor([owner == name for owner in owners] + [name == "assistant"] * (length - len(owners)))


@contextmanager
def scaled(plain, owners, name):
    def hook(_, args):
        return args[0] * torch.where(chosen(owners, name, args[0].shape[1]), -2.0, 1.0)[:, None]

    with plain.model.layers[0].register_forward_pre_hook(hook):
        yield


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@torch.no_grad()
def test_an_edit_of_a_speaker_changes_the_words_of_every_turn(made, executor):
    edits = {name: hw.Edit("L0.resid_pre", hw.Scale(-2), name) for name in NAMES}
    found = hw.measure(made.model, made.data, edits, executor=executor).per_example.set_index(["component", "example"])
    for row, chat in enumerate(CHATS):
        prompt, owners = spelt_out(made.words, chat[:-1])
        answer = made.words.encode(chat[-1]["content"])
        for name in {*NAMES} - ({"system"} if row == 1 else set()):
            with scaled(made.plain, owners, name):
                logits = made.plain(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            expected = float(logits.log_softmax(1)[range(len(answer)), answer].sum())
            own = found.loc[name, row]
            assert own.baseline - own.effect == pytest.approx(expected, abs=1e-4)
    assert found.loc["system"].effect.notna().sum() == 2  # the row with no system prompt is left out


def test_activations_hold_a_speakers_turns_one_after_another(made):
    every = hw.activations(made.model, made.data, "L0.resid_post")["L0.resid_post"]
    found = {
        name: hw.activations(made.model, made.data, "L0.resid_post", positions=name)["L0.resid_post"]
        for name in ("user", "user:first", "user:last", "user+1")
    }
    for row, prompt in enumerate(PROMPTS):
        owners = spelt_out(made.words, prompt)[1]
        places = chosen(owners, "user", len(owners)).nonzero()[:, 0]
        assert torch.equal(found["user"][row, : len(places)], every[row, places])
        assert not found["user"][row, len(places) :].any()
        for name, place in (("user:first", places[0]), ("user:last", places[-1]), ("user+1", places[-1] + 1)):
            assert torch.equal(found[name][row], every[row, place])


def test_turns_are_resampled_from_the_sources_own_counted_from_the_last(made):
    order = [2, 0, 1]
    stream = hw.activations(made.model, made.data, "L1.resid_pre")["L1.resid_pre"]
    with hw.edited(made.model, hw.Edit("L1.resid_pre", hw.Resample(made.data[order]), "user"), data=made.data):
        found = hw.activations(made.model, made.data, "L1.resid_pre")["L1.resid_pre"]
    for row, source in enumerate(order):
        own, theirs = (
            [turn.tokens for turn in made.data.layout(at).turns if turn.role == "user"] for at in (row, source)
        )
        expected = stream[row].clone()
        for back, (start, stop) in enumerate(reversed(own), 1):
            first, end = theirs[-back] if back <= len(theirs) else (theirs[0][0], theirs[0][0] + 1)
            expected[start:stop] = stream[source, [max(first, end - stop + at) for at in range(start, stop)]]
        torch.testing.assert_close(found[row], expected, atol=1e-5, rtol=0)


def test_a_corrupt_twin_is_patched_at_the_speaker_who_differs(made):
    rows = [
        {
            "messages": turns("Once", f"to {name}", "and", "Tom"),
            "corrupt": turns("Once", "to Paul", "and"),
            "wrong": "Sam",
        }
        for name in ("Mary", "Kate")
    ]
    data = hw.read_prompts(rows, made.model)
    found = hw.patch(made.model, data, components="L0.resid_pre", by_position=True, positions="user,assistant")
    assert found.to_frame().set_index("position").effect.to_dict() == pytest.approx(
        {"user": 0, "assistant": 1}, abs=1e-4
    )


WAYS = {"greedy": {}, "beams": {"num_beams": 3, "num_return_sequences": 2}, "no cache": {"use_cache": False}}


@pytest.mark.parametrize(("name", "way", "named"), [
    ("user", "beams", True), ("user", "beams", False), ("assistant", "greedy", False), ("assistant", "no cache", True),
    ("system", "no cache", False), ("generated", "beams", False),
])  # fmt: skip
def test_a_users_own_generate_on_a_padded_batch(made, name, way, named):
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False} | WAYS[way]
    inputs = made.words.apply_chat_template(PROMPTS, add_generation_prompt=True, padding=True, return_tensors="pt")
    with hw.edited(made.plain, hw.Edit("L0.resid_pre", hw.Scale(-2), name), data=PROMPTS if named else None):
        found = made.plain.generate(**inputs, **settings)[:, -4:]
    expected = []
    for prompt in PROMPTS:
        ids, owners = spelt_out(made.words, prompt)
        with scaled(made.plain, owners, name):
            expected.append(made.plain.generate(torch.tensor([ids]), **settings | {"use_cache": False})[:, -4:])
    assert torch.equal(found, torch.cat(expected))
    assert not torch.equal(found, made.plain.generate(**inputs, **settings)[:, -4:])


def test_each_sample_gets_its_own_prompts_vector_and_knockout(made):
    vectors = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))

    def edits(rows):
        return hw.Edit("L0.resid_post", hw.Add(vectors[rows]), "generated"), hw.Edit("L1.pattern", hw.Knockout("user"))

    inputs = made.words.apply_chat_template(PROMPTS, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {"do_sample": True, "num_return_sequences": 2, "output_logits": True, "return_dict_in_generate": True}
    with hw.edited(made.plain, *edits(slice(None)), data=PROMPTS):
        found = made.plain.generate(**inputs, max_new_tokens=3, min_new_tokens=3, **settings)
    answers = found.sequences[:, -3:]
    logprobs = torch.stack(found.logits, 1).log_softmax(2).gather(2, answers[:, :, None]).sum((1, 2))
    rows = [0, 0, 1, 1, 2, 2]
    data = hw.Batch.from_tokens([spelt_out(made.words, PROMPTS[row])[0] for row in rows], answers)
    forced = hw.measure(made.model, data, {"both": edits(rows)}).per_example
    assert (forced.baseline - forced.effect).tolist() == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_a_prompt_that_continues_a_cache_ends_where_generation_begins(made):
    ids, owners = spelt_out(made.words, PROMPTS[0])
    tokens = torch.tensor([ids])
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        cache = made.plain(tokens[:, :9]).past_key_values
    with hw.edited(made.plain, hw.Edit("L0.resid_pre", hw.Scale(-2), "generated")):
        found = made.plain.generate(tokens, past_key_values=cache, **settings)
    with scaled(made.plain, owners, "generated"):
        expected = made.plain.generate(tokens, use_cache=False, **settings)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)


def test_a_column_of_that_name_wins_and_mistakes_are_named(made):
    data = made.data.with_columns(user=["book", "park", "key"])
    spans = zip(data.prompts, data.described.span("user"), strict=True)
    assert [made.words.decode(row[start:stop]) for row, (start, stop) in spans] == [" book", " park", " key"]
    plain = hw.read_prompts([{"clean": "Tom gave", "answer": "a"}], made.model)
    short = hw.read_prompts([{"messages": turns("Tom gave", "When")}], made.model)
    for examples, name, message in [
        (plain, "user", "in row 1, the prompt is no conversation"),
        (short, "system", "no example has a system prompt"),
        (short, "assistant", "write generated"),
        (made.data, "assistant:last", "only as a whole"),
    ]:
        with pytest.raises(hw.InputError, match=message):
            hw.measure(made.model, examples, {"edit": hw.Edit("L0H0", hw.Zero(), name)})
    with pytest.raises(hw.InputError, match="user is several turns"):
        hw.trace(made.model, made.data, subject="user")
