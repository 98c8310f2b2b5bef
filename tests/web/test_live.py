"""The page of a running server, in a real browser."""

import re
import signal

from playwright.sync_api import expect

from tests.serving import read_reply, wait_until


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
    expect(page.locator(".batch")).to_contain_text(name)  # it opens on the latest step
    last = page.get_by_role("slider", name="Step").input_value()
    for key, number in ("ArrowLeft", int(last) - 1), ("Home", 1), ("End", last):
        page.keyboard.press(key)
        expect(page.get_by_role("slider", name="Step")).to_have_value(str(number))
    assert page.evaluate("scrollY") == 0


def test_a_frozen_server_is_noticed(visit, server):
    page = visit(server.url)
    expect(page.get_by_role("group", name="Seats")).to_be_visible()
    page.clock.install()
    server.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: page.clock.run_for(1000) or page.locator(".alarm").inner_text())
        expect(page.get_by_role("alert")).to_contain_text("has not answered for")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_server_that_answers_but_cannot_serve_is_noticed(serve, tiny_model, visit):
    server = serve(tiny_model())
    page = visit(server.url)
    server.gate.error = RuntimeError("broken")
    for _ in range(3):
        server.complete([1, 2])
    expect(page.get_by_role("alert")).to_contain_text("not serving: the last 3 steps failed")
    server.gate.error = None
    server.complete([1], max_tokens=1)
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_role("row", name="Finished").get_by_role("button").click()
    expect(page.locator(".told")).to_contain_text("Its prompt of 1 token took")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Replay").click()
    expect(page.locator(".story")).to_contain_text("reads 1 prompt token,")


def test_the_key_is_asked_for_and_a_burst_fills_the_seats(serve, tiny_model, visit):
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
    expect(page.get_by_role("group", name="Queue")).to_contain_text("8all 4 seats are taken")
    server.gate.allow()
    expect(page.get_by_role("row", name="Finished")).to_have_count(12)
    expect(page.get_by_role("group", name="Seats")).to_contain_text("0 of 4 taken")

    page.get_by_role("link", name="What if").click()
    expect(page.get_by_role("group", name="Run at once").locator("b")).to_have_text("8")


def test_rows_hold_still_and_a_waiting_request_says_why_and_then_its_timing(
    serve, tiny_model, visit
):
    server = serve(tiny_model(), max_num_seqs=2, ttft="60s")
    page = visit(server.url, viewport={"width": 1280, "height": 1400})
    sent = []

    def send(tokens, answer, steps, **options):
        """Lets some steps run after the request has arrived."""
        prompt = [3 + len(sent)] * tokens
        sent.append(server.send(prompt, max_tokens=answer, ignore_eos=True, **options))
        wait_until(lambda: server.awaited == len(sent))
        server.gate.allow(steps)
        server.gate.wait_until_held()

    server.gate.hold()
    send(2, 400, 0)
    send(2, 9, 3)
    send(40, 2, 2, service_tier="flex")
    lanes, listed = (page.locator(f"{part} .name") for part in (".lanes", ".newest"))
    expect(listed).to_have_count(3)
    waiting = listed.first.inner_text()
    listed.first.hover()
    where = listed.first.bounding_box()
    page.mouse.down()
    send(2, 400, 2)
    expect(listed).to_have_count(4)
    assert (listed.first.inner_text(), listed.first.bounding_box()) == (waiting, where)
    page.mouse.up()
    story = page.get_by_role("dialog").locator(".told")
    expect(story).to_contain_text("because all 2 seats are taken")
    server.gate.allow(12)
    expect(lanes).to_have_count(4)
    passer = lanes.last.inner_text()
    expect(story).to_contain_text(f"1 request that came later passed it: {passer}")
    page.keyboard.press("Escape")

    names, last = lanes.all_inner_texts(), lanes.last
    last.hover()
    where = last.bounding_box()
    server.gate.allow(150)  # which takes the second request out of the picture
    expect(page.locator(".lanes .status").nth(1)).to_have_text("Ended")
    assert (lanes.all_inner_texts(), last.bounding_box()) == (names, where)
    page.locator(".lanes").get_by_role("button", name=waiting).click()
    expect(story).to_contain_text("still waiting")
    server.gate.allow()
    expect(page.get_by_role("dialog").locator(".time-bar")).to_contain_text("Queue")
    expect(story).to_contain_text("It finished after")
    for connection in sent:
        read_reply(connection)


