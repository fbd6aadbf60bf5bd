"""The page, in Chromium."""

import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.agents import agent
from tests.support.loading import load_generator
from tests.support.mcp_servers import harbour
from tests.support.models import byte_ids
from tests.support.puppet import call, in_order, puppet
from tests.support.scripted import scripted_generator
from tests.support.servers import free_port, offering, serving
from tests.support.vision import encoded, picture

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

HISTORY = Path(__file__).parents[1] / "fixtures/chat-history-v1.json"
PHONE = {"width": 390, "height": 720}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3))"
CODE = "if a < b:\n    print('**')"
MARKDOWN = f"""# Title
Some **bold and *nested* text**, `a * b`, 2 * 3 * 4, snake_case_name and ![a link](http://127.0.0.1:9/x).

3. three
   - inner
4. four

| a | b |
|---|---|
| 1 | `2` |

> quoted

```python
{CODE}
```
{MARKUP}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """It must raise no error, open no dialog, and ask nothing of another server."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, hosts = context.new_page(), [], set()
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        yield page
    assert not faults and len(hosts) == 1


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def answer(page):
    return page.locator(".assistant").last


@contextmanager
def held_server(text):
    """Its model says all but the end of a text, and then waits for the event."""
    generator, gate = scripted_generator([*byte_ids(text), 1]), threading.Event()
    backend, run = generator.engine.backend, generator.engine.backend.run
    backend.run = lambda batch: (len(backend.script) > 2 or gate.wait()) and run(batch)
    with serving(generator) as url:
        try:
            yield url, gate
        finally:
            gate.set()


def test_markdown_is_shown_code_is_copied_and_markup_stays_text(page):
    with agent(f"<think>hm <b></think>{MARKDOWN}") as (url, _):
        page.goto(url)
        say(page, MARKUP)
        expect(answer(page).locator("p").last).to_have_text(MARKUP)
        expect(page.locator(".user")).to_have_text(MARKUP)
        shown = {
            "h2": "Title",
            "strong em": "nested",
            "ol[start='3'] > li li": "inner",
            "td code": "2",
        }
        for selector, text in (
            shown | {"blockquote": "quoted", "a": "a link", "em": "nested"}
        ).items():
            expect(answer(page).locator(selector)).to_have_text(text)
        assert page.locator("#log :is(img, b, script)").count() == 0
        expect(button(page, "Send")).to_be_enabled()
        button(page, "Copy").click()
        expect(button(page, "Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == CODE

        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.locator(".reasoning")).to_be_visible()
        expect(page.locator(".reasoning")).to_have_text("hm <b>")
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_any_mixture_of_marks_is_drawn(page, url):
    page.goto(url)
    lost = page.evaluate(
        r"""async () => {
          const { markdown } = await import("./page/markdown.js");
          const marks = ["*", "**", "```", "  ", "- ", "1. ", "> ", "~~", ..."_`\n\n |#[]-\\"];
          let seed = 1;
          const next = () => (seed = seed * 48271 % 2147483647);
          const mixture = () => Array.from({ length: 14 }, () => marks[next() % marks.length]);
          const texts = Array.from({ length: 3000 }, () => mixture().join(""));
          return [...texts, ...marks.map((mark) => mark.repeat(5000))].filter((text) =>
            !markdown(text + "\n\nend").at(-1).textContent.includes("end"));
        }"""
    )
    assert lost == []


def test_settings_are_sent_and_history_survives_a_reload(page):
    with agent("One.", "Two.") as (url, prompts):
        page.goto(url)
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.25")
        say(page, "first")
        expect(answer(page)).to_have_text("One.")
        expect(button(page, "Send")).to_be_enabled()
        page.reload()
        with page.expect_request("**/completions") as sent:
            say(page, "second")
        expect(page.locator(".assistant")).to_have_text(["One.", "Two."])
        assert sent.value.post_data_json["temperature"] == 0.25
        assert (
            "Be brief.</s><turn>user\nfirst</s><turn>assistant\nOne.</s><turn>user\nsecond"
            in prompts()
        )
        button(page, "New chat").click()
        page.reload()
        expect(page.locator(".turn")).to_have_count(0)

        page.evaluate("text => localStorage.setItem('plancha.chat', text)", HISTORY.read_text())
        page.reload()
        expect(page.locator(".user")).to_have_text(["Hello", "And now?"])
        expect(page.get_by_label("System prompt")).to_have_value("Be kind.")


def test_the_picker_has_the_models_that_chat(page, tiny_model, tiny_embedder, deep_model):
    with offering(tiny_embedder, tiny_model, deep_model, "--max-model-len", 40) as (url, _):
        page.goto(url)
        expect(page.locator("option")).to_have_text([str(tiny_model), str(deep_model)])
        page.get_by_label("Model", exact=True).select_option(str(deep_model))
        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value(str(deep_model))
        with page.expect_request("**/completions") as sent:
            say(page, "hi")
        assert sent.value.post_data_json["model"] == str(deep_model)


def test_on_a_phone_the_chat_keeps_the_screen_and_the_answer_stays_in_sight(page):
    page.set_viewport_size(PHONE)
    with held_server("A line.\n\n" * 30 + "```\n" + "wide " * 40 + "\n```\nThe end..") as (
        url,
        gate,
    ):
        page.goto(url)
        say(page, "A question.\n" * 28)
        expect(page.get_by_text("The end.")).to_be_in_viewport(ratio=1)
        gate.set()
        for _ in range(3):
            say(page, "More")
        expect(page.locator(".user").last).to_be_in_viewport()
        assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [
            0,
            PHONE["width"],
        ]
        assert page.locator("#log").bounding_box()["height"] > 0.75 * PHONE["height"]
        expect(page.get_by_label("System prompt")).to_be_hidden()
        button(page, "Settings").click()
        expect(page.get_by_label("System prompt")).to_be_in_viewport()


def test_a_double_click_sends_once_and_stop_keeps_what_was_said(page):
    with held_server("So far..") as (url, gate):
        page.goto(url)
        page.get_by_label("Message").fill("hi")
        button(page, "Send").dblclick(delay=20)
        expect(answer(page)).to_have_text("So far.")
        button(page, "Stop").click()
        expect(page.locator("#log .note")).to_have_text("Stopped.")
        gate.set()
        with page.expect_request("**/completions") as sent:
            say(page, "go on")
        assert [each["content"] for each in sent.value.post_data_json["messages"]] == [
            "hi",
            "So far.",
            "go on",
        ]


def test_it_follows_a_server_that_stops_and_comes_back_with_a_key_and_another_model(page):
    port = free_port()
    with agent("One.", port=port) as (url, _):
        page.goto(url)
        expect(page.locator("output")).to_have_text(["0", "0", "0", "0%", "0%"])
    say(page, "first")
    expect(page.locator(".error")).to_contain_text("The server is not answering.")
    expect(page.locator("output")).to_have_text(["\N{EN DASH}"] * 5)
    assert not page.locator("polyline").first.get_attribute("points")

    with agent("Two.", port=port, api_key=["k"], source="other") as (_, prompts):
        expect(page.get_by_text("This server needs an API key.")).to_be_visible()
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("did not accept that key")).to_be_visible()
        page.get_by_label("API key").fill("k")
        button(page, "Use key").click()
        expect(page.get_by_label("Model", exact=True)).to_have_value("other")
        say(page, "second")
        expect(answer(page)).to_have_text("Two.")
        assert "first" in prompts()  # the turn that failed is on the screen, so it is sent
        assert page.locator(".user").all_inner_texts() == ["first", "second"]


