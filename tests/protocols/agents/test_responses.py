"""`/v1/responses`, through OpenAI's client and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from paceline.protocols.responses import store
from paceline.server.http import responses

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]


@pytest.fixture(params=["whole", "streamed"])
def create(request, stage, named_events):
    """Gives the response, once all that was sent has been checked against the SDK's types."""

    def whole(**body):
        raw = stage.openai.responses.with_raw_response.create(model="any", **body)
        assert raw.headers["x-request-id"] == Response.model_validate_json(raw.text).id
        return raw.parse()

    def streamed(**body):
        raw = stage.openai.responses.with_raw_response.create(model="any", stream=True, **body)
        events = list(map(EVENT.validate_python, named_events(raw.http_response.read().decode())))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[0].type == "response.created"
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == response.output
        for item in done:
            own = [e for e in events if getattr(e, "item_id", None) == item.id]
            assert "".join(e.delta for e in own if e.type.endswith(".delta")) == said_in(item)
        return response

    return {"whole": whole, "streamed": streamed}[request.param]


def said_in(item):
    if item.type in ("message", "reasoning"):
        return (item.content or item.summary)[0].text
    return {"function_call": lambda: item.arguments, "custom_tool_call": lambda: item.input}.get(
        item.type, str
    )()


def ask(stage, **body):
    return stage.openai.responses.create(model="any", **{"input": "Hi"} | body)


def refusal(stage, **body):
    reply = stage.http.post("/v1/responses", json={"input": "Hi"} | body)
    assert reply.status_code in (400, 404)
    return reply.json()["error"]


@pytest.mark.parametrize("history", ["items", "previous", "references"])
def test_a_tool_round_trip(stage, create, history):
    stage.will_say("Let me look.", "Two cities.", CALLS)
    asked = [{"role": "user", "content": "Oslo and Lima?"}]
    first = create(input=asked, instructions="Be brief.", tools=[WEATHER])
    thought, words, *calls = first.output
    assert (said_in(thought), said_in(words)) == ("Two cities.", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert first.status == "completed" and first.timing["total_ms"] > 0
    assert 11 <= first.usage.output_tokens_details.reasoning_tokens < 20

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"{n} degrees"}
        for n, call in enumerate(calls)
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    again = {
        "items": {"input": [*asked, *first.output, *results]},
        "previous": {"input": results, "previous_response_id": first.id},
        "references": {"input": [*asked, *references, *results]},
    }[history]
    stage.will_say("Cold.")
    second = create(**again, instructions="Be brief.", tools=[WEATHER])
    assert second.output_text == "Cold."
    assert (
        stage.prompt.index('Lima"}}')
        < stage.prompt.index("0 degrees")
        < stage.prompt.index("1 deg")
    )
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 17


class City(pydantic.BaseModel):
    name: str


def test_the_sdks_helpers_parse_a_structured_answer_after_a_thought(stage):
    stage.will_say('{"name": "Oslo"}', "Norway.")
    asking = {"model": "any", "input": "A city?", "text_format": City}
    assert stage.openai.responses.parse(**asking).output_parsed == City(name="Oslo")
    with stage.openai.responses.stream(**asking) as stream:
        assert stream.get_final_response().output_parsed == City(name="Oslo")
    stage.will_say('{"title": "Oslo"}')
    with pytest.raises(openai.BadRequestError, match=r"text\.format"):
        stage.openai.responses.parse(**asking)


def test_an_answer_that_is_cut_or_empty_says_so(stage, create):
    stage.will_say(calls=CALLS)
    cut = create(input="Hi", tools=[WEATHER], max_output_tokens=44)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["incomplete"]
    stage.will_say("")
    assert [said_in(item) for item in create(input="Hi").output] == [""]


