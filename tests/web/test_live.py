"""The page of a running server, in a real browser."""

import re

from playwright.sync_api import expect

from tests.serving import wait_until


def test_a_chat_with_the_real_model_appears_among_the_steps(visit, server):
    page = visit(server.url)
    expect(page).to_have_url(f"{server.url}/ui")
    page.get_by_role("textbox", name="Message").fill("In one word, the capital of <b>France</b>?")
    with page.expect_request("**/v1/chat/completions"):
        page.keyboard.press("Enter")
    reply = page.locator(".message.assistant")
    expect(reply).to_contain_text(re.compile(r"first token in [\d.]+ m?s, \d+ tokens? in"))
    expect(page.locator(".message.user")).to_contain_text("<b>France</b>")

    name = reply.get_by_role("button").inner_text()
    request_id = reply.get_by_role("button").get_attribute("title")
    latest = page.get_by_role("region", name="Latest requests")
    expect(latest.get_by_role("row", name=name)).to_contain_text("Finished")
    page.get_by_role("region", name="Recent steps").get_by_role("button", name=name).click()
    story = server.http.get(f"/requests/{request_id}").json()["story"]
    expect(page.get_by_role("dialog")).to_contain_text(story)
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Replay").click()
    expect(page.locator(".player .badge")).to_have_text("Measured live")
    page.get_by_role("slider", name="Step").press("End")
    expect(page.locator(".batch")).to_contain_text(name)


def test_the_key_is_asked_for_and_a_burst_fills_the_seats(visit, serve, tiny_model):
    server = serve(tiny_model(), api_key="Sésame", max_num_seqs=4, kv_cache_tokens=8000)
    page = visit(server.url, allowed="401")
    for key, said in ("wrong", "needs its key"), ("Sésame", "not this server's key"):
        expect(page.get_by_role("dialog")).to_contain_text(said)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.get_by_role("group", name="KV cache")).to_contain_text("0 of 8,000 used")

    server.gate.hold()
    page.get_by_role("button", name="Send a burst").click()
    wait_until(lambda: server.engine.open_requests == 12)  # more than a browser could send at once
    server.gate.allow(5)
    expect(page.get_by_role("group", name="Seats")).to_contain_text("4 of 4 taken")
    expect(page.get_by_role("group", name="Queue")).to_contain_text("8every seat is taken")
    server.gate.allow()
    expect(page.get_by_role("row", name="Finished")).to_have_count(12)
    expect(page.get_by_role("group", name="Seats")).to_contain_text("0 of 4 taken")

    page.get_by_role("link", name="What if").click()
    expect(page.get_by_role("group", name="Run at once").locator("b")).to_have_text("8")


def test_refusals_and_a_lost_server_are_said(visit, serve, tiny_model):
    server = serve(tiny_model(), max_model_len=32)
    page = visit(server.url, allowed="Failed to load resource")
    page.get_by_role("textbox", name="Message").fill("far too long " * 10)
    page.keyboard.press("Enter")
    expect(page.locator(".message.assistant .bad")).to_contain_text("32")
    expect(page.get_by_role("textbox", name="Message")).to_have_value(re.compile("far too long"))
    page.get_by_role("button", name="Send a burst").click()
    expect(page.get_by_role("region", name="Recent steps")).to_contain_text("of 12 failed: ")
    server.close()
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_a_request_that_found_the_queue_full_is_listed(visit, serve, tiny_model):
    server = serve(tiny_model(), max_concurrent_requests=1)
    server.gate.hold()
    with server.send([1, 2], max_tokens=1):
        server.gate.wait_until_held()
        assert server.complete([3, 4]).status_code == 429
        server.gate.allow()
        wait_until(lambda: not server.awaited)
    page = visit(server.url)
    page.get_by_role("region", name="Latest requests").get_by_title("refused-1").click()
    expect(page.get_by_role("dialog")).to_contain_text("Queue full")
    expect(page.locator(".diagnosis")).to_contain_text("50% of requests found the queue full")
