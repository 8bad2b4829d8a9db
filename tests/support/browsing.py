"""A report in Chromium, offline, where any request or console error fails the test."""

import csv
import io
import os
import random
import re
import shutil
import unicodedata
from collections import Counter
from contextlib import contextmanager
from xml.etree import ElementTree

import pypdfium2
import pytest
from PIL import Image


def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on PATH")
    return found


@contextmanager
def opened(browser, path, fragment="", **options):
    with browser.new_context(offline=True, **{"viewport": {"width": 1280, "height": 900}} | options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda r: r.url.startswith((path.as_uri(), "data:", "blob:")) or faults.append(r.url))
        page.goto(path.as_uri() + fragment)
        yield page
        assert faults == []


def draw_all(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.wait_for_function("() => !document.querySelector('figure[data-view]:not([data-drawn])')", timeout=120_000)
    page.evaluate("dispatchEvent(new Event('afterprint'))")


def click_through(page, seed=0, actions=14):
    """Select, sort, slide, choose and resize at random; then export everything, and compare it with the screen."""
    draw_all(page)
    assert page.locator("figure.figure").count() == page.locator("figure.figure .cartesianlayer").count()
    rng = random.Random(seed)
    for action in rng.choices([_select, _select, _sort, _slide, _choose, _resize], k=actions):
        action(page, rng)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for place in page.locator("main figure, #inspector figure:visible").all():
        _check_exports(page, place)


def _any(page, rng, selector):
    found = page.locator(selector)
    return found.nth(rng.randrange(count)) if (count := found.count()) else None


def _select(page, rng):
    """What was clicked must stay where it is."""
    if target := _any(page, rng, rng.choice(["main td button", "figure.map .cells rect", ".graph [data-name] rect"])):
        page.keyboard.press("Escape")
        target.evaluate("(node) => node.scrollIntoView({ block: 'center', inline: 'center' })")
        box = target.bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert target.bounding_box() == pytest.approx(box, abs=1.5)


def _sort(page, rng):
    if header := _any(page, rng, "th button"):
        header.dispatch_event("click")


def _slide(page, rng):
    if slider := _any(page, rng, "input[type=range]:visible"):
        slider.fill(str(rng.randint(0, int(slider.get_attribute("max")))))


def _choose(page, rng):
    if menu := _any(page, rng, "select:visible"):
        menu.select_option(index=rng.randrange(menu.locator("option").count()))


def _resize(page, rng):
    page.set_viewport_size({"width": rng.choice([390, 800, 1280]), "height": 800})
    page.evaluate("async () => { for (const _ of Array(4)) await new Promise(requestAnimationFrame); }")


def downloaded(page, button):
    page.wait_for_timeout(100)  # Chromium drops the eleventh download of a second
    with page.expect_download() as download:
        button.dispatch_event("click")
    return download.value.path().read_bytes()


def _check_exports(page, place):
    def files(label):
        return [
            downloaded(page, button) for button in place.locator(f".tools > button:text-is('{label}'):visible").all()
        ]

    for content in files("CSV"):
        header, *rows = csv.reader(io.StringIO(content.decode().removeprefix("\ufeff")))
        cells = "(rows) => rows.map((row) => [...row.cells].map((cell) => [cell.textContent, cell.dataset.value]))"
        assert [name.removeprefix("'") for name in header] == place.locator("th").all_text_contents()
        for saved, seen in zip(rows, place.locator("tbody tr").evaluate_all(cells), strict=True):
            for text, (shown, value) in zip(saved, seen, strict=True):
                if value is None:
                    assert text.lstrip("'").split() == shown.lstrip("'").split()
                else:
                    assert float(text) == pytest.approx(float(value), rel=1e-5)
    pictures = place.locator(".canvas > svg, .graph > svg, .js-plotly-plot").all()
    for drawn, svg, png in zip(pictures, files("SVG"), files("PNG"), strict=True):
        whole = ElementTree.fromstring(svg)
        _, heading, body = whole
        assert "".join(place.locator("h3").first.text_content().split()) in "".join("".join(heading.itertext()).split())
        texts = [node for node in body.iter() if node.tag.endswith("}text")]
        assert sorted("".join(node.itertext()) for node in texts) == sorted(drawn.locator("text").all_text_contents())
        image, box = Image.open(io.BytesIO(png)).convert("RGBA"), drawn.bounding_box()
        for saved, seen in ((whole, image.width / image.height), (body, box["width"] / box["height"])):
            assert float(saved.get("width")) / float(saved.get("height")) == pytest.approx(seen, rel=0.02)
        assert image.getpixel((0, 0)) == (255, 255, 255, 255) and image.convert("L").getextrema()[0] < 100


def overprinted(page):
    """The labels of any axis that run into the one before."""
    return page.evaluate("""() => [...document.querySelectorAll(".x-labels, .y-labels, .xaxislayer-above")].flatMap(
        (axis) => [...axis.querySelectorAll("text")].filter((text) => text.textContent).filter((text, n, all) => {
            const [a, b] = [text, all[n - 1]].map((each) => each?.getBoundingClientRect());
            const shared = (low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
            return b && shared("left", "right") > 3 && shared("top", "bottom") > 3;
        }).map((text) => text.textContent))""")


def printed(page):
    """The text of each page of the PDF that the browser prints."""
    return [sheet.get_textpage().get_text_range() for sheet in pypdfium2.PdfDocument(page.pdf(format="A4"))]


def check_print(page):
    """Every text of every figure and the last row of every table are on paper, though nothing was scrolled to."""

    def squeezed(text):
        return re.sub(r"[^0-9A-Za-z]", "", unicodedata.normalize("NFKC", text))

    paper = squeezed("".join(printed(page)))
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.wait_for_function("() => !document.querySelector('figure[data-view]:not([data-drawn])')", timeout=120_000)
    pictures = page.locator("main figure:not(.table)").all()
    texts = []
    for place in pictures:
        own = [text for text in map(squeezed, place.locator("svg text").all_text_contents()) if text]
        assert own
        texts += own
    texts += map(squeezed, page.locator("main tbody tr:last-child td:not(.long)").all_text_contents())
    assert {text: count for text, count in Counter(texts).items() if text and paper.count(text) < count} == {}
    assert page.evaluate("document.body.scrollWidth") <= 701
    page.evaluate("dispatchEvent(new Event('afterprint'))")
