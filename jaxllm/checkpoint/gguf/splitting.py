"""The pre-tokenizers that GGUF files name, with the rules of the original tokenizers."""

from dataclasses import dataclass

_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cased_words(ending: str = "", only: str = "") -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _pattern(words: str, digits: str, signs: str = rf"{_SIGNS}[\r\n]*") -> tuple[str]:
    return (f"{words}|{digits}|{signs}|{_SPACES}",)


_TRIPLE_DIGITS, _PATHS = _pattern(_WORDS, _DIGITS), rf"{_SIGNS}[\r\n/]*"
_TEKKEN = _pattern(_cased_words(), _DIGIT, _PATHS)
_O200K = _pattern(_cased_words(f"{_ENDING}?"), _DIGITS, _PATHS)
_KIMI = _pattern(r"\p{Han}+|" + _cased_words(f"{_ENDING}?", r"&&[^\p{Han}]"), _DIGITS)
_QWEN35 = _pattern(
    rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_DEEPSEEK = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts a text into words."""

    patterns: tuple[str, ...] = ()  # cut one after another; by default, GPT-2's
    digits: bool = False  # each is set apart first
    nfc: bool = False
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False  # where the file does not say


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 lfm2": Splitting(
            _TRIPLE_DIGITS, whole_words=True, adds_bos=True
        ),
        "smaug-bpe glm4": Splitting(_TRIPLE_DIGITS, whole_words=True),
        "dbrx": Splitting(_TRIPLE_DIGITS),
        "qwen2 deepseek-r1-qwen": Splitting(_pattern(_WORDS, _DIGIT), nfc=True),
        "qwen35": Splitting(_QWEN35, nfc=True),
        "tekken pixtral": Splitting(_TEKKEN, whole_words=True, adds_bos=True),
        "gpt-4o": Splitting(_O200K, whole_words=True),
        "kimi-k2": Splitting(_KIMI, whole_words=True),
        "deepseek-v3": Splitting(_DEEPSEEK),
        "smollm starcoder refact": Splitting(digits=True),
        "gpt-2": Splitting(),
        "olmo mpt": Splitting(nfc=True),
    }.items()
    for name in names.split()
}
