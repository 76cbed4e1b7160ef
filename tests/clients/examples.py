"""Runs an example of the docs as it stands, but for its servers' addresses."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_example(page, heading, urls, folder, edit=str):
    """Returns what the first block under the heading prints. `urls` are for ports from 8000 on."""
    pattern = rf"# {re.escape(heading)}\n.*?```(\w+)\n(.*?)```"
    language, code = re.search(pattern, (DOCS / page).read_text(), re.S).groups()
    code = re.sub(r"http://127.0.0.1:800(\d)", lambda port: urls[int(port[1])], code)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command, env = [language, "-c", edit(code)], os.environ | path
    done = subprocess.run(command, cwd=folder, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
