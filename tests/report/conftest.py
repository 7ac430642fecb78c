import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser):
    """Nothing leaves this machine: a request for anything else is noted and dropped."""
    page = browser.new_page(has_touch=True)
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("dialog", lambda dialog: (page.problems.append(dialog.message), dialog.dismiss()))
    page.route(
        lambda url: not url.startswith(("http://127.0.0.1:", "file:")),
        lambda route: (page.problems.append(route.request.url), route.abort()),
    )
    yield page
    page.close()
