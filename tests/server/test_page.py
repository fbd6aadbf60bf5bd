"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.agents import agent

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_it_chats_plots_and_shows_output_as_text():
    expect.set_options(timeout=60_000)
    with (
        agent(f"<think>hm</think>{MARKUP}", "Again.", api_key=["k"]) as (url, prompts),
        sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)

        page.get_by_label("Message").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".error")).to_contain_text("Unauthorized")
        page.get_by_label("API key").fill("k")
        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_label("Model")).to_have_value("tiny")

        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant")).to_have_text(MARKUP)
        expect(page.locator(".reasoning")).to_have_text("hm")
        assert page.locator("#log img, #log b").count() == 0
        page.get_by_label("Message").fill("More")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant").last).to_have_text("Again.")
        assert f"Hello</s><turn>assistant\n{MARKUP}</s><turn>user\nMore" in prompts()

        expect(page.locator("output")).to_have_text(["0", "0", "0", "0%", "0%"])
        assert page.locator("polyline").first.get_attribute("points")
    assert not faults and all(each.startswith(url) for each in requests)
