"""The routes that need only the tokenizer. A text may be longer than the context.

Each takes the caller's salt, so that no caller can tell from a cache which images another has sent.
"""

from typing import Any

from jaxllm.api.jobs import spellings
from jaxllm.api.jobs.bodies import MAX_BODY_BYTES, Body, ReasoningConfig, ThinkingConfig
from jaxllm.api.jobs.job import Json
from jaxllm.api.protocols.chat import ChatBody, MessageJson, ToolChoice, ToolJson
from jaxllm.api.protocols.messages import MessagesBody
from jaxllm.errors import RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.request.params import check_ids


class TokenizeBody(Body):
    """Either `prompt`, or `messages` with the fields that shape a chat's prompt."""

    prompt: str | None = None
    messages: str | list[MessageJson] | None = None
    tools: list[ToolJson] | None = None
    tool_choice: ToolChoice | None = None
    documents: list[Json] | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningConfig | bool | None = None
    thinking: ThinkingConfig | bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        """Accepts a whole chat request, and ignores its settings that do not change the prompt."""
        ignored = given.keys() - spellings.SHAPE_THE_PROMPT
        spellings.translate(given, ignored.union(cls.__struct_fields__), ())


class DetokenizeBody(Body):
    tokens: list[int]


def tokenize(body: TokenizeBody, factory: RequestFactory, salt: bytes) -> Json:
    if body.prompt is not None and body.messages is None:
        special = body.add_special_tokens is not False
        tokens = factory.encode(body.prompt, special, only_counted=True)
    elif body.prompt is None and body.messages is not None:
        shared = set(body.__struct_fields__).intersection(ChatBody.__struct_fields__)
        chat = ChatBody(**{name: getattr(body, name) for name in shared}).chat()
        tokens, _ = factory.encode_chat(chat, body.add_special_tokens, only_counted=True, salt=salt)
    else:
        raise RequestError("give either prompt or messages", "prompt")
    entries = None
    if body.return_token_strs:
        each = {token: factory.tokenizer.entry(token) for token in set(tokens)}
        entries = [each[token] for token in tokens]
    counts = {"count": len(tokens), "max_model_len": factory.max_model_len}
    return counts | {"tokens": tokens, "token_strs": entries}


def detokenize(body: DetokenizeBody, factory: RequestFactory, salt: bytes) -> Json:
    check_ids("tokens", body.tokens, factory.vocab_size)
    pieces = factory.tokenizer.pieces(skip_special_tokens=False)
    if sum(len(pieces[token]) for token in body.tokens) > MAX_BODY_BYTES:
        raise RequestError(f"the text would be over {MAX_BODY_BYTES >> 20} MiB", "tokens")
    return {"prompt": factory.tokenizer.decode_all(body.tokens)}


def count_tokens(body: MessagesBody, factory: RequestFactory, salt: bytes) -> Json:
    tokens, _ = factory.encode_chat(body.chat(), only_counted=True, salt=salt)
    return {"input_tokens": len(tokens)}


def tokenizer_info(factory: RequestFactory) -> Json:
    template = factory.chat_template.default
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **factory.tokenizer.special_tokens,
        "chat_template": template.source if template else None,
        "vocab_size": factory.vocab_size,
        "model_max_length": factory.max_model_len,
    }
