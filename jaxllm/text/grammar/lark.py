"""Turns a Lark grammar into one regular expression, if no rule in it contains itself."""

import functools
import json
import re

MAX_PATTERN = 1 << 20  # characters
# A pattern may be this many times as long as its grammar. A few rules can double it many times.
MOST_GROWTH = 64

DEFINITION = re.compile(r"[?!]?(\w+)(?:\.-?\d+)?[ \t]*:(.*)", re.DOTALL)
PART = re.compile(
    r"""(?P<first>"[^"\\]")\s*\.\.\s*(?P<last>"[^"\\]")
    | (?P<string>"(?:\\.|[^"\\\n])*+")(?P<any_case>i\b)?
    | (?P<skipped>[ \t\r]+ | (?://|\#).* | ->[ \t]*\w+ | \n\s*+(?=\|))
    | (?P<line_end>\n\s*+)
    | /(?P<regex>(?:\\.|[^/\\\n])++)/(?P<flags>[imsux]*)
    | ~[ \t]*(?P<least>\d+)(?:[ \t]*\.\.[ \t]*(?P<most>\d+))?
    | (?P<name>[A-Za-z_]\w*)
    | (?P<operator>[|()\[\]?*+] | \{[\d,]+\})
    | (?P<other>(?s:.))""",
    re.VERBOSE,
)
OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = rf"(?:{_INT}\.[0-9]*|\.{_INT})"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|{_INT})"}
#: What `%import common.NAME` gives.
COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]"},
    **{"WORD": "[a-zA-Z]+", "CNAME": "[a-zA-Z_][a-zA-Z_0-9]*"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
    **{"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"'},
}


def lark_to_regex(source: str) -> str:
    """Raises ValueError for what it cannot read, and RecursionError for a recursive rule."""
    if len(source) > MAX_PATTERN:
        raise ValueError("it is too large")
    rules, ignored = _statements(source)
    most = min(MAX_PATTERN, MOST_GROWTH * len(source))

    @functools.cache
    def expand(name: str, gap: str) -> str:
        """A rule's pattern. `gap` may follow each terminal, but cannot come inside one."""
        if name not in rules:
            if name not in COMMON:
                raise ValueError(f"{name[:40]} is not defined")
            return f"(?:{COMMON[name]}{gap})"
        inner = "" if name.isupper() else gap
        return f"(?:(?:{translate(rules[name], inner)}){'' if inner else gap})"

    def translate(body: str, gap: str) -> str:
        pattern = ""
        for part in PART.finditer(body):
            pattern += expand(part["name"], gap) if part["name"] else _translate_part(part, gap)
            if len(pattern) > most:
                raise ValueError("it is too large")
        return pattern

    gap = f"(?:{translate('|'.join(ignored), '')})*" if ignored else ""
    return gap + expand("start", gap)


def _statements(source: str) -> tuple[dict[str, str], list[str]]:
    """Returns each rule's body by its name, and the patterns that `%ignore` lists."""
    rules, ignored, kept = {}, [], ""
    for part in PART.finditer(source):
        if part["other"] in ('"', "/"):
            raise ValueError(f"a {part['other']} is not closed")
        kept += " " if part["skipped"] else part[0]
    for line in map(str.strip, kept.split("\n")):
        if definition := DEFINITION.fullmatch(line):
            rules[definition[1]] = definition[2]
        elif line.startswith("%ignore"):
            ignored.append(line.removeprefix("%ignore"))
        elif line and not line.startswith("%import common"):
            raise ValueError(f"{line[:40]!r} is not supported")
    return rules, ignored


def _translate_part(part: re.Match[str], gap: str) -> str:
    if part["first"]:
        return f"(?:[{_escape(part['first'][1])}-{_escape(part['last'][1])}]{gap})"
    if part["string"]:
        text = _escape(json.loads(part["string"], strict=False))
        return f"(?:(?{part['any_case'] or ''}:{text}){gap})"
    if part["regex"]:
        return f"(?:(?{part['flags']}:{part['regex']}){gap})"
    if part["least"]:
        return f"{{{part['least']},{part['most'] or part['least']}}}"
    if part["other"]:
        raise ValueError(f"{part.string[part.start() :][:40]!r} is not supported")
    return OPERATORS.get(part["operator"], part["operator"] or "")


def _escape(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)
