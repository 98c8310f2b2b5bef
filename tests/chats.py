"""A conversation's tokens from the tokenizer alone, with no engine."""


def encode_chat(tokenizer, messages, tools=None, variables=None, budget=None):
    rendered = tokenizer.render_chat(messages, tools, variables or {}, budget)
    return tokenizer.encode_rendered(rendered)
