"""The ways in which models write tool calls, by the names that --tool-call-parser takes."""

from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.hermes import Hermes
from jaxllm.text.tools.llama3_json import Llama3Json
from jaxllm.text.tools.mistral import Mistral
from jaxllm.text.tools.pythonic import Pythonic

#: Each format's variants. The last is the default if the template points to no other.
FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "hermes": (Hermes(),),
    "mistral": (Mistral(sign="[ARGS]"), Mistral()),
    "pythonic": (
        Pythonic("<|tool_call_start|>", "<|tool_call_end|>"),
        Pythonic("<function_calls>", "</function_calls>", listed=False),
        Pythonic(),
    ),
    "llama3_json": (Llama3Json(),),
}
