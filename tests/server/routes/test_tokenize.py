import shutil

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from paceline.protocols.tokens import MAX_TEXT_BYTES

TEXTS = ["", "Hello, world", "<|im_start|>user\n naïve 😀 猫<|im_end|> and<|im_end|>on"]


@pytest.mark.parametrize("text", TEXTS)
def test_both_shapes_give_the_tokenizers_own_ids(server, smol, text):
    expected = Tokenizer.from_file(str(smol.folder / "tokenizer.json")).encode(text)
    spans = server.http.post("/tokenize", json={"inputs": text, "parameters": {}}).json()
    assert [span["id"] for span in spans] == expected.ids
    assert [span["text"] for span in spans] == [text[a:b] for a, b in expected.offsets]
    assert all(text.encode()[s["start"] : s["stop"]].decode() == s["text"] for s in spans)

    counted = server.http.post("/tokenize", json={"model": "any", "prompt": text}).json()
    assert counted == {"count": len(spans), "max_model_len": 8192, "tokens": expected.ids}
    assert server.http.post("/detokenize", json={"tokens": expected.ids}).json() == {"prompt": text}


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "now"}}]])
def test_a_conversation_is_counted_as_the_chat_route_counts_it(server, tools):
    body = {"messages": [{"role": "user", "content": "Hi <|im_end|>"}], "tools": tools}
    counted = server.http.post("/tokenize", json={**body, "return_token_strs": True}).json()
    usage = server.http.post("/v1/chat/completions", json={**body, "max_tokens": 1}).json()["usage"]
    assert counted["count"] == usage["prompt_tokens"]
    assert "".join(counted["token_strs"]).endswith("<|im_start|>assistant\n")


def test_the_start_token_can_be_left_out(serve, tiny_model, tmp_path):
    path = str(shutil.copytree(tiny_model(), tmp_path / "model") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    start = [("<|im_start|>", 1)]
    tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", special_tokens=start)
    tokenizer.save(path)
    http = serve(tmp_path / "model").http
    bare = http.post("/tokenize", json={"prompt": "ab", "add_special_tokens": False}).json()
    assert http.post("/tokenize", json={"prompt": "ab"}).json()["tokens"] == [1, *bare["tokens"]]
    spans = http.post("/tokenize", json={"inputs": "a<|im_start|>b"}).json()
    assert [span["text"] for span in spans] == ["", "a", "<|im_start|>", "b"]
    cut = {"truncate": 3, "max_new_tokens": 1, "decoder_input_details": True}
    for text in ("ab", "long ago, ab"):
        details = http.post("/generate", json={"inputs": text, "parameters": cut}).json()["details"]
        assert [token["id"] for token in details["prefill"]] == [1, *bare["tokens"]]
    assert http.post("/detokenize", json={"tokens": [319]}).json() == {"prompt": ""}  # an unused id


def test_a_text_longer_than_the_context_can_be_counted(server):
    assert (
        server.http.post("/tokenize", json={"prompt": " word" * 30_000}).json()["count"] == 30_000
    )


def test_errors_take_the_shape_of_the_request(server):
    too_long = "é" * (MAX_TEXT_BYTES // 2 + 1)
    for inputs in (5, too_long):
        reply = server.http.post("/tokenize", json={"inputs": inputs})
        assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    for path, body, field in (
        ("/tokenize", {"prompt": too_long}, "prompt"),
        ("/tokenize", {"messages": 5}, "messages"),
        ("/tokenize", {"content": "hi"}, None),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ):
        reply = server.http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_tokenizer_info_has_the_named_tokens_and_the_template(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["model_max_length"]) == ("<|im_end|>", 8192)
    assert "<|im_start|>" in info["chat_template"]
