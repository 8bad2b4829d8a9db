"""A report in Chromium, offline, where any request or console error fails the test."""

import os
import shutil
from contextlib import contextmanager

import pytest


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


def click_through(page):
    """Draw every view, sort every table, and use every menu and slider."""
    draw_all(page)
    assert page.locator("figure.figure").count() == page.locator("figure.figure .cartesianlayer").count()
    page.evaluate("() => document.querySelectorAll('th:last-child button').forEach((button) => button.click())")
    for slider in page.locator("input[type=range]:visible").all():
        slider.fill("0")
    for menu in page.locator("figure.attention select:visible, #picker select:visible").all():
        menu.select_option(index=menu.locator("option").count() - 1)
    if page.locator("#picker").is_visible():
        page.locator("#inspector .account > *").first.wait_for()