def test_a_thought_comes_back_from_any_of_its_three_places(stage, create):
    stage.will_say("Yes.", "Quite sure.")
    sealing = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    thought = create(input="Hi", store=False, **sealing).output[0]
    assert (thought.content, thought.summary[0].text) == (None, "Quite sure.")
    for kept, shown in (
        ({"encrypted_content": thought.encrypted_content, "content": None}, True),
        ({"summary": [{"type": "summary_text", "text": "Quite sure."}]}, True),
        ({"encrypted_content": "gAAAAABanother-servers"}, False),
    ):
        turn = [
            {"type": "reasoning", "id": "rs_1", **kept},
            {"role": "assistant", "content": "Yes."},
        ]
        ask(
            stage,
            input=[{"role": "user", "content": "Hi"}, *turn, {"role": "user", "content": "?"}],
        )
        assert ("Quite sure." in stage.prompt) == shown


def test_an_effort_of_none_switches_thinking_off(stage):
    stage.will_say("Yes.")
    ask(stage, reasoning={"effort": "none"})
    assert stage.prompt.endswith("</think>\n\n")


def test_logprobs_are_those_of_the_answer(stage, create):
    stage.will_say("Yes", "Hm.")
    part = create(input="Hi", top_logprobs=2).output[1].content[0]
    assert "Yes" in (tokens := "".join(each.token for each in part.logprobs))
    assert "Hm" not in tokens and len(part.logprobs[0].top_logprobs) == 2


def test_custom_and_namespaced_tools_are_called_and_hosted_ones_passed_over(stage, create):
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.+/'}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": patch},
        {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [WEATHER]},
    ]
    stage.will_say(calls=[("patch", {"input": '+a "b"\n'}), ("sky__weather", {"city": "Oslo"})])
    first = create(input="Hi", tools=tools)
    custom, named = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+a "b"\n')
    assert (named.namespace, named.name) == ("sky", "weather")
    assert "web_search" not in stage.prompt
    assert "start: " in stage.prompt and "Outdoors." in stage.prompt
    rest = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched"},
        {
            "type": "function_call_output",
            "call_id": named.call_id,
            "output": [{"type": "input_text", "text": "Rain"}],
        },
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "developer", "content": "Now stop."},
    ]
    stage.will_say("Done.")
    second = create(input=rest, tools=tools, previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 17
    assert all(text in stage.prompt for text in ("Patched", "Rain", "Now stop."))


def test_a_clients_tool_search_loads_deferred_tools(stage, create):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    tools = [search, WEATHER | {"defer_loading": True}]
    stage.will_say(calls=[("tool_search", {"city": "any"})])
    first = create(input="Hi", tools=tools)
    (call,) = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"city": "any"})
    assert "weather" not in stage.prompt
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": tools[1:]}
    stage.will_say(calls=CALLS[:1])
    assert (
        create(input=[found], tools=tools, previous_response_id=first.id).output[0].name
        == "weather"
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "weather"}],
        },
    ],
)
def test_tool_choice_holds_the_model_to_a_tool(stage, create, choice):
    asking = {"input": "Hi", "tools": [WEATHER, WEATHER | {"name": "time"}], "tool_choice": choice}
    stage.will_say(calls=CALLS[:1])
    assert create(**asking).tool_choice.type == choice["type"]
    stage.will_say(calls=[("time", {"city": "Oslo"})])
    assert "cannot be enforced" in refusal(stage, **asking)["message"]  # the dictation broke it


def test_instructions_are_not_carried_over(stage):
    stage.will_say("Yes.")
    ask(stage, input="Again", previous_response_id=ask(stage, instructions="Rhyme.").id)
    assert "Rhyme" not in stage.prompt and "Hi" in stage.prompt


