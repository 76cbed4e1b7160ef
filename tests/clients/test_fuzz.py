import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import pooling, tiny
from tests.helpers import serving
from tests.text import templates

POOLING = "embed|rerank|score|classify"


@pytest.mark.parametrize("kind", ["generator", "bert", "bert-reranker"])
def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(tmp_path, kind):
    if kind == "generator":
        folder = tiny.write_checkpoint(tmp_path / "tiny")
        tiny.write_tokenizer(folder, chat_template=templates.THINKING)
    else:
        folder = pooling.write_checkpoint(tmp_path / "tiny", kind)
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    with serving(folder, "--served-model-name", "tiny") as (process, url, _):
        document = url.replace("/v1", "/openapi.json")
        command = [Path(sys.executable).with_name("schemathesis"), "run", document, "--seed", "0"]
        command += ["--checks", checks, "--max-examples", "300", "--no-color"]
        command += [] if kind == "generator" else ["--include-path-regex", POOLING]
        done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
        assert process.poll() is None
    print(done.stdout)
    assert done.returncode == 0
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 2000
