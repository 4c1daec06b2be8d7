"""The ofrenda in Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import TRACES, write

MARKUP = '</code></script><img src=x onerror="document.title=1"><script>document.title=1</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def visit(cli, monkeypatch):
    monkeypatch.delenv("TMPDIR")  # too long a path for Chromium's socket
    hostile = write([f"user:{MARKUP}", *[f"get({MARKUP})!{MARKUP}"] * 3])
    cli(TRACES, hostile, "--html", "page.html", "--testimony", "[step 1] I failed. I went home.")
    url, trouble = Path("page.html").resolve().as_uri(), []

    def opened(**options):
        page = browser.new_context(**options).new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url == url or trouble.append(request.url))
        page.goto(url)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield opened
        browser.close()
    assert not trouble


def test_filter_search_and_follow_a_citation_by_keyboard(visit):
    page = visit()
    runs = page.locator("article:visible")
    expect(runs).to_have_count(19)
    page.get_by_label("Cause", exact=True).select_option("retry loop")
    expect(runs).to_have_count(2)
    page.get_by_label("Search").fill("WAREHOUSE")
    expect(runs).to_have_count(1)
    expect(runs.locator("del").last).to_have_text("I went home.")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("li:target")).to_be_in_viewport()
    expect(page.locator("li:target b")).to_have_text("1")


def test_markup_in_a_trace_has_no_effect(visit):
    page = visit()
    assert page.title() == "Ofrenda: 19 of 21 runs died"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()


def test_it_reads_without_javascript(visit):
    page = visit(java_script_enabled=False)
    expect(page.locator("form")).to_be_hidden()
    page.locator("article summary").first.click()
    expect(page.locator("article li").first).to_be_visible()


def test_phone_width_reduced_motion_and_print(visit):
    page = visit(viewport={"width": 360, "height": 700}, reduced_motion="reduce")
    page.locator("article summary").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("document.getAnimations().length") == 0
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("color", "rgb(0, 0, 0)")
