"""Structured output: compiles a grammar with llguidance, and masks the tokens that break it."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, Self

import llguidance
from llguidance import LLMatcher

from jaxllm.errors import RequestError
from jaxllm.text.grammar import keywords, prefill, schemas, trial
from jaxllm.text.grammar.lark import lark_to_regex
from jaxllm.text.grammar.rules import Rules, check_size, quoted
from jaxllm.text.reply import ReplyForm
from jaxllm.text.tokenizer import Tokenizer, well_formed
from jaxllm.text.tools.tool import Tool, ToolUse

SMALL_BYTES = 4 << 10  # a longer grammar is first tried in a child process
# Verbose errors would quote the output. A row of the Earley parser has a few items for each tool or
# optional property.
LIMITS = llguidance.LLParserLimits(max_items_in_row=8192, verbose_errors=False)
Grammar = dict[str, Any]  # a JSON schema or Lark source, as llguidance takes it


def from_schema(schema: Any, whitespace: str | None) -> Grammar:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the JSON schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError(f"a JSON schema must be an object, not {type(schema).__name__}")
    try:
        return {"json_schema": schemas.prepare(schema, False, whitespace)}
    except keywords.RepeatError as error:
        raise RequestError(f"{error}{keywords.NOT_STRICT}") from None


def from_choice(choices: Collection[str]) -> Grammar:
    # The choices are one terminal, since the parser limits the alternatives of a rule.
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"}


def from_regex(regex: str) -> Grammar:
    check_size(len(regex))
    keywords.check_repeats(regex)
    return {"lark_grammar": f"start: /{llguidance.regex_to_lark(regex, 'dw')}/"}


def from_source(source: str) -> Grammar:
    """Takes a grammar in Lark or GBNF."""
    check_size(len(source))
    if not re.search(r"(?m)^[ \t]*[?!]?start[ \t]*:", source):
        source = _from_gbnf(source)
    whole = source
    with contextlib.suppress(ValueError, RecursionError):  # counts multiply through rules' names
        whole = lark_to_regex(source)
    keywords.check_repeats(whole)
    return {"lark_grammar": source}


def _from_gbnf(source: str) -> str:
    # The converter loses the leading zeros of these escapes.
    source = re.sub(r"(?<!\\)\\u(0[0-9a-fA-F]{3})", _unescape, source)
    try:
        convert = trial.convert_apart if len(source) > SMALL_BYTES else trial.convert
        return convert(source)
    except ValueError as error:
        raise RequestError(f"the grammar is invalid: {_brief(str(error))}") from None


class GrammarMatcher:
    """The Constraint that follows one output through a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, stop_ids: Iterable[int] = ()) -> bytes:
        mask = self._matcher.compute_bitmask()
        if not self._matcher.is_accepting():
            return mask
        bits = bytearray(mask)
        for token in stop_ids:
            if 0 <= token < 8 * len(bits):
                bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def advance(self, token: int, stops: bool = False) -> bool:
        if not stops:
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            reason = _brief(self._matcher.get_error())
            raise RequestError(f"the output cannot follow the grammar: {reason}")
        return self._matcher.is_stopped()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy())


