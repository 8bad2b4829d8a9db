import codecs
import io
import shutil

import pandas as pd
import pytest
import torch
import wired
from browsing import check_print, click_through, downloaded, draw_all, opened, overprinted
from command_lines import run
from models import random_model
from playwright.sync_api import expect

import interp
from analyses.ablate import ablate, ablate_heads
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
        "weights RUN --data test",
        "circuit RUN --exact 3",
        "report RUN",
        "knockout RUN --from last --to a",
        "trace RUN --subject a --draws 1",
        "ablate RUN --components neurons --screen 5",
        "probe RUN --label units_carry --examples 60",
        "steer RUN",
        "lens RUN",
        "explain RUN --text 491+112",
    ],
)
def test_every_kind_of_report_works_offline(arguments, browser, addition_run, tmp_path):
    folders = {"RUN": addition_run, "COPY": shutil.copytree(addition_run, tmp_path / "copy")}
    name, model, *flags = (folders.get(word, word) for word in arguments.split())
    if "--examples" not in flags and "--text" not in flags:
        flags += ["--examples", 6]
    assert run(name, model, *flags, "--out", tmp_path) == 0
    with opened(browser, tmp_path / "report.html") as page:
        check_print(page)
        click_through(page, seed=len(arguments))
    with opened(browser, tmp_path / "report.html", viewport={"width": 390, "height": 800}) as page:
        draw_all(page)
        assert overprinted(page) == []


@pytest.mark.slow
def test_exports_hold_what_the_screen_shows_after_any_actions(browser, findings):
    with opened(browser, findings[0]) as page:
        click_through(page, actions=25)


def test_the_first_screen_says_what_was_measured_and_needs_no_script(browser, addition_run, tmp_path):
    assert run("ablate", addition_run, "--examples", 30, "--metric", "logprob", "--out", tmp_path) == 0
    scores = interp.Scores.load(tmp_path)
    first = scores.per_example.iloc[0]
    with opened(browser, tmp_path / "report.html", java_script_enabled=False) as page:
        header = page.locator("header").inner_text()
        for part in ("2 + 2 layers of 4 heads", "491+112", first.clean, first.answer, "30", "log-probability"):
            assert part in header
        assert scores.finding in header and "Trust HTML" in header
        assert page.locator("header").bounding_box()["height"] < 800 and not page.locator(".canvas:visible").count()
        expect(figure(page, "Effects").locator("tbody tr:visible")).to_have_count(24)
    with opened(browser, tmp_path / "report.html") as page:
        expect(page.locator(".unscripted")).to_be_hidden()


@pytest.mark.slow
def test_sixty_tokens_all_have_labels_and_are_named_on_hover(browser, tmp_path):
    model = random_model(n_ctx=64)
    model.headwise_codec, tokens = OddCodec(), torch.arange(60)[None] % 11
    scores = attention(model, interp.Batch(tokens, tokens[:, :1], codec=OddCodec()))
    with opened(browser, scores.save(tmp_path), viewport={"width": 390, "height": 800}) as page:
        draw_all(page)
        patterns = figure(page, "Patterns")
        expect(patterns.get_by_label("Head")).to_have_value(scores.top(1)[0])
        expect(patterns.locator(".x-labels text")).to_have_count(60)
        patterns.locator(".cells rect").nth(60 * 13 + 1).hover()
        expect(page.locator("#tip")).to_contain_text(f"{SEEN[2]} (13) \u2192 {SEEN[1]} (1): ")
        assert overprinted(page) == []


@pytest.mark.slow
def test_long_text_is_shaded_and_the_side_panel_shows_all_of_it(browser, tmp_path):
    model = random_model(n_ctx=128)
    tokens = torch.randint(11, (1, 120), generator=torch.Generator().manual_seed(0))
    expected = model.run_with_cache(tokens)[1]["blocks.1.attn.hook_pattern"][0, 0]
    scores = attention(model, interp.Batch.from_tokens(tokens, [1]))
    with opened(browser, scores.save(tmp_path), "#head=L1H0") as page:
        patterns, panel = figure(page, "Patterns"), page.locator("#inspector")
        patterns.locator("[data-place='70']").click()
        for where, query in ((patterns, 70), (panel, 119)):
            key = int(expected[query].argmax())
            where.locator(f"[data-place='{key}']").hover()
            shown = page.locator("#tip").inner_text().rpartition(": ")[2]
            assert float(shown) == pytest.approx(float(expected[query, key]), abs=1e-4)
        assert panel.locator(".canvas").evaluate("(canvas) => canvas.scrollWidth <= canvas.clientWidth")
        check_print(page)


