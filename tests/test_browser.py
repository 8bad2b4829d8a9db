import io
import shutil

import pandas as pd
import pytest
import torch
import wired
from browsing import click_through, draw_all, opened
from models import random_model
from playwright.sync_api import expect
from test_commands import run

import interp
from analyses.ablate import ablate_heads
from analyses.attention import attention
from analyses.attribute import attribute
from analyses.circuit import check_circuit, find_circuit
from analyses.patch import patch
from analyses.weights import weights
from interp.models.text import IdCodec

ODD = [
    "</script>",
    "<pad>",
    "\n",
    "\U0001f600",
    " the",
    "the",
    "<img src=x onerror=alert(1)>",
    "&amp;",
    "=1",
    "<!--",
    "x",
]
SEEN = [token.replace("\n", "\u21b5").replace(" ", "\u2423") for token in ODD]


class OddCodec(IdCodec):
    def label(self, token):
        return ODD[token]

    def decode(self, tokens):
        return "".join(map(self.label, tokens))

    show = decode


@pytest.fixture(scope="module")
def odd():
    model = random_model()
    model.headwise_codec = OddCodec()
    clean, corrupt = torch.tensor([[0, 1, 2, 3, 4, 5, 4, 6, 7, 8, last] for last in (9, 10)])
    tensors = (torch.stack([clean, clean.flip(0)]), torch.tensor([[0], [1]]), torch.tensor([[2], [3]]))
    return model, interp.Batch(*tensors, torch.stack([corrupt, clean]), codec=OddCodec())


@pytest.fixture(scope="module")
def findings(odd, tmp_path_factory):
    results = ablate_heads(*odd), patch(*odd), attribute(*odd), attention(*odd)
    return interp.Report("<b>Findings", *results).save(tmp_path_factory.mktemp("page") / "report.html"), results


def figure(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True)).first


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "ablate RUN --prune",
        "ablate RUN --group enc.L0H0,dec.L1H1",
        "ablate RUN --checkpoints",
        "patch RUN COPY --site resid_pre --by-position",
        "attention RUN --text 491+112",
        "weights RUN",
        "circuit RUN --exact 3",
        "report RUN",
    ],
)
def test_every_kind_of_report_works_offline(arguments, browser, addition_run, tmp_path):
    folders = {"RUN": addition_run, "COPY": shutil.copytree(addition_run, tmp_path / "copy")}
    assert run(*(folders.get(word, word) for word in arguments.split()), "--examples", 6, "--out", tmp_path) == 0
    with opened(browser, tmp_path / "report.html") as page:
        click_through(page)


def test_tokens_appear_as_themselves_in_every_view(browser, odd, tmp_path):
    model, batch = odd
    results = attention(*odd), patch(*odd, site="resid_pre", by_position=True), weights(model, heads="L0H0")
    expected = [SEEN[token] for token in batch.prompts[0]]
    with opened(browser, interp.Report("<b>Odd", *results).save(tmp_path / "odd.html"), "#head=L1H0") as page:
        draw_all(page)
        expect(page.locator("h1")).to_have_text("<b>Odd")
        for where in (figure(page, "Patterns"), page.locator("#inspector")):
            expect(where.locator(".xtick text")).to_have_text(expected)
            expect(where.locator(".ytick text")).to_have_text(expected)
        expect(figure(page, "Patching").locator(".xtick text")).to_have_text(
            [f"{t} ({n})" for n, t in enumerate(expected)]
        )
        expect(figure(page, "QK circuit of L0H0").locator(".xtick text")).to_have_text(SEEN)
        expect(
            figure(page, "The first example as the model reads it").locator("tbody tr").first.locator("code")
        ).to_have_text(expected)
        page.add_script_tag(
            content="drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(text)"
        )
        figure(page, "Patterns").get_by_label("Show").select_option("side by side")  # circuitsvis writes on a canvas
        page.wait_for_function(
            "(tokens) => tokens.every((t) => drawn.some((text) => text.startsWith(t)))", arg=expected
        )
        assert page.locator("main img, #inspector img").count() == 0


