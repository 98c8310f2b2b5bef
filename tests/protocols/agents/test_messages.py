"""`/v1/messages`, through Anthropic's client and against its types."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from paceline.server.http import responses

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
HI = [{"role": "user", "content": "Hi"}]
USUAL = {"model": "claude-any", "max_tokens": 300, "messages": HI}


@pytest.fixture(params=["whole", "streamed"])
def create(request, stage):
    """Gives the message, once all that was sent has been checked against the SDK's types."""
    messages = stage.anthropic.messages

    def whole(**body):
        raw = messages.with_raw_response.create(**USUAL | body)
        message = Message.model_validate(raw.http_response.json())
        assert raw.headers["request-id"] == message.id and message.timing["total_ms"] > 0
        return raw.parse()

    def streamed(**body):
        with messages.stream(**USUAL | body) as stream:
            raw = [e for e in stream if e.type.startswith(("message_", "content_block_"))]
            message = stream.get_final_message()
        kinds = [EVENT.validate_python(event.to_dict(warnings=False)).type for event in raw]
        assert (kinds[0], *kinds[-2:]) == ("message_start", "message_delta", "message_stop")
        assert kinds.count("content_block_stop") == len(message.content)
        return message

    return {"whole": whole, "streamed": streamed}[request.param]


def ask(stage, **body):
    return stage.anthropic.messages.create(**USUAL | body)


def refusal(stage, **body):
    reply = stage.http.post("/v1/messages", json=USUAL | body)
    error = ErrorResponse.model_validate_json(reply.text).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    return error.message


