"""The chat page, under a policy that lets it run only its own script and call only this server."""

import base64
import functools
import hashlib
from pathlib import Path

# They are put into the page, so that it is one file wherever a proxy offers it.
FILES = {
    "style": ["page.css"],
    "script": ["markdown.js", "store.js", "server.js", "settings.js", "pictures.js", "chat.js"],
}


@functools.cache
def load() -> tuple[str, dict[str, str]]:
    """Returns the page's HTML and its response headers."""
    html = _read("page.html")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'"]
    for tag, names in FILES.items():
        inside = "\n".join(map(_read, names))
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{inside}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(inside.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    policy = "; ".join(rules)
    return html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
