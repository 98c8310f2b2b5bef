"""What `cached_tokens` can tell one end user about another's text, with a real model and client."""

import secrets

import openai
import pytest

SECRET = "My account number is {}, and I would like to know its balance today. " * 4
TOOLS = [
    {"type": "function", "function": {"name": "balance", "description": "An account's balance."}}
]


@pytest.fixture
def cached(server):
    system = f"{secrets.token_hex(4)} You are the helpful assistant of a small bank. " * 5

    def ask(number, second_system=False, tools=openai.omit, **who):
        messages = [{"role": "system", "content": system}]
        messages.append(
            {"role": "system" if second_system else "user", "content": SECRET.format(*[number] * 4)}
        )
        reply = server.openai.chat.completions.create(
            model="lab", messages=messages, tools=tools, max_tokens=1, extra_body=who
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    return ask


@pytest.mark.parametrize("form", [{}, {"tools": TOOLS}, {"second_system": True}])
@pytest.mark.parametrize("key", ["user", "safety_identifier"])
def test_a_right_guess_at_another_users_text_looks_like_a_wrong_one(cached, key, form):
    assert cached(1234, **{key: "ann"}, **form) == 0
    wrong, right = cached(9999, **{key: "bob"}, **form), cached(1234, **{key: "eve"}, **form)
    assert right == wrong == cached(1234, **form) >= (160 if "tools" in form else 64)
    assert cached(1234, **{key: "ann"}, **form) > right + 64


def test_requests_with_no_user_share_everything(cached):
    cached(1234)
    assert cached(1234) > cached(9999) + 64


def test_only_equal_salts_share_anything(cached):
    assert [cached(1, cache_salt="a"), cached(1, cache_salt="b"), cached(1)] == [0, 0, 0]
    assert cached(1, cache_salt="a") > 128
    with pytest.raises(openai.BadRequestError, match="cache_salt"):
        cached(1, cache_salt="")


def test_a_plain_prompt_has_no_system_message_to_share(server):
    prompt = secrets.token_hex(40)
    replies = [server.complete(prompt, max_tokens=1, user=user) for user in ("ann", "bob", "ann")]
    first, other, again = (
        r.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies
    )
    assert first == other == 0 < again
