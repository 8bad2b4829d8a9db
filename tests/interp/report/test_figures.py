"""A result's `figures`: the user's own, saved as files, and drawn as static pictures."""

import base64
import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.express as px
import pypdfium2
import pytest
import torch
from browsing import chromium
from models import random_model
from PIL import Image

import headwise as hw
from interp.report import figures, heat_maps, patterns
from interp.report.section import Section
from interp.report.shaded import shaded_text
from interp.report.stills.picture import can_draw, still
from interp.report.views import Attention, Panel

TOKENS = torch.randint(11, (3, 8), generator=torch.Generator().manual_seed(0))
TITLES = {"x_title": "head", "y_title": "layer", "value_title": "drop in <b>"}


@pytest.fixture(scope="module")
def ablation():
    return hw.ablate(random_model(), hw.Batch.from_tokens(TOKENS, [1, 2, 3]), components="all")


def elements(figure, name):
    return [node for node in ElementTree.fromstring(still(figure)).iter() if node.tag.endswith("}" + name)]


def test_restyling_changes_nothing_in_the_result(ablation, monkeypatch):
    monkeypatch.setattr("interp.report.page.get_plotlyjs", str)
    page = hw.Report("Page", ablation).html()
    before = {title: figure.to_json() for title, figure in ablation.figures.items()}
    assert len(before) == 3
    for figure in ablation.figures.values():
        figure.update_layout(title="Mine", xaxis_title="mine").update_traces(opacity=0.5)
        figure.data = []
    assert {title: figure.to_json() for title, figure in ablation.figures.items()} == before
    assert hw.Report("Page", ablation).html() == page
    with pytest.raises(KeyError, match=r"there are .*Effect of ablation"):
        ablation.figures["Ablation"]


@pytest.mark.lens
def test_any_heads_pattern_is_a_figure(ablation):
    expected = random_model().run_with_cache(TOKENS)[1]["blocks.1.attn.hook_pattern"]
    for example in (0, 2):
        drawn = ablation.figures.attention("l1h0", example).data[0].z
        np.testing.assert_allclose(drawn, expected[example, 0], atol=1e-5)
    for arguments, message in ((["L7H7"], "no pattern of"), (["L1H0", 3], "0, 1 and 2 alone")):
        with pytest.raises(hw.InputError, match=message):
            ablation.figures.attention(*arguments)


def test_views_of_one_title_are_all_there_and_any_row_of_shaded_text():
    text = shaded_text("Text", ["<s>", " a\n", "b"], [[1, np.nan, 3], [4, 5, 6]], value_title="v", labels=["p", "q"])
    found = Section("Title", "", [text, text]).figures
    assert list(found) == ["Text", "Text (2)"]
    assert list(found["Text"].data[0].marker.color) == [1, 3]
    bars, texts = found.shaded("Text", "q").data
    assert list(bars.marker.color) == [4, 5, 6] and list(bars.y) == [0, 0, 1] and texts.text[0] == "&lt;s&gt;"


def test_a_static_picture_has_bars_and_intervals_at_their_values():
    table = pd.DataFrame({"name": ["<s>", "b"], "effect": [2.0, -2.0], "low": [0.0, -3.0], "high": [4.0, 0.0]})
    figure = figures.bars("Bars", table, x="name", y="effect").figure
    levels = {node.text: float(node.get("y")) - 4 for node in elements(figure, "text")}
    _, up, down = ([float(node.get("y")), float(node.get("height"))] for node in elements(figure, "rect"))
    assert [up[0], sum(up), sum(down)] == pytest.approx([levels["2"], levels["0"], levels["-2"]], abs=0.2)
    assert f" {levels['0']:.1f}V{levels['4']:.1f}" in elements(figure, "path")[-1].get("d")
    assert "<s>" in levels


@pytest.mark.parametrize("columns", [2, 300])
def test_a_static_map_has_its_first_row_on_top_with_its_key(columns):
    values = np.array([[3.0] * columns, [-3.0] * (columns - 1) + [np.nan]])
    figure = heat_maps.to_plotly(figures.heatmap("Map", values, x=range(columns), y=[0, 1], **TITLES))
    if columns == 2:
        cells = sorted(elements(figure, "rect")[-4:], key=lambda node: (float(node.get("y")), float(node.get("x"))))
        colours = np.array([list(bytes.fromhex(node.get("fill")[1:])) for node in cells]).reshape(2, 2, 3)
    else:
        address = elements(figure, "image")[0].get("href")
        colours = np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))
    assert [colours[place].tolist() for place in ((0, 0), (1, 0), (1, -1))] == [[5, 48, 97], [103, 0, 31], [190] * 3]
    assert {"drop in <b>", "-3", "3", "Grey cells have no value."} <= {node.text for node in elements(figure, "text")}


