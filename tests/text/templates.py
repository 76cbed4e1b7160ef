"""Small chat templates, one for each way in which real ones treat tools."""

TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
END = "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"


def template(call="", before="", after="", check=""):
    calls = (
        "{% if m.tool_calls %}" + check + before + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% endfor %}" + after + "{% endif %}"
    )
    turn = "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    return TOOLS + turn + (calls if call else "") + "</s>" + END


OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
COMMA = "{{ ', ' if not loop.last }}"
KEYWORDS = "{% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}" + COMMA + "{% endfor %}"

HERMES = template(f"<tool_call>\n{OBJECT}\n</tool_call>")
STRINGS = HERMES.replace("f.arguments | tojson", "'' + f.arguments")
LLAMA = template(
    OBJECT.replace('"arguments"', '"parameters"'),
    check="{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}",
)
MISTRAL = template(
    OBJECT[:-1] + ', "id": "{{ c.id }}"}' + COMMA,
    "[TOOL_CALLS] [",
    "]",
    check="{{ raise_exception('a bad id') if m.tool_calls[0].id | length != 9 }}",
)
NEW_MISTRAL = template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
PYTHON = template("{{ f.name }}(" + KEYWORDS + ")" + COMMA, "[", "]")
# As Mistral's are: roles alternate, apart from calls and results, and the system prompt goes into
# the user's turn, if that ends the chat.
ALTERNATING = NEW_MISTRAL.replace(
    "{% for m in messages %}[{{ m.role }}]",
    "{% set turns = messages | selectattr('role', 'in', ['user', 'assistant']) "
    "| rejectattr('tool_calls') | list %}{% for m in turns %}"
    "{{ raise_exception('roles must alternate') if (m.role == 'user') != loop.index is odd }}"
    "{% endfor %}{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}",
)
NO_HISTORY = template().replace("[tools]", "Call them in <tool_call> tags: ")
FOREIGN = template(
    "<tool_call><function={{ f.name }}>{{ f.arguments.values() | join }}</tool_call>"
)
EACH = "{% for k, v in f.arguments.items() %}"
QWEN = template(
    "<tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
GLM = template(
    "<tool_call>{{ f.name }}" + EACH + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>"
    "{% endfor %}</tool_call>"
)
DEEPSEEK = template(
    "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}<｜tool▁call▁end｜>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
)
# It writes a call's id, and no name.
KIMI = template(
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
    "<|tool_call_end|>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
).replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
GEMMA = template(
    "<|tool_call>call:{{ f.name }}{{ '{' }}" + EACH + '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}'
    "<tool_call|>"
)
# It shows one call a turn, and a result only after a call.
HARMONY = (
    TOOLS + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THINKING = HERMES.replace(
    "[assistant]{% endif %}",
    "[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}",
)
