import os

import pytest
from playwright.sync_api import expect

from tests.dashboard.driving import CHROMIUM, running_browser

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def has_chromium():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("These tests need chromium on PATH.")


@pytest.fixture(scope="module")
def browser(request, has_chromium):
    with running_browser(getattr(request, "param", "chromium")) as running:
        yield running


@pytest.fixture
def page(browser):
    """A page on which a script error or a request to another machine fails the test."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:"))] == []


@pytest.fixture
def show(page, tmp_path):
    """Opens a report's saved page."""

    def show(report, name="report"):
        path = tmp_path / f"{name}.html"
        report.save_html(path)
        page.goto(path.as_uri())
        expect(page.locator("#classes table")).to_be_visible()
        expect(page.locator(".problem")).to_have_count(0)

    return show
