"""For each family: a small template in its manner, its markers, and a reply in its form."""

import json
from dataclasses import dataclass
from functools import cache

from paceline.engine.inputs.conversation import Conversation, Tool
from tests.engine.decoding.forms.stage import byte_vocabulary, staged

WEATHER = Tool(
    "weather",
    "The forecast.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How long.", "minimum": 1},
            "hours": {"type": "array", "description": "When.", "items": {"type": "string"}},
            "wind": {"type": "boolean", "description": "Whether."},
        },
        "required": ["city"],
    },
)
ASKING = Conversation(
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}],
    [WEATHER, Tool("time")],
)
CITY = '12 "Süd" {a}, <b>\n😀'
ARGUMENTS = {"city": CITY, "days": 2, "hours": ["9", "noon"], "wind": True}
CALLS = [("weather", ARGUMENTS), ("time", {})]
# It drafts a call in the commonest form, which must not be taken for one.
THOUGHT = 'Perhaps <tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>. No: a < b.'
WORDS = "Let me see, if a <b."

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_FIRST, _SECOND = (
    f'{{"name": "weather", "arguments": {_JSON}}}',
    '{"name": "time", "arguments": {}}',
)
_HERMES = f"{WORDS}\n<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"
_TAGS = (
    f"{WORDS}\n\n<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
    '<parameter=days>\n2\n</parameter>\n<parameter=hours>\n["9", "noon"]\n</parameter>\n'
    "<parameter=wind>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=time>\n</function>\n</tool_call>"
)
_PYTHON = (
    f"{WORDS}<|tool_call_start|>[weather(city={CITY!r}, days=2, hours=['9', \"noon\"], wind=True)"
    ", time()]<|tool_call_end|>"
)
_THINK = f"<think>\n{THOUGHT}\n</think>\n\n"
_CHATML = ("<|im_end|>", "<|im_start|>")
_QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>")
_MISTRAL = ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
_MISTRAL += ("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[ARGS]", "[CALL_ID]")
_GEMMA = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')


def template(turn="<|im_start|>{{ m.role }}\n%s<|im_end|>", said="", call="", tools="", start=None):
    """`said` renders a message's thought, and `call` each call `c`."""
    body = said + "{{ m.content }}{% for t in m.tool_calls %}{% set c = t.function %}" + call
    head = turn.replace("{{ m.role }}", "system") % (tools + "{{ tools | tojson }}")
    start = turn.partition("%s")[0].replace("{{ m.role }}", "assistant") + (start or "")
    turns = turn % (body + "{% endfor %}")
    return (
        f"{{% if tools %}}{head}{{% endif %}}{{% for m in messages %}}{turns}{{% endfor %}}{start}"
    )


_KEPT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_NINE = "{% if t.id | length != 9 %}{{ raise_exception('Nine!') }}{% endif %}"
_ONE = "{% if loop.index > 1 %}{{ raise_exception('One!') }}{% endif %}"
_INST = "[INST]{{ m.role }}[/INST]%s</s>"
_HERMES_CALL = (
    "{{ '\\n' if m.content or not loop.first }}<tool_call>\n{{ c | tojson }}\n</tool_call>"
)
_TAGS_CALL = (
    "{{ '\\n\\n' if loop.first and m.content else '\\n' if not loop.first }}"
    "<tool_call>\n<function={{ c.name }}>\n{% for k, x in c.arguments | items %}"
    "<parameter={{ k }}>\n{{ x | tojson if x is sequence and x is not string else x }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is sequence %}[{% for y in x %}'
    "{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}"
    "{% endmacro %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple[str, ...]  # the first ends a turn
    ordinary: tuple[str, ...]
    reply: str  # with the calls in `CALLS`, and any of `THOUGHT` and `WORDS`
    calls: int = 2

    @cache  # noqa: B019 (the families last as long as the tests)
    def stage(self):
        vocabulary = byte_vocabulary(self.special, self.ordinary)
        return staged(self.template, vocabulary, self.special[0])


_gemma = Family(
    _GEMMA_VALUE
    + template(
        "<|turn>{{ m.role }}\n%s<turn|>",
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}",
        "<|tool_call>call:{{ c.name }}{{ '{' }}{% for k, x in c.arguments.items() %}{{ k }}:"
        "{{ v(x) }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
    ),
    ("<turn|>", "<|turn>", *_GEMMA),
    (),
    f'<|channel>thought\n{THOUGHT}<channel|>{WORDS}<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,'
    'days:2,hours:[<|"|>9<|"|>,<|"|>noon<|"|>],wind:true}<tool_call|>'
    "<|tool_call>call:time{}<tool_call|>",
)