@pytest.mark.slow
def test_each_file_has_its_own_name_and_a_picture_has_its_key(browser, odd, tmp_path):
    screened = ablate_heads(*odd, screen=1)
    some = ablate_heads(*odd, heads="L0H0,L1H1")
    with opened(browser, interp.Report("Twice", screened, some, some).save(tmp_path / "twice.html")) as page:
        draw_all(page)
        files = {}
        buttons = page.locator("main button:text-is('SVG'), main button:text-is('CSV')").all()
        for button in buttons:
            page.wait_for_timeout(100)
            with page.expect_download() as download:
                button.dispatch_event("click")
            files[download.value.suggested_filename] = download.value.path().read_text("utf-8")
        assert len(files) == len(buttons)
        first, second = (files[f"twice_ablation_effect-of-ablation{number}.svg"] for number in ("", "_2"))
        assert all(
            words in first for words in ("Effect of ablation", "drop in logit_diff", "Outlined cells are measured")
        )
        assert "Grey cells have no value" in second and second.count("rgb(190,195,203)") == 2


@pytest.mark.slow
def test_a_long_name_and_long_texts_fit_a_phone(browser, tmp_path):
    model = random_model(n_layers=4, n_heads=6)
    group = [f"L{layer}H{head}" for layer in range(4) for head in range(6)]
    data = interp.Batch.from_tokens(torch.arange(36).reshape(3, 12) % 11, [1, 2, 3])
    scores = ablate(model, data, groups=[group])
    name = scores.top(1)[0]
    with opened(browser, scores.save(tmp_path), f"#head={name}", viewport={"width": 390, "height": 800}) as page:
        draw_all(page)
        expect(page.locator("#inspector")).to_have_attribute("data-shown", name)
        too_wide = (
            "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.innerText)"
        )
        assert page.locator("html, #inspector, .scroll:has(.prose)").evaluate_all(too_wide) == []
        assert figure(page, "Effects").locator("td.long").first.bounding_box()["width"] > 300


def test_tokens_appear_as_themselves_in_every_view(browser, odd, tmp_path):
    model, batch = odd
    results = attention(*odd), patch(*odd, site="resid_pre", by_position=True), weights(model, heads="L0H0")
    expected = [SEEN[token] for token in batch.prompts[0]]

    def fitted(labels):
        return [text if len(text) <= 22 else text[:21] + "\u2026" for text in labels]

    with opened(browser, interp.Report("<b>Odd", *results).save(tmp_path / "odd.html"), "#head=L1H0") as page:
        draw_all(page)
        expect(page.locator("h1")).to_have_text("<b>Odd")
        for where in (figure(page, "Patterns"), page.locator("#inspector")):
            expect(where.locator(".x-labels text")).to_have_text(fitted(expected))
            expect(where.locator(".y-labels text")).to_have_text(fitted(expected))
        expect(figure(page, "Patching").locator(".x-labels text")).to_have_text(
            fitted(f"{t} ({n})" for n, t in enumerate(expected))
        )
        expect(figure(page, "QK circuit of L0H0").locator(".x-labels text")).to_have_text(fitted(SEEN))
        expect(
            figure(page, "The first example as the model reads it").locator("tbody tr").first.locator("code")
        ).to_have_text(expected)
        page.add_script_tag(
            content="drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(text)"
        )
        form = figure(page, "Patterns").get_by_label("Shown as")
        form.select_option("circuitsvis")  # it writes on a canvas
        page.wait_for_function(
            "(tokens) => tokens.every((t) => drawn.some((text) => text.startsWith(t)))", arg=expected
        )
        expect(figure(page, "Patterns")).to_contain_text("L1H0 Zoomed")
        form.select_option("side by side")
        figure(page, "Patterns").locator("[data-head=L1H1]").click()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H1")
        expect(figure(page, "Patterns").locator("[data-head=L1H1] > rect")).to_have_attribute("stroke", "#e69f00")
        saved = downloaded(page, figure(page, "Patterns").get_by_role("button", name="SVG")).decode()
        assert "attention of L1H0" in saved and "attention of L1H1" in saved and "&lt;pad&gt;" in saved
        assert page.locator("main img, #inspector img").count() == 0


