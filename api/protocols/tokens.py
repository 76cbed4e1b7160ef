"""The routes that need only the tokenizer. A text may be longer than the context."""

from jaxllm.api.bodies import Body
from jaxllm.api.job import Json
from jaxllm.api.protocols.chat import ChatBody, Message, Tool
from jaxllm.api.protocols.messages import MessagesBody
from jaxllm.engine.intake import RequestFactory
from jaxllm.errors import RequestError

CHAT_FIELDS = "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"


class TokenizeBody(Body):
    """Either `prompt`, or `messages` with the fields that shape a chat's prompt."""

    prompt: str | None = None
    messages: str | list[Message] | None = None
    tools: list[Tool] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: list[int]


def tokenize(body: TokenizeBody, factory: RequestFactory) -> Json:
    if body.prompt is not None and body.messages is None:
        special = body.add_special_tokens is not False
        tokens = factory.tokenizer.encode(body.prompt, add_special_tokens=special)
    elif body.prompt is None and body.messages is not None:
        chat = ChatBody(body.messages, **{name: getattr(body, name) for name in CHAT_FIELDS}).chat()
        tokens, _ = factory.encode_chat(chat, body.add_special_tokens, any_length=True)
    else:
        raise RequestError("give either prompt or messages", "prompt")
    entries = [factory.tokenizer.entry(t) for t in tokens] if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": factory.max_model_len}
    return counts | {"tokens": tokens, "token_strs": entries}


def detokenize(body: DetokenizeBody, factory: RequestFactory) -> Json:
    factory.check_ids("tokens", body.tokens)
    return {"prompt": factory.tokenizer.decode_all(body.tokens)}


def count_tokens(body: MessagesBody, factory: RequestFactory) -> Json:
    return {"input_tokens": len(factory.encode_chat(body.chat(), any_length=True)[0])}


def tokenizer_info(factory: RequestFactory) -> Json:
    template = factory.chat_template.default
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **factory.tokenizer.special_tokens,
        "chat_template": template.source if template else None,
        "vocab_size": factory.vocab_size,
        "model_max_length": factory.max_model_len,
    }