def test_a_figure_that_the_static_picture_would_get_wrong_has_none():
    table = pd.DataFrame({"x": [1, 10, 100, 1000], "y": [1, 2, 3, 4], "kind": list("aabb")})
    assert not can_draw(px.line(table, "x", "y", facet_col="kind")) and not can_draw(px.bar(table, "kind", "y"))
    line = px.line(table, "x", "y", color="kind", log_x=True)
    places = {node.text: float(node.get("x")) for node in elements(line, "text")}
    assert places["100"] - places["10"] == pytest.approx(places["1,000"] - places["100"], abs=0.2) and "b" in places


def test_a_budget_keeps_the_heads_that_a_finding_names():
    layer = Panel("1", "", [], "abcd", "abcd", np.zeros((3, 4, 4)))
    panels = [
        replace(layer, example=example, heads=[f"L{number}H{head}" for head in range(3)])
        for example in "12"
        for number in range(3)
    ]
    named = patterns.heads_named("L2H2 is ahead of L1H0 and L2H1.")
    for room, expected in ((4, ["L0H1", "L1H0", "L2H1", "L2H2"]), (2, ["L1H0", "L2H1", "L2H2"])):
        kept = patterns.within_budget(Attention("", panels, first="L2H2"), 16 * room, named, ["L0H1"]).panels
        assert [head for panel in kept for head in panel.heads] == expected
        assert [len(panel.pattern) for panel in kept] == [len(panel.heads) for panel in kept]


@pytest.mark.parametrize("score", ["entropy", "previous"])
def test_attention_keeps_the_heads_of_its_finding_when_few_fit(score, monkeypatch):
    monkeypatch.setattr("analyses.attention.panels.PAGE_WEIGHTS", 64 * 8)
    scores = hw.attention(random_model(n_layers=4, n_heads=6), hw.Batch.from_tokens(TOKENS, [1, 2, 3]), score=score)
    (view,) = (view for view in scores.views if isinstance(view, Attention))
    held = {head for panel in view.panels for head in panel.heads}
    assert len(held) < 24 and held >= set(patterns.heads_named(scores.finding))


def test_without_a_browser_saving_says_what_is_missing(ablation, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    monkeypatch.setattr("choreographer.browsers.chromium.Chromium.find_browser", lambda **_: None)
    with pytest.raises(hw.InputError, match="Chrome, Chromium or Edge"):
        ablation.figures["Effect of ablation"].write_image(tmp_path / "heads.pdf")
    with pytest.raises(hw.InputError, match="choose from pdf, svg, png"):
        ablation.figures["Effect of ablation"].write_image(tmp_path / "heads.eps")
    with pytest.raises(hw.InputError, match=r"for 5\.5 inches, give 528"):
        ablation.figures["Effect of ablation"].write_image(tmp_path / "heads.pdf", width=5.5, height=3)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_figure_that_is_laid_out_around_its_text_is_shrunk_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", chromium())
    figure = hw.lens(random_model(), "1 2 3 4 5 6 7 8").figures["Logit lens"]
    letters = []
    for width in (figure.layout.width, figure.layout.width // 2):
        (page,) = pypdfium2.PdfDocument(figure.to_image("pdf", width=width))
        assert page.get_width() == pytest.approx(width * 72 / 96, abs=1.5)
        text = page.get_textpage()
        left, _, right, _ = text.get_charbox(text.search("#").get_next()[0])
        letters.append(right - left)
    assert letters[1] == pytest.approx(letters[0] / 2, rel=0.05)


@pytest.mark.slow
def test_a_titled_pdf_of_a_given_size_is_made_with_no_address_to_fetch(ablation, tmp_path, monkeypatch):
    import kaleido

    pages = []
    generate = kaleido.PageGenerator.generate_index
    monkeypatch.setattr(kaleido.PageGenerator, "generate_index", lambda own: pages.append(generate(own)) or pages[-1])
    monkeypatch.setenv("BROWSER_PATH", chromium())
    figure = ablation.figures["Effect of ablation"].update_layout(title="From $1 to $2")
    figure.write_image(tmp_path / "new" / "heads.pdf", width=480, height=384)
    (page,) = pypdfium2.PdfDocument(tmp_path / "new" / "heads.pdf")
    assert page.get_size() == pytest.approx((5 * 72, 4 * 72), abs=1.5)
    text = page.get_textpage()
    assert "drop in logprob" in text.get_text_range()
    first_letter = text.search("From $1 to $2").get_next()[0]
    assert text.get_charbox(first_letter)[3] < 4 * 72 - 4  # it is whole, below the top edge
    assert pages and not any("http" in page for page in pages)