FAMILIES = {
    "qwen2.5": Family(template(call=_HERMES_CALL), _CHATML, (), _HERMES),
    "qwen3": Family(
        template(said=_KEPT, call=_HERMES_CALL, start=_SWITCH + "{% endif %}"),
        _CHATML,
        _QWEN,
        _THINK + _HERMES,
    ),
    "smollm3": Family(
        template(tools="Call in <tool_call>.", start=_SWITCH + "{% endif %}"),
        _CHATML,
        _QWEN,
        _THINK + _HERMES,
    ),
    "qwen3.5": Family(
        template(said=_KEPT, call=_TAGS_CALL, start=_SWITCH + "{% else %}<think>\n{% endif %}"),
        _CHATML,
        _QWEN,
        f"{THOUGHT}\n</think>\n\n{_TAGS}",
    ),
    "qwen3-coder": Family(template(call=_TAGS_CALL), _CHATML, _QWEN, _TAGS),
    "gemma4": _gemma,
    # A GGUF file does not call these markers special.
    "gemma4-gguf": Family(_gemma.template, ("<turn|>", "<|turn>"), _GEMMA, _gemma.reply),
    "gpt-oss": Family(
        "<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson }}<|end|>"
        "{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
        "{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}{% for t in m.tool_calls %}"
        + _ONE
        + " to=functions.{{ t.function.name }}<|channel|>commentary json<|message|>"
        "{{ t.function.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>"
        "{% endfor %}{% endfor %}<|start|>assistant",
        ("<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        (),
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{_JSON}",
        calls=1,
    ),
    "llama3": Family(
        template(
            "<|start_header_id|>{{ m.role }}\n\n%s<|eot_id|>",
            call=_ONE + '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
        ),
        ("<|eot_id|>", "<|start_header_id|>", "<|python_tag|>"),
        (),
        f'{{"name": "weather", "parameters": {_JSON}}}',
        calls=1,
    ),
    "ministral": Family(
        template(
            _INST,
            call="[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
            tools="Think in [THINK].",
        ),
        (*_MISTRAL, "[THINK]", "[/THINK]"),
        (),
        f"[THINK]{THOUGHT}[/THINK]{WORDS}[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]time[ARGS]{{}}",
    ),
    "mistral-small": Family(
        template(
            _INST,
            call=_NINE
            + "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ t.id }}[ARGS]{{ c.arguments|tojson }}",
        ),
        _MISTRAL,
        (),
        f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{_JSON}[TOOL_CALLS]time[ARGS]{{}}",
    ),
    "mistral-nemo": Family(
        template(
            _INST,
            call=_NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c | tojson)[:-1] }}, "
            """"id": "{{ t.id }}"}{{ ']' if loop.last }}""",
        ),
        _MISTRAL,
        (),
        f'[TOOL_CALLS][{_FIRST[:-1]}, "id": "a1B2c3D4e"}}, {_SECOND}]',
    ),
    "lfm2": Family(
        template(tools="List of tools: "),
        (*_CHATML, "<|tool_call_start|>", "<|tool_call_end|>"),
        (),
        _PYTHON,
    ),
    "lfm2.5": Family(
        template(
            said="{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}",
            call="{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ c.name }}("
            "{% for k, x in c.arguments.items() %}{{ k }}={{ ([x] | string)[1:-1] }}"
            "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|tool_call_end|>' if loop.last }}",
        ),
        _CHATML,
        ("<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>"),
        f"<think>{THOUGHT}</think>{_PYTHON}",
    ),
    "granite3": Family(
        template("<|start_of_role|>{{ m.role }}\n%s<|end_of_text|>", tools="Use <|tool_call|>."),
        ("<|end_of_text|>", "<|start_of_role|>", "<|tool_call|>"),
        (),
        f"<|tool_call|>[{_FIRST}, {_SECOND}]",
    ),
    "smollm2": Family(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n",
        _CHATML,
        (),
        f"{WORDS}<tool_call>[{_FIRST}, {_SECOND}]</tool_call>",
    ),
    # Its template opens the thought whatever is asked, and has no place for tools.
    "r1-distill": Family(
        "{% for m in messages %}<|{{ m.role | title }}|>{{ m.content.split('</think>')[-1] }}"
        "{{ '<|eos|>' if m.role == 'assistant' }}{% endfor %}<|Assistant|><think>\n{# <|User|> #}",
        ("<|eos|>",),
        ("<|User|>", "<|Assistant|>", "<think>", "</think>"),
        f"{THOUGHT}\n</think>\n\n<tool_call>[{_FIRST}, {_SECOND}]</tool_call>",
    ),
}