def test_a_stored_response_is_only_for_its_own_key_and_can_be_deleted(stage):
    stage.will_say("Yes.")
    mine, other = ask(stage), stage.openai.with_options(api_key="another").responses
    assert stage.openai.responses.retrieve(mine.id) == mine
    referring = [{"id": mine.output[0].id}]
    for attempt in (other.retrieve, other.delete, lambda _: other.create(input=referring)):
        with pytest.raises(openai.NotFoundError):
            attempt(mine.id)
    with pytest.raises(openai.BadRequestError) as refused:
        other.create(input="Hi", previous_response_id=mine.id)
    assert refused.value.code == "previous_response_not_found"
    assert refusal(stage, previous_response_id=mine.id)["param"] == "previous_response_id"  # no key

    later = ask(stage, previous_response_id=mine.id)
    stage.openai.responses.delete(mine.id)
    for gone in (mine, ask(stage, store=False)):
        with pytest.raises(openai.NotFoundError):
            stage.openai.responses.retrieve(gone.id)
    ask(stage, previous_response_id=later.id)
    assert stage.prompt.count("Hi") == 3


def test_the_store_forgets_what_was_used_longest_ago(stage, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 35_000)
    stage.will_say("Yes.")
    heavy = {"tools": [{"type": "web_search", "padding": "x" * 8000}]}
    first, second, third = (ask(stage, **heavy) for _ in range(3))
    stage.openai.responses.retrieve(first.id)
    ask(stage, **heavy)
    with pytest.raises(openai.BadRequestError, match="send the whole conversation"):
        ask(stage, previous_response_id=second.id)
    assert [stage.openai.responses.retrieve(each.id) for each in (first, third)] == [first, third]
    monkeypatch.setattr(store, "MAX_RECALLED_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match="stored items"):
        ask(stage, input=[{"id": first.output[0].id}] * 50)


def test_a_full_context_is_refused_unless_it_may_be_truncated(stage):
    said = [
        {"role": role, "content": f"<{n}>" * 30}
        for n in range(20)
        for role in ("assistant", "user")
    ]
    error = refusal(stage, input=said)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    stage.will_say("Yes.")
    reply = ask(stage, input=said, instructions="Stay.", truncation="auto")
    assert 1000 < reply.usage.input_tokens <= 2048 * 0.75
    assert "Stay." in stage.prompt and "<19>" in stage.prompt and "<0>" not in stage.prompt


def test_input_tokens_are_counted_as_a_response_counts_them(stage):
    stage.will_say("Yes.")
    asking = {"input": "Hi", "tools": [WEATHER], "previous_response_id": ask(stage).id}
    counted = stage.openai.responses.input_tokens.count(**asking).input_tokens
    assert counted == ask(stage, **asking).usage.input_tokens


def test_users_share_the_instructions_and_salts_nothing(stage):
    def cached(**who):
        reply = ask(stage, instructions="i" * 100, input="u" * 100, extra_body=who)
        return reply.usage.input_tokens_details.cached_tokens

    stage.will_say("")
    assert [cached(user="ann"), cached(user="bob"), cached(cache_salt="a")] == [0, 112, 0]
    assert cached(safety_identifier="ann") > 200


def test_a_stream_that_waits_and_then_fails_is_still_valid(stage, named_events, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    stage.gate.hold()
    with stage.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply:
        pieces = reply.iter_text()
        early = next(pieces) + next(pieces)
        monkeypatch.setattr(stage.gate, "error", RuntimeError("broken"))
        stage.gate.allow()
        events = list(map(EVENT.validate_python, named_events(early + "".join(pieces))))
    created, *waiting, error, failed = (event.type for event in events)
    assert (created, error, failed) == ("response.created", "error", "response.failed")
    assert len(waiting) > 1 and set(waiting) == {"response.in_progress"}
    with pytest.raises(openai.APIError, match="step failed"):
        list(ask(stage, stream=True))


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": [IMAGE]}, "input.0.content.0"),
        ({"input": []}, "input"),
        ({"input": [5]}, "input.0"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input.0.role"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input.0"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"input": [{"id": "msg_unknown"}]}, "input.0"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format"),
    ],
    ids=range(14),
)
def test_what_would_give_a_wrong_answer_is_refused_by_name(stage, body, field):
    assert refusal(stage, **body)["param"] == field