def test_selecting_a_head_anywhere_selects_it_everywhere(browser, findings):
    path, (ablation, *_) = findings
    with opened(browser, path) as page:
        draw_all(page)
        figure(page, "Effect of ablation").locator(".cells rect").nth(2).click()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H0")
        assert page.url.endswith("#head=L1H0")
        expect(page.locator("#inspector h3:not(.quoted h3)")).to_have_text(
            ["Attention", "Ablation", "Patching", "Attribution", "Attention"]
        )
        expect(page.locator("#inspector")).to_contain_text(f"drop in logit_diff: {ablation['L1H0']:.3g} (95%")
        expect(page.locator("#inspector .quoted", has_text="Head scores")).to_contain_text("entropy")
        expect(page.locator("tr.selected td:first-child")).to_have_text(["L1H0"] * 4)
        expect(figure(page, "Direct effect").locator(".marks rect")).to_have_count(1)
        expect(figure(page, "Patterns").get_by_label("Head")).to_have_value("L1H0")

        figure(page, "Effects").get_by_role("button", name="L0H1").press("Enter")
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L0H1")
        page.go_back()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H0")
        page.keyboard.press("Escape")
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "")
        expect(page.locator("tr.selected")).to_have_count(0)


@pytest.mark.slow
def test_a_link_opens_on_a_heads_own_pattern_on_a_narrow_dark_screen(browser, findings, odd):
    model, batch = odd
    narrow = {"viewport": {"width": 380, "height": 700}, "color_scheme": "dark"}
    with opened(browser, findings[0], "#head=l1h1", **narrow) as page:
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L1H1")
        expected = model.run_with_cache(batch.prompts)[1]["blocks.1.attn.hook_pattern"][0, 1]
        for query, key in ((1, 0), (3, 1), (5, 5)):
            page.locator("#inspector .cells rect").nth(11 * query + key).hover()
            shown = page.locator("#tip").inner_text().rpartition(": ")[2]
            assert float(shown) == pytest.approx(float(expected[query, key]), abs=1e-4)
        draw_all(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 380


@pytest.mark.slow
def test_a_sorted_table_is_exported_in_its_order(browser, findings):
    path, (ablation, *_) = findings
    with opened(browser, path) as page:
        draw_all(page)
        table, expected = figure(page, "Effects"), ablation.to_frame().sort_values("effect", ascending=False)
        table.get_by_role("button", name="effect").click()
        expect(table.locator("td:first-child")).to_have_text(expected.component.tolist())
        content = downloaded(page, table.get_by_role("button", name="CSV"))
        saved = pd.read_csv(io.BytesIO(content))
        assert content.startswith(codecs.BOM_UTF8)
        assert saved.effect.tolist() == pytest.approx(expected.effect.tolist())


@pytest.mark.slow
def test_the_circuits_slider_and_heads(browser, tmp_path):
    model, pairs = wired.model(), wired.pairs(20, 0)
    results = find_circuit(model, pairs), check_circuit(model, pairs, "L0H1,L1H2")
    with opened(browser, interp.Report("Circuit", *results).save(tmp_path / "circuit.html")) as page:
        draw_all(page)
        diagram = figure(page, "The circuit")
        expect(diagram.locator(".graph .node text")).to_have_text(["embed", "L0H1", "L1H2", "logits"])
        expect(diagram.locator(".readout")).to_contain_text("3 edges, faithfulness 1.000")
        expect(diagram.locator(".graph .key")).to_contain_text("3 edges, faithfulness 1.000 (1.000 in KL)")
        expect(diagram.locator(".graph .key")).to_contain_text("helps the answer")
        diagram.get_by_role("button", name="L0H1").click()
        expect(page.locator("#inspector")).to_have_attribute("data-shown", "L0H1")
        expect(diagram.locator(".readout")).to_contain_text("L0H1 has 1 input, from below, and 1 output")
        expect(page.locator("#inspector table.edges").first).to_contain_text("embed->L0H1.v1yesyes")
        expect(diagram.locator("path.input title")).to_contain_text("embed->L0H1.v")
        expect(diagram.locator("path.output title")).to_contain_text("L0H1->L1H2.k")
        marked = figure(page, "Edges").locator("tr.selected td:first-child").all_text_contents()
        assert {"embed->L0H1.v", "L0H1->L1H2.k"} <= {*marked} and all("L0H1" in edge for edge in marked)
        click_through(page, actions=0)
        diagram.get_by_label("Circuit size").press("End")
        expect(diagram.locator(".graph path")).to_have_count(52)
        expect(diagram.locator(".readout")).to_contain_text("52 edges, faithfulness 1.000")
        assert diagram.locator(".js-plotly-plot").evaluate("(plot) => plot.layout.shapes[0].x0") == 52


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
    assert len(interp.Report("Patching", patch(*odd)).html()) < 100_000
