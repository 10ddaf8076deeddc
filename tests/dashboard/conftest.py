import os

import pytest

from tests.dashboard.driving import CHROMIUM, chromium


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("These tests need chromium on PATH.")
    with chromium() as running:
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
    assert [url for url in requests if not url.startswith(("http://127.0.0.1:", "file:", "data:"))] == []