def total_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip(stage, create, display):
    asking = {"tools": [WEATHER], "system": "Be brief."}
    asking["thinking"] = {"type": "adaptive", "display": display}
    stage.will_say("Let me look.", "Two cities.", CALLS)
    first = create(**asking)
    thought, words, *calls = first.content
    assert thought.thinking == ("" if display == "omitted" else "Two cities.") and thought.signature
    assert (words.text, first.stop_reason) == ("Let me look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    assert 11 <= first.usage.output_tokens_details.thinking_tokens < 20

    results = [
        {"type": "text", "text": "Thanks."},
        {
            "type": "tool_result",
            "tool_use_id": calls[0].id,
            "content": [{"type": "text", "text": "Snow"}],
        },
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No city", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    stage.will_say("Cold.")
    second = create(**asking, messages=HI + turns)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    places = [
        stage.prompt.index(text) for text in ("Two cities.", "Snow", "Error: No city", "Thanks")
    ]
    assert places == sorted(places)
    assert second.usage.cache_read_input_tokens > total_tokens(first) - 17


def test_streamed_events_are_named_and_valid_as_they_are_sent(stage, named_events):
    stage.will_say("Let me look.", "Two cities.", CALLS)
    body = {
        "tools": [WEATHER],
        "thinking": {"type": "enabled", "budget_tokens": 99},
        "stream": True,
    }
    sent = named_events(stage.http.post("/v1/messages?beta=true", json=USUAL | body).text)
    events = [EVENT.validate_python(event) for event in sent if event["type"] != "ping"]
    opened = [event.content_block.type for event in events if event.type == "content_block_start"]
    assert opened == ["thinking", "text", "tool_use", "tool_use"]
    assert sent[-2]["timing"]["total_ms"] > 0


def test_thinking_is_off_unless_it_is_asked_for(stage):
    stage.will_say("Yes.")
    assert ask(stage).content[0].text == "Yes."
    assert stage.prompt.endswith("</think>\n\n")


def test_a_budget_closes_the_thought(serve, stage):
    server = serve(stage.engine.model.name, threads=1)  # undictated, so the grammar has its way
    begun = [*HI, {"role": "assistant", "content": "<think>\nSo"}]
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = ask(server, messages=begun, thinking=thinking, max_tokens=30, extra_body={"seed": 1})
    # Past the budget come the rest of a character, up to three bytes, and two closing tokens.
    assert 5 <= reply.usage.output_tokens_details.thinking_tokens <= 10 < reply.usage.output_tokens


def test_the_assistants_last_message_is_continued(stage, create):
    stage.will_say(" Oslo.")
    reply = create(messages=[*HI, {"role": "assistant", "content": "It is"}])
    assert stage.prompt.endswith("It is") and reply.content[0].text == " Oslo."


def test_each_ending_has_its_stop_reason(stage, create):
    stage.will_say("one, two" * 20)
    stopped = create(stop_sequences=["never", "tw"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "tw")
    assert stopped.content[0].text == "one, "
    assert create(max_tokens=3).stop_reason == "max_tokens"
    full = create(system="x" * 1990)
    assert (full.stop_reason, total_tokens(full)) == ("model_context_window_exceeded", 2048)
    warmed = create(max_tokens=0)
    assert (warmed.content, warmed.usage.output_tokens, warmed.stop_reason) == ([], 0, "max_tokens")
    stage.will_say(calls=CALLS)
    cut = create(tools=[WEATHER], max_tokens=46)
    assert (cut.stop_reason, cut.content[0].type) == ("max_tokens", "tool_use")


class City(pydantic.BaseModel):
    name: str


def test_the_sdk_parses_a_structured_answer(stage):
    stage.will_say('{"name": "Oslo"}')
    assert stage.anthropic.messages.parse(**USUAL, output_format=City).parsed_output.name == "Oslo"
    stage.will_say("Oslo")
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format"):
        stage.anthropic.messages.parse(**USUAL, output_format=City)


@pytest.mark.parametrize(
    ("choice", "barred"),
    [
        ({"type": "any"}, {"text": "No."}),
        ({"type": "tool", "name": "weather"}, {"calls": [("time", {"city": "Oslo"})]}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"calls": CALLS}),
    ],
)
def test_tool_choice_holds_the_model(stage, choice, barred):
    asking = {"tools": [WEATHER, WEATHER | {"name": "time"}], "tool_choice": choice}
    stage.will_say(calls=CALLS[:1])
    assert ask(stage, **asking).stop_reason == "tool_use"
    stage.will_say(**barred)
    assert "cannot be enforced" in refusal(stage, **asking)  # the dictation broke it


def test_a_changing_billing_line_does_not_defeat_the_cache(stage):
    def sent(mark):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={mark};"}
        return ask(stage, system=[billing, {"type": "text", "text": "Be an agent. " * 20}]).usage

    stage.will_say("Yes.")
    assert sent("a1").input_tokens > 250 and sent("b2").input_tokens <= 16
    assert "billing" not in stage.prompt


def test_users_share_only_the_system_prompt(stage):
    def cached(user):
        said = [{"role": "user", "content": "v" * 100}]
        reply = ask(stage, system="j" * 100, messages=said, metadata={"user_id": user})
        return reply.usage.cache_read_input_tokens

    stage.will_say("")
    assert [cached("ann"), cached("bob")] == [0, 112] and cached("ann") > 200


def test_an_agents_request_is_taken_as_it_comes(stage):
    def use(id, name):
        return {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": id, "name": name, "input": {}}],
        }

    def result(id, *content):
        return {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": id, "content": list(content) or None}
            ],
        }

    later = {"input_schema": CITY, "defer_loading": True}
    added = {"type": "tool_definition", "definition": {"name": "brought", "input_schema": CITY}}
    document = {"type": "document", "source": {"type": "text", "data": "Page one"}}
    body = {
        "tools": [
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "find", "input_schema": CITY},
            {"name": "loaded", **later},
            {"name": "waiting", **later},
        ],
        "messages": [
            {"role": "user", "content": [document]},
            {"role": "system", "content": "Only then.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
            use("toolu_1", "find"),
            result("toolu_1", {"type": "tool_reference", "tool_name": "loaded"}),
            use("toolu_2", "find"),
            result("toolu_2"),
            {
                "role": "system",
                "content": [
                    {"type": "text", "text": "Late rule."},
                    {"type": "tool_addition", "tool": added},
                ],
            },
        ],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "betas": ["claude-code-20250219"],
    }
    stage.will_say(calls=[("loaded", {"city": "Oslo"})])
    assert stage.anthropic.beta.messages.create(**USUAL | body).content[0].name == "loaded"
    assert all(text in stage.prompt for text in ("Page one", "Late rule.", "brought"))
    assert not any(text in stage.prompt for text in ("web_search", "waiting", "Only then."))


def test_tokens_are_counted_as_a_message_counts_them(stage):
    asking = {"model": "any", "messages": HI, "tools": [WEATHER], "system": "Be brief."}
    stage.will_say("")
    counted = stage.anthropic.messages.count_tokens(**asking).input_tokens
    assert counted == total_tokens(ask(stage, **asking)) - 1


def test_the_key_goes_in_either_header(serve, tiny_model):
    client = serve(tiny_model(), threads=1, api_key="Secret").anthropic
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.messages.create(**USUAL)
    assert ErrorResponse.model_validate(refused.value.body).error.type == "authentication_error"
    assert refused.value.request_id
    for key in ({"api_key": "Secret"}, {"auth_token": "Secret"}):
        assert client.with_options(**key).messages.create(**USUAL | {"max_tokens": 1}).content


def test_a_stream_that_waits_gets_pings_and_one_that_fails_an_error(
    stage, named_events, monkeypatch
):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    stage.gate.hold()
    with stage.http.stream("POST", "/v1/messages", json=USUAL | {"stream": True}) as reply:
        pieces = reply.iter_text()
        early = next(pieces) + next(pieces)
        monkeypatch.setattr(stage.gate, "error", RuntimeError("broken"))
        stage.gate.allow()
        start, *waiting, error = named_events(early + "".join(pieces))
    assert start["type"] == "message_start" and {event["type"] for event in waiting} == {"ping"}
    assert ErrorResponse.model_validate(error).error.type == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="step failed"):
        list(ask(stage, stream=True))


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (saying(IMAGE), "messages.0.content.0 is a block of type 'image'"),
        (saying({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "'image'"),
        (saying({"type": "document", "source": {"type": "url"}}), "a document of type 'url'"),
        (saying({"type": "text"}), "messages.0.content.0.text"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"thread": {"type": "continue"}}, "thread"),
        ({"system": "x" * 3000}, "prompt is too long: 3"),
    ],
    ids=range(11),
)
def test_what_would_give_a_wrong_answer_is_refused_by_name(stage, body, words):
    assert words in refusal(stage, **body)