class GrammarCompiler:
    """Compiles grammars for one vocabulary.

    It holds the GIL while it indexes the vocabulary, but not while it compiles.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        eos = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        vocabulary = _Vocabulary(tokenizer, vocab_size, eos)
        self._specials = tuple((t, tokenizer.spell(t)) for t in vocabulary.special_token_ids)
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._index = vocabulary.index = llguidance.LLTokenizer(wrapper, eos_token=eos or None)

    def compile(self, form: ReplyForm, answer: Grammar | None, lead: str = "") -> GrammarMatcher:
        """A matcher for a reply of this form, which starts with `lead`.

        The reply's text must match `answer`, if there is one.
        """
        try:
            matcher = self._matcher(form, answer, lead)
        except RequestError:
            if all(tool.strict or tool == tool.loosened() for tool in form.tools.enforced):
                raise
            matcher = self._matcher_with_loose_tools(form, answer, lead)
        if answer and form.prefill.strip():
            text, is_json = well_formed(form.prefill), "json_schema" in answer
            matcher = prefill.follow(matcher, self._index.greedy_tokenize, text, is_json)
        return GrammarMatcher(matcher)

    def _matcher(self, form: ReplyForm, answer: Grammar | None, lead: str = "") -> LLMatcher:
        rules = Rules(self._tokenizer.special_id)
        try:
            start = form.rule(rules, "@answer" if answer else None)
        except keywords.RepeatError as error:
            raise RequestError(f"{error}{_ways_out(form, None)}") from None
        grammars = [{"lark_grammar": rules.source(f"{quoted(lead)} {start}" if lead else start)}]
        grammars += [answer | {"name": "answer"}] if answer else []
        try:
            source = json.dumps({"grammars": grammars}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RequestError(f"the JSON schema is not JSON: {error}") from None
        check_size(len(source))
        try:
            if len(source) > SMALL_BYTES:
                trial.compile_apart(source, self._index.vocab_size, self._specials)
            matcher = LLMatcher(self._index, source, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # the first mask is the slowest, and shows if nothing matches
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            what = "the structured output" if answer else "the tools' schemas"
            reason = _brief(str(error)) + _ways_out(form, answer)
            raise RequestError(f"cannot enforce {what}: {reason}") from None
        return matcher

    def _matcher_with_loose_tools(
        self, form: ReplyForm, answer: Grammar | None, lead: str
    ) -> LLMatcher:
        """Compiles again, letting each unenforceable tool that is not strict take any object."""
        deadline = time.monotonic() + trial.SECONDS

        def works_alone(tool: Tool) -> bool:
            use = ToolUse((tool,), (tool,), required=True)
            alone = replace(form, thinking="never", tools=use, prefill="")
            with contextlib.suppress(RequestError):
                return time.monotonic() < deadline and bool(self._matcher(alone, None))
            return False

        def keeping(keeps: Callable[[Tool], bool]) -> LLMatcher:
            tools = tuple(t if t.strict or keeps(t) else t.loosened() for t in form.tools.enforced)
            loose = replace(form, tools=replace(form.tools, allowed=tools))
            return self._matcher(loose, answer, lead)

        try:
            return keeping(works_alone)
        except RequestError:  # together they are too large
            return keeping(lambda _: False)


class _Vocabulary:
    """The tokenizer as llguidance needs it. A token is the bytes that the detokenizer writes."""

    bos_token_id = None
    index: llguidance.LLTokenizer | None = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos[0] if eos else None
        self.tokens = [tokenizer.pieces()[token] for token in range(size)]
        self.special_token_ids = [t for t in range(size) if t in eos or not self.tokens[t]]
        for token in self.special_token_ids:
            self.tokens[token] = tokenizer.spell(token).encode() or b"<[%d]>" % token

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, so that the model gets its usual tokens."""
        pieces = self._tokenizer.pieces()
        # Some tokenizers put a space before a text. After a control character they do not.
        for before in ("", "\x02"):
            ids = self._tokenizer.encode(before + data.decode(), add_special_tokens=False)
            first, length = len(ids), 0
            while first and length < len(data):
                first -= 1
                length += len(pieces[ids[first]])
            own = ids[first:]
            known = all(token < len(self.tokens) and pieces[token] for token in own)
            if known and b"".join(pieces[token] for token in own) == data:
                return own
        return self.index.greedy_tokenize(data.decode()) if self.index else []


def _ways_out(form: ReplyForm, answer: Grammar | None) -> str:
    """Advice for a client whose schemas or tools cannot be enforced, to append to the error."""
    schema = answer.get("json_schema") if answer else None
    advice = [keywords.NOT_STRICT] if schema and not schema["x-guidance"]["lenient"] else []
    return "".join(dict.fromkeys(advice + [tool.way_out for tool in form.tools.allowed]))


def _unescape(match: re.Match[str]) -> str:
    code = int(match[1], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _brief(message: str) -> str:
    """Shortens an error, and drops its quotes of the grammar, which the client may not know."""
    lines = [line[:200] for line in message.splitlines() if not line.startswith(" ")]
    text = " ".join(lines[:3]).replace("<non-verbose/>", "").strip()
    return text.replace("NoExtensionBias", "no text that this model can write would fit")
