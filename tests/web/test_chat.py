"""The page's chat in a real browser, with a real server whose answers the tests dictate."""

import re

import pytest
from playwright.sync_api import expect

from tests.serving import wait_until

HOSTILE = """<img src=x onerror=alert(1)> <script>alert(1)</script> <style>*{color:red}</style>

![a](https://example.invalid/a.png) ![b](data:image/png;base64,AAAA) [c](javascript:alert(1))
[d](JaVa&#115;cript:alert(1)) [e](/v1/models) <vbscript:x> [f](https://example.invalid/"onclick=x)

```"><img src=x>
</code><img src=x>
```
```html
<img src=x onerror=alert(1)>
```"""


@pytest.fixture
def page(visit, stage):
    yield visit(stage.url, allowed="404", permissions=["clipboard-read", "clipboard-write"])
    stage.gate.allow()


def send(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".message.assistant").last


def test_a_conversation_with_lines_a_system_prompt_thoughts_and_code(page, stage):
    stage.will_say("**Yes**:\n\n1. one\n2. two\n\n```python\nreturn 1 < 2\n```", "Let me see.")
    page.get_by_text("System prompt").click()
    page.get_by_role("textbox", name="System prompt").fill("Be brief.")
    page.get_by_role("textbox", name="Message").press("Enter")
    expect(page.locator(".message")).to_have_count(0)
    for key in "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    reply = page.locator(".message.assistant")
    expect(reply.locator(".time-bar")).to_contain_text("Decode")
    assert "system\nBe brief." in stage.prompt and "user\na\nb" in stage.prompt
    expect(reply.locator("strong")).to_have_text("Yes")
    expect(reply.locator("ol li")).to_have_text(["one", "two"])
    expect(reply.locator("pre .hljs-keyword")).to_have_text("return")
    reply.get_by_role("button", name="Copy").click()
    expect(reply.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "return 1 < 2\n"
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Thoughts").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()

    stage.will_say("Again.")
    expect(send(page, "And?")).to_contain_text("first token in")
    assert "assistant\n**Yes**:" in stage.prompt  # as it was written, not as it was drawn


def test_the_models_text_never_becomes_active(page, stage):
    stage.will_say(HOSTILE)
    reply = send(page, "<b>Go</b>")
    expect(reply).to_contain_text("first token in")
    expect(reply).to_contain_text("<script>alert(1)</script>")
    expect(page.locator(".message.user")).to_have_text("<b>Go</b>")
    made = reply.locator("> .markdown *").evaluate_all(
        "all => all.flatMap(e => [e.localName, ...e.getAttributeNames()])"
    )
    plain = {"p", "br", "pre", "code", "span", "class", "button", "type"}
    assert set(made) - plain == {"a", "href", "target", "rel", "title"}
    for link in reply.locator("a").all():
        assert link.get_attribute("href").startswith("https://example.invalid/")


def test_only_the_context_cuts_a_reply_and_it_says_so(page, stage):
    context = stage.engine.max_model_len
    stage.will_say("word " * context)
    reply = send(page, "x" * (context - 600))
    expect(reply).to_contain_text("Cut short")
    last = stage.http.get("/run").json()["requests"][-1]
    assert last["prompt_tokens"] + last["output_tokens"] == context and last["output_tokens"] > 512


def test_scrolling_up_while_it_streams_and_stopping(page, stage):
    stage.will_say("".join(f"{number}\n" for number in range(100, 200)))
    stage.gate.allow(200)
    reply, log = send(page, "Count"), page.get_by_role("log")
    expect(reply).to_contain_text("145")
    assert log.evaluate("e => e.scrollTop > 0 && e.scrollHeight - e.scrollTop - e.clientHeight < 2")
    log.evaluate("e => e.scrollTop = 0")
    wait_until(lambda: stage.gate.waiting)
    stage.gate.allow(100)
    expect(reply).to_contain_text("170")
    assert log.evaluate("e => e.scrollTop") == 0

    page.get_by_role("button", name="Stop").click()
    expect(reply).to_contain_text("Stopped.")
    wait_until(lambda: not stage.awaited)
    stage.gate.allow()
    expect(reply.locator(".time-bar")).to_contain_text("Decode")
    name = reply.get_by_role("button").inner_text()
    row = page.get_by_role("region", name="Latest requests").get_by_role("row", name=name)
    expect(row).to_contain_text(re.compile(r"Client left\d+(29|30)\d"))
    stage.will_say("Done.")
    expect(send(page, "Enough")).to_contain_text("first token in")
    assert "169\n170" in stage.prompt  # what it had said stays in the conversation


def test_a_reply_that_has_not_begun_says_why(serve, tiny_model, visit):
    server = serve(tiny_model(), max_num_seqs=1)
    page = visit(server.url, allowed="404")
    server.gate.hold()
    with server.send([3, 4], max_tokens=50, ignore_eos=True):
        server.gate.wait_until_held()
        reply = send(page, "Hello")
        wait_until(lambda: server.awaited == 2)
        server.gate.allow(3)
        expect(reply).to_contain_text(re.compile("still waiting, .* the only seat is taken"))
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("textbox", name="Message")).to_have_value("Hello")


def test_a_timing_bar_adds_up_with_loading_other_models_and_drafts(page):
    def parts(**more):
        timing = {"queue_ms": 900, "prefill_ms": 20, "decode_ms": 30, "paused_ms": 500}
        draw = """async (timing) => {
          const bar = (await import("paceline/gauges.js")).timingBar(timing);
          return [...bar.querySelectorAll("li")].map((each) => each.textContent).join(", ");
        }"""
        return page.evaluate(draw, timing | {"other_ms": 1, "load_ms": 0} | more)

    work = "Prefill 20.0 ms, Decode 30.0 ms, Other 1.00 ms"
    assert parts(other_models_ms=0) == f"Queue 900 ms, Paused 500 ms, {work}"
    assert parts(load_ms=700, other_models_ms=400, drafted_tokens=9, accepted_tokens=4) == (
        f"Loading 700 ms, Other models 400 ms, Queue and pauses 300 ms, {work}, "
        "Drafts accepted 4 of 9"
    )