def test_selecting_a_head_anywhere_selects_it_everywhere(browser, findings):
    path, (ablation, *_) = findings
    with opened(browser, path) as page:
        draw_all(page)
        area = figure(page, "Effect of ablation").locator(".nsewdrag")
        box = area.bounding_box()
        area.click(position={"x": 0.25 * box["width"], "y": 0.75 * box["height"]})
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H0")
        assert page.url.endswith("#head=L1H0")
        expect(page.locator("#inspector h3")).to_have_text(
            ["Attention", "Ablation", "Patching", "Attribution", "Attention"]
        )
        expect(page.locator("#inspector")).to_contain_text(f"drop in logit_diff: {ablation['L1H0']:.3g} (95%")
        expect(page.locator("tr.selected td:first-child")).to_have_text(["L1H0"] * 4)
        expect(figure(page, "Direct effect").locator(".shapelayer path")).to_have_count(1)
        expect(figure(page, "Patterns").get_by_label("Show")).to_have_value("L1H0")

        figure(page, "Effects").get_by_role("button", name="L0H1").press("Enter")
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L0H1")
        page.go_back()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H0")
        page.keyboard.press("Escape")
        expect(page.locator("#inspector")).to_be_hidden()
        expect(page.locator("tr.selected")).to_have_count(0)


def test_a_link_opens_on_a_heads_own_pattern_on_a_narrow_dark_screen(browser, findings, odd):
    model, batch = odd
    narrow = {"viewport": {"width": 380, "height": 700}, "color_scheme": "dark"}
    with opened(browser, findings[0], "#head=L1H1", **narrow) as page:
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H1")
        drawn = page.locator("#inspector .js-plotly-plot").evaluate("(plot) => plot.data[0].z")
        expected = model.run_with_cache(batch.prompts)[1]["blocks.1.attn.hook_pattern"][0, 1]
        torch.testing.assert_close(torch.tensor(drawn), expected, atol=1e-4, rtol=0)
        draw_all(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_tables_sort_and_everything_exports(browser, findings):
    path, (ablation, *_) = findings

    def downloaded(title, label):
        with page.expect_download() as download:
            figure(page, title).get_by_role("button", name=label, exact=True).click()
        return download.value.path().read_bytes()

    with opened(browser, path) as page:
        draw_all(page)
        figure(page, "Effects").get_by_role("button", name="effect").click()
        descending = ablation.to_frame().sort_values("effect", ascending=False).component.tolist()
        expect(figure(page, "Effects").locator("td:first-child")).to_have_text(descending)
        saved = pd.read_csv(io.BytesIO(downloaded("Effects", "CSV"))).set_index("component").effect
        assert saved["L0H1"] == pytest.approx(ablation["L0H1"])
        assert downloaded("Effect of ablation", "SVG").startswith(b"<svg")
        assert downloaded("Effect of ablation", "PNG").startswith(b"\x89PNG")


def test_the_circuits_slider_and_heads(browser, tmp_path):
    model, pairs = wired.model(), wired.pairs(20, 0)
    results = find_circuit(model, pairs), check_circuit(model, pairs, "L0H1,L1H2")
    with opened(browser, interp.Report("Circuit", *results).save(tmp_path / "circuit.html")) as page:
        draw_all(page)
        diagram = figure(page, "The circuit")
        expect(diagram.locator(".graph text")).to_have_text(["embed", "L0H1", "L1H2", "logits"])
        expect(diagram.locator(".readout")).to_contain_text("3 of them on a path to the logits: faithfulness 1.000")
        diagram.get_by_role("button", name="L0H1").click()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L0H1")
        with page.expect_download() as download:
            diagram.get_by_role("button", name="PNG").first.click()
        assert download.value.path().read_bytes().startswith(b"\x89PNG")
        diagram.get_by_label("Circuit size").press("ArrowLeft")
        expect(diagram.locator(".graph path")).to_have_count(0)
        assert diagram.locator(".curve").evaluate("(plot) => plot.layout.shapes[0].x0") == 2


@pytest.mark.slow
def test_144_heads_over_512_tokens_keep_to_the_budget(browser, tmp_path):
    model = random_model(n_layers=12, n_heads=12, n_ctx=512)
    tokens = torch.randint(11, (1, 512), generator=torch.Generator().manual_seed(0))
    path = attention(model, interp.Batch.from_tokens(tokens, [1])).save(tmp_path)
    assert path.stat().st_size < 25_000_000
    with opened(browser, path) as page:
        click_through(page)
        expect(figure(page, "Patterns")).to_contain_text("of 144 heads are left out")


def test_a_page_holds_each_library_once_and_only_if_it_uses_it(findings, odd):
    page, circuitsvis = findings[0].read_text(), "Head Selector"
    assert page.count("* plotly.js v") == page.count(circuitsvis) == 1
    assert circuitsvis not in interp.Report("Patching", patch(*odd)).html()