def test_the_page_follows_a_restart(serve, tiny_model, visit):
    server = serve(tiny_model(), max_num_seqs=4)
    server.complete([1, 2], max_tokens=3, ignore_eos=True)
    live, replay = (visit(f"{server.url}/ui#{tab}", allowed="net::") for tab in ("live", "replay"))
    expect(live.locator(".title")).to_contain_text("policy deadline")
    expect(replay.locator(".panel h3")).to_have_text("Step 3 of 3")
    server.gate.allow(3)
    live.get_by_role("textbox", name="Message").fill("Hello")
    live.keyboard.press("Enter")
    server.gate.wait_until_held()
    server.close()
    expect(live.locator(".message.assistant .bad")).to_contain_text("server")
    live.get_by_role("button", name="Send a burst").click()
    for page in live, replay:
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    settings = {"policy": "static", "max_num_seqs": 3, "ttft": "7s"}
    again = serve(tiny_model(), port=server.port, **settings)
    expect(live.locator(".title")).to_contain_text("policy static")
    expect(live.get_by_role("group", name="Seats")).to_contain_text("0 of 3 taken")
    again.complete([1, 2], max_tokens=5, ignore_eos=True)
    expect(live.get_by_role("group", name="First token")).to_contain_text("7 s")
    expect(replay.locator(".panel h3")).to_have_text("Step 5 of 5")
    for page in live, replay:
        expect(page.locator("body")).not_to_contain_text("cannot be reached")


def test_refusals_count_wherever_they_came_from_and_fit_a_phone(serve, tiny_model, visit):
    server = serve(tiny_model(), max_concurrent_requests=4, max_model_len=200)
    page = visit(server.url, "Failed to load resource", viewport={"width": 390, "height": 800})
    page.get_by_role("textbox", name="Message").fill("far too long " * 20)
    page.keyboard.press("Enter")
    expect(page.locator(".message.assistant .bad")).to_contain_text("200")
    expect(page.get_by_role("textbox", name="Message")).to_have_value(re.compile("far too long"))

    server.gate.hold()
    page.get_by_role("button", name="Send a burst").click()
    expect(page.get_by_role("row", name="Queue full")).to_have_count(8)
    server.gate.allow()
    expect(page.get_by_role("region", name="Recent steps")).to_contain_text("8 of 12 failed")
    assert server.complete([3, 4]).status_code == 200
    expect(page.locator(".diagnosis")).to_contain_text("queue full")
    assert server.metrics()['refusals_total{status="429"}'] == 8
    assert server.http.get("/run").json()["summary"]["failures"] == {"queue_full": 8}

    expect(page.get_by_role("row", name="Finished")).to_have_count(5)
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
    assert page.locator("html, .newest .scroll, .newest td").evaluate_all(cut) == []
    page.get_by_role("region", name="Latest requests").get_by_title("refused-1").click()
    expect(page.get_by_role("dialog")).to_contain_text("Queue full")


def test_each_of_several_models_has_its_view_and_only_chat_models_chat(
    serve, tiny_model, tiny_encoder, visit
):
    models = {"vectors": tiny_encoder(), "ranks": tiny_encoder(task="rerank")}
    server = serve(models | {"one": tiny_model(), "two": tiny_model()}, max_model_len=100)
    page = visit(server.url, allowed="404")
    shown, partner = (page.get_by_role("combobox", name=n) for n in ("Model shown", "Chat with"))
    expect(page.locator("h1")).to_have_text("one")
    expect(partner.get_by_role("option")).to_have_text(["one", "two"])
    partner.select_option("two")
    expect(page.locator("h1")).to_have_text("two")

    for label, prefix in ("ranks (reranking)", "rera-"), ("vectors (embeddings)", "embd-"):
        shown.select_option(label)
        expect(page.locator("h1")).to_have_text(label.split()[0])
        page.get_by_role("button", name="Send a burst").click()
        expect(page.get_by_role("row", name=re.compile(f"{prefix}.*Finished"))).to_have_count(12)
        expect(page.get_by_role("button", name="Send a burst")).to_be_enabled()
    expect(page.get_by_role("group", name="KV cache")).to_have_count(0)
    expect(page.locator(".target b")).to_have_text(["Answer"])  # there are no gaps to judge
    expect(page.get_by_role("group", name="Prompt tokens a second")).to_be_visible()

    page.get_by_role("textbox", name="Message").fill("Hello")
    page.get_by_role("button", name="Send", exact=True).click()
    expect(page.locator(".message.assistant")).to_contain_text(
        re.compile("^two.*first token in", re.S)
    )
    assert len(server.http.get("/run?model=two").json()["requests"]) == 1
    page.get_by_role("link", name="Replay").click()
    expect(page.locator(".batch")).to_contain_text("embd-")


def test_a_server_that_only_embeds_has_no_chat(serve, tiny_encoder, visit):
    page = visit(serve(tiny_encoder()).url)
    expect(page.get_by_role("group", name="Seats")).to_be_visible()
    expect(page.get_by_role("region", name="Chat")).to_be_hidden()
