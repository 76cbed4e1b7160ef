"""The chat page, under a policy that lets it run only its own script and call only this server."""

import base64
import functools
import hashlib
from pathlib import Path


@functools.cache
def load() -> tuple[str, dict[str, str]]:
    """Returns the page's HTML and its response headers."""
    html = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    def source(tag: str) -> str:
        inside = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        digest = base64.b64encode(hashlib.sha256(inside.encode()).digest()).decode()
        return f"{tag}-src 'sha256-{digest}'"

    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'"]
    policy = "; ".join([*rules, source("script"), source("style")])
    return html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
