import contextlib
import json
import shutil

import pytest
import tokenizers

from tests.serving import InProcess

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ opening }}"
)


@pytest.fixture(scope="package")
def tool_model(tiny_model, tmp_path_factory):
    """A tiny model with tools in its template. As in Qwen, the opening tag is one token: 259."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("tools") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = TOOL_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="package")
def tiny(tool_model):
    """A server of that model. Its weights are random, so only a grammar makes it talk sense."""
    with contextlib.closing(InProcess(tool_model, threads=1, quantization="none")) as served:
        yield served


@pytest.fixture(scope="package")
def thinker(tool_model, tmp_path_factory):
    """A server whose template opens a thought whatever it is asked. Token 261 closes it."""
    folder = shutil.copytree(tool_model, tmp_path_factory.mktemp("thinks") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    thought = (
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    )
    template = TOOL_TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}")
    (folder / "chat_template.jinja").write_text(template + "<think>\n\n")
    with contextlib.closing(InProcess(folder, threads=1, quantization="none")) as served:
        yield served


@pytest.fixture(scope="package")
def favour(tiny):
    """A `logit_bias` towards some characters."""
    encode = tiny.engine.model.tokenizer.encode
    return lambda characters, bias: {str(token): bias for token in encode(characters)}
