"""The manual's code runs, and its links lead somewhere."""

import inspect
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from models import random_model

import headwise as hw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "written"),
    [pytest.param("docs/recipes.md", "findings.html", marks=pytest.mark.slow), ("docs/circuits.md", "circuit.json")],
)
def test_a_pages_code_runs(page, written):
    exec("\n".join(blocks(page)), {})
    assert Path(written).stat().st_size


def test_the_hook_loops_of_transformer_lens_give_our_numbers():
    tokens = torch.randint(11, (2, 40, 6), generator=torch.Generator().manual_seed(0))
    model = random_model()
    answer, wrong = (model(rows)[:, -1].argmax(1) for rows in tokens)
    tokens, answer, wrong = tokens[:, answer != wrong], answer[answer != wrong], wrong[answer != wrong]
    page = {"model": model, "clean": tokens[0], "corrupt": tokens[1], "answer": answer, "wrong": wrong}
    exec("\n".join(blocks("docs/from-transformerlens.md")), page)
    for theirs, ours in (("ablated", "heads"), ("patched", "flow")):
        assert {name: page[ours][name] for name in page[theirs]} == pytest.approx(page[theirs], abs=1e-4)


def test_the_reference_is_current_and_help_explains_every_argument():
    reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert reference["page"]() == (ROOT / "docs" / "api.md").read_text("utf-8"), "run python docs/reference.py"
    assert sorted(" ".join(reference["GROUPS"].values()).split()) == sorted(hw.__all__)
    for item in filter(inspect.isfunction, (getattr(hw, name) for name in hw.__all__)):
        assert re.findall(r"(?m)^    (\w+): ", inspect.getdoc(item)) == list(inspect.signature(item).parameters)
        assert "Returns:" in item.__doc__


@pytest.mark.slow
def test_an_sae_trained_on_distilgpt2_fits_it_and_steers_it():
    runpy.run_path(str(ROOT / "examples" / "train_sae.py"))["main"](Path("sae"), texts=180, steps=200)
    page = {"hw": hw, "folder": "sae", "model": (model := hw.load_pretrained("distilgpt2"))}
    exec(blocks("docs/directions.md")[0], page)
    found = hw.features(model, hw.load_dataset("ioi", model, examples=6), page["sae"], screen=10)
    assert found.summary["l0"] == pytest.approx(32, abs=1) and found.summary["variance_explained"] > 0.3
    assert found.summary["estimate_correlation"] > 0.5


@pytest.mark.slow
def test_the_readme_turns_a_csv_into_a_report(ioi_file):
    shutil.copytree(ioi_file.parent, "examples")
    exec(blocks("README.md")[0], {})
    assert re.search("matters? most", Path("findings.html").read_text("utf-8"))
    assert "first choice is \u201cApple\u201d" in Path("why.html").read_text("utf-8")


@pytest.mark.slow
@torch.no_grad()
def test_a_circuit_by_position_equals_plain_hooks():
    from transformers import AutoModelForCausalLM

    exec("\n".join(blocks("docs/edits.md")[:2]), page := {})
    plain, data, means = AutoModelForCausalLM.from_pretrained("gpt2"), page["data"], {}

    def heads_of(layer, hook):
        return plain.transformer.h[layer].attn.c_proj.register_forward_pre_hook(lambda _, z: hook(layer, z[0]))

    def ablate(layer, z):
        new = means[layer].repeat(len(z), 1, 1)
        for head in range(12):
            for position in page["kept"].get(f"L{layer}H{head}", []):
                new[:, position, 64 * head : 64 * head + 64] = z[:, position, 64 * head : 64 * head + 64]
        return new

    def run(prompts, hook):
        handles = [heads_of(layer, hook) for layer in range(7, 12)]
        logits = plain(prompts).logits[:, -1]
        for handle in handles:
            handle.remove()
        return (logits.gather(1, data.answers) - logits.gather(1, data.wrong))[:, 0]

    run(page["others"].prompts, lambda layer, z: means.update({layer: z.mean(0)}))
    expected = run(data.prompts, lambda *_: None) - run(data.prompts, ablate)
    assert page["circuit"].per_example.effect.tolist() == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.slow
def test_a_technique_of_ones_own_is_short_and_finds_backup_heads():
    code = blocks("docs/edits.md")[2]
    exec(code, page := {})
    assert len(code.splitlines()) < 30 and "steps in" in Path("backups.html").read_text("utf-8")
    assert {"L10H7", "L10H10", "L11H10"} & set(page["interaction"].top(3))


def test_the_readme_ranks_the_heads_of_a_model_from_elsewhere(capsys):
    from transformer_lens import HookedTransformer

    ours = random_model()
    model, tokens = HookedTransformer(ours.cfg), torch.randint(11, (30, 6), generator=torch.Generator().manual_seed(0))
    model.load_state_dict(ours.state_dict())
    exec(blocks("README.md")[1], {"model": model, "prompts": tokens, "answers": model(tokens)[:, -1].argmax(1)})
    assert set(re.findall(r"L\dH\d", capsys.readouterr().out)) == {"L0H0", "L0H1", "L1H0", "L1H1"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            unpunctuated = [re.sub(r"[^\w -]", "", heading) for heading in headings]  # as GitHub makes an anchor
            assert anchor in [heading.lower().replace(" ", "-") for heading in unpunctuated]
