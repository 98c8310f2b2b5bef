"""A real server whose model writes what a test dictates, in Qwen3's manner. It is a plugin."""

import contextlib
import json
import shutil

import pytest
import tokenizers

from tests.serving import InProcess

TEMPLATE = (
    "{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


class Dictated(InProcess):
    """Its sampler's picks are replaced. Grammars, parsing and the cache are the real ones."""

    def __init__(self, folder):
        super().__init__(folder, threads=1, quantization="none")
        self._tokenizer, self._tokens, self.prompt = self.engine.model.tokenizer, [], ""
        run = self.gate.run

        def dictated(step):
            result = run(step)
            for row in (row for row in step.rows if row.readout):
                self.prompt = self._tokenizer.decode(row.tokens[: row.prompt_tokens])
                position = row.start + row.count - row.prompt_tokens
                result.tokens[row.sequence_id] = [self._tokens[position]]
            return result

        self.gate.run = dictated

    def will_say(self, text="", thought=None, calls=()):
        written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
        lines = [text] * bool(text) + [f"<tool_call>\n{call}\n</tool_call>" for call in written]
        opening = f"<think>\n{thought}\n</think>\n\n" if thought else ""
        self._tokens = self._tokenizer.encode(opening + "\n".join(lines) + "<|im_end|>")


@pytest.fixture(scope="module")
def stage(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("agents") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = TOOLS + TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with contextlib.closing(Dictated(folder)) as server:
        yield server
