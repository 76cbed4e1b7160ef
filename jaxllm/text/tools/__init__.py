"""The ways in which models write tool calls, by the names that --tool-call-parser takes."""

from jaxllm.text.tools.arguments.gemma import GemmaObject
from jaxllm.text.tools.arguments.syntax import JsonObject
from jaxllm.text.tools.arguments.tagged import Tagged
from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.framed import Framed
from jaxllm.text.tools.harmony import Harmony
from jaxllm.text.tools.hermes import Hermes
from jaxllm.text.tools.json_list import JsonList
from jaxllm.text.tools.llama3_json import Llama3Json
from jaxllm.text.tools.mistral import Mistral
from jaxllm.text.tools.pythonic import Pythonic

QWEN_XML = Framed(
    "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
    Tagged("<parameter={key}>\n{value}\n</parameter>\n"),
    separator="\n",
    sign="<parameter=",
)
GLM_4_5 = Framed(
    "<tool_call>{name}\n{arguments}</tool_call>",
    Tagged("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
    separator="\n",
    sign="</arg_key>\n<arg_value>",
)
GLM_4_7 = Framed(
    "<tool_call>{name}{arguments}</tool_call>",
    Tagged("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
    sign="<arg_key>",
)
DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
DEEPSEEK_V3 = Framed(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    JsonObject(),
    separator="\n",
    section=DEEPSEEK_SECTION,
)
DEEPSEEK_V3_1 = Framed(
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    JsonObject(),
    section=DEEPSEEK_SECTION,
)
KIMI_K2 = Framed(
    "<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    JsonObject(),
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    numbered=True,
)
GEMMA_4 = Framed("<|tool_call>call:{name}{arguments}<tool_call|>", GemmaObject())

#: Each format's variants. The last is the default if the template points to no other. Where several
#: share a marker, those with a sign of their own come first.
FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "glm45": (GLM_4_5,),
    "glm47": (GLM_4_7,),
    "hermes": (Hermes(),),
    "mistral": (Mistral(sign="[ARGS]"), Mistral()),
    "pythonic": (
        Pythonic("<|tool_call_start|>", "<|tool_call_end|>"),
        Pythonic("<function_calls>", "</function_calls>", listed=False),
        Pythonic(),
    ),
    "llama3_json": (Llama3Json(),),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V3_1,),
    "kimi_k2": (KIMI_K2,),
    "gemma4": (GEMMA_4,),
    "granite": (JsonList("<|tool_call|>"),),
    "openai": (Harmony(),),
}
ALL_FORMATS = tuple(dict.fromkeys(form for forms in FORMATS.values() for form in forms))
