"""The same request, as each route that uses the engine spells it."""

import json

ROUTES = ("completions", "chat", "responses", "messages", "ollama", "tgi", "decision")
STREAMING = ROUTES[:-1]


def spelled(route, prompt, stream=False, **options):
    """A path and a greedy body. `options` are OpenAI's, and other routes take those they have."""
    if route == "decision":
        body = {"model": "lab", "state": prompt, "questions": {"q": {"type": "noul"}}}
        return "/v1/systemone", body
    if route == "tgi":
        parameters = {"max_new_tokens": options.get("max_tokens", 16), "details": True}
        path = "/generate_stream" if stream else "/generate"
        return path, {"inputs": prompt, "parameters": parameters}
    if route == "ollama":
        greedy = {"temperature": 0, "num_predict": options.get("max_tokens", 16)}
        messages = [{"role": "user", "content": prompt}]
        return "/api/chat", {"messages": messages, "stream": stream, "options": greedy}
    options = {"temperature": 0, "max_tokens": 16, "stream": stream, **options}
    if route == "responses":
        options["max_output_tokens"] = options.pop("max_tokens")
        return "/v1/responses", {"input": prompt, **options}
    if route in ("chat", "messages"):
        path = "/v1/chat/completions" if route == "chat" else "/v1/messages"
        return path, {"messages": [{"role": "user", "content": prompt}], **options}
    return "/v1/completions", {"prompt": prompt, **options}


def error_message(route, text):
    """From a reply or a stream's last event, which must have the route's own error shape."""
    last = text.removesuffix("data: [DONE]\n\n").strip().split("\n\n")[-1]
    document = json.loads(last.split("\n")[-1].removeprefix("data: "))
    if route == "messages":
        assert document["type"] == "error"
    document = document.get("response", document)
    if route == "decision":
        detail = document["detail"]
        return detail if isinstance(detail, str) else detail[0]["msg"]
    if route == "ollama":
        assert document.keys() == {"error"}
        return document["error"]
    if route == "tgi":
        assert document.keys() == {"error", "error_type"}
        return document["error"]
    return document["error"]["message"]