def test_a_full_context_has_ways_forward(page, tiny_model):
    with serving(
        load_generator(tiny_model, max_model_len=60),
        override_generation_config={"max_new_tokens": 1},
    ) as url:
        page.goto(url)
        say(page, "a" * 99)
        expect(page.locator(".error")).to_contain_text("That message is too long")
        button(page, "Edit").click()
        expect(page.get_by_label("Message")).to_have_value("a" * 99)
        say(page, "b" * 36)
        say(page, "hi")
        expect(page.locator(".error")).to_contain_text("outgrown")
        button(page, "Forget the oldest and try again").click()
        expect(page.locator(".forgotten")).to_contain_text("b" * 36)
        expect(button(page, "Send")).to_be_enabled()
        expect(page.locator(".error")).to_have_count(0)


def test_an_attached_image_goes_with_its_message_and_is_kept(page, tiny_seer):
    generator = load_generator(tiny_seer, max_model_len=300)
    with serving(generator) as url:
        page.goto(url)
        files = {"a.png": encoded(picture()), "b.png": encoded(picture(seed=1)), "c.png": b"none"}
        page.locator("#files").set_input_files(
            [
                {"name": name, "mimeType": "image/png", "buffer": each}
                for name, each in files.items()
            ]
        )
        expect(page.locator("#attached")).to_contain_text("c.png is not an image")
        page.locator("#attached button").first.click()
        say(page, "What is it?")
        expect(answer(page)).not_to_be_empty()
        expect(button(page, "Send")).to_be_enabled()
        assert generator.engine.sight.encoded == 1
        page.reload()
        expect(page.locator(".turn img")).to_have_count(1)


def test_a_tool_runs_only_once_it_is_allowed(page, tmp_path):
    with harbour(tmp_path) as tools, puppet(mcp_servers_config=tools.file) as model:
        model.says(
            call("tide", port=MARKUP), "At five past two.", call("book", berth=3), "Very well."
        )
        page.goto(model.url)
        page.get_by_label("hasty").check()
        say(page, "When is high tide?")
        expect(page.locator(".call")).to_contain_text(MARKUP)
        page.reload()
        expect(button(page, "Allow")).to_be_visible()
        assert tools.names == []
        button(page, "Allow").click()
        expect(answer(page)).to_have_text("At five past two.")
        expect(page.locator(".call")).to_contain_text("is at 14:05")
        say(page, "Book a berth.")
        button(page, "Deny").click()
        expect(answer(page)).to_have_text("Very well.")
        assert tools.names == ["tide"] and in_order(
            model.prompt, "14:05", "Book a", "did not allow"
        )
