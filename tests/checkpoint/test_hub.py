"""The real hub client, in a process of its own, against a stand-in hub on this machine."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import gguf_files, quantized_files, tiny

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
FETCH = """
import pathlib, sys, time
from jaxllm import JaxllmError
from jaxllm.checkpoint import source, tensors
time.sleep = lambda seconds: None  # between the hub library's retries
name, revision, token_path = (argument or None for argument in sys.argv[1:])
try:
    found = source.open_source(name, revision, token_path and pathlib.Path(token_path))
    tensors.read_tensors(found)
    print(found.folder.name, found.fetch("chat_template.jinja"))
except JaxllmError as error:
    print(error)
"""
OPEN = """
import sys, time
from jaxllm import JaxllmError
from jaxllm.checkpoint.opening import Checkpoint
time.sleep = lambda seconds: None
for name in sys.argv[1:]:
    try:
        print(len(Checkpoint.open(name, "auto", None, None).parameters()), "parameters")
    except JaxllmError as error:
        print(error)
"""
ENDS = """
import sys, time
from jaxllm import JaxllmError
from jaxllm.checkpoint.opening import Checkpoint
time.sleep = lambda seconds: None
for name in sys.stdin:
    try:
        found = Checkpoint.open(name.strip(), "auto", None, None)
        found.parameters()
        print(found.source.folder.name[0], *found.model.eos_ids, flush=True)
    except JaxllmError as error:
        print(error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    """Has the models org/open and org/gated, of which the second wants the token "secret"."""

    def do_GET(self):
        if self.server.down:
            return
        info = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/revision/(\w+))?\??", self.path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", self.path)
        name, revision = (info or file).groups()[:2] if info or file else (None, None)
        commit = self.server.commits.get(revision or "main", revision)
        if statuses := self.server.failures.get("api" if info else file and file[3]):
            return self.reply(statuses.pop(), {})
        if name not in ("org/open", "org/gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            files = (
                path.relative_to(self.server.folder) for path in self.server.folder.rglob("*.*")
            )
            siblings = [{"rfilename": str(path)} for path in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings})
            return self.reply(200, {}, body.encode())
        if name == "org/gated" and self.headers["Authorization"] != "Bearer secret":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (self.server.folder / file[3]).exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        body = (self.server.folder / file[3]).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, {}, body[int(span[1]) : int(span[2]) + 1])
        self.server.asked.add(file[3])
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tiny.write_checkpoint(tmp_path / "repo", shards=2)
        server.asked, server.down = set(), False
        server.commits, server.failures = dict(COMMITS), {}  # statuses to answer with first
        for extra in ("consolidated.safetensors", "pytorch_model.bin"):
            (server.folder / extra).write_text("not needed")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def env(hub, tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    return env | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}


@pytest.fixture
def start(hub, env):
    """Opens org/open, and gives its commit's first letter and its end tokens, or the error."""
    tiny.write_json(hub.folder / "generation_config.json", {"eos_token_id": [1, 9]})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENDS], env=env, text=True, **pipes) as process:

        def run():
            print("org/open", file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield run


@pytest.fixture
def python(env):
    def run(*arguments, **variables):
        command = [sys.executable, "-c", *arguments]
        return subprocess.check_output(command, env=env | variables, text=True).strip()

    return run


@pytest.fixture
def fetch(python):
    def run(name, revision="", token_path="", **variables):
        return python(FETCH, name, revision, str(token_path), **variables)

    return run


@pytest.mark.slow
def test_a_gguf_file_is_named_after_a_colon_and_then_works_offline(hub, python):
    for file in hub.folder.glob("*.safetensors"):
        file.unlink()
    (hub.folder / "split").mkdir()
    gguf_files.write_model(hub.folder / "split" / "own.gguf", split_max_tensors=12)
    gguf_files.write(
        hub.folder / "model-b.gguf", {}, gguf_files.encode_all(tiny.weights(tiny.BASE), "F32")
    )
    (hub.folder / "config.json").rename(hub.folder / "config-b.json")
    tiny.write_json(hub.folder / "config.json", {"model_type": "llama"})
    files = ["model-b.gguf", "split/own-00001-of-00002.gguf"]
    names, offered = [f"org/open:{file}" for file in files], ", ".join(files)
    assert python(OPEN, *names, "org/open", "org/open:Q4_0").splitlines() == [
        *["21 parameters"] * 2,
        f"org/open holds GGUF files; choose one as org/open:FILE, from: {offered}",
        f"org/open has no file 'Q4_0'; its GGUF files: {offered}",
    ]
    beside = "config-b.json", "tokenizer.json", "tokenizer_config.json"
    assert hub.asked == {*files, "split/own-00002-of-00002.gguf", *beside}
    assert python(OPEN, *names, HF_HUB_OFFLINE="1").splitlines() == ["21 parameters"] * 2


def test_only_needed_files_are_downloaded_and_then_work_offline(hub, fetch):
    found = f"{COMMITS['v2']} False"
    assert fetch("org/open", "v2") == found
    shards = {f"model-{i}-of-2.safetensors" for i in (1, 2)}
    assert hub.asked == {"config.json", "model.safetensors.index.json", *shards}
    hub.down = True
    assert fetch("org/open", "v2") == found
    assert fetch("org/open", "v2", HF_HUB_OFFLINE="1") == found
    assert "org/open is not in the cache" in fetch("org/open")


def test_only_the_hub_can_say_that_a_file_is_absent(hub, start, tmp_path):
    hub.failures = {"api": [503], "config.json": [503]}
    assert start() == "a 1 9"
    (cached,) = tmp_path.glob("hub/*/snapshots/*/generation_config.json")
    for status in 503, 429:
        cached.unlink()
        hub.failures = {"api": [status], cached.name: [status]}
        assert start() == "a 1 9"
    cached.unlink()
    hub.failures = {"api": [503], cached.name: [503] * 99}
    assert re.search("lacks generation_config.json.*503", start())
    hub.down = True
    assert "lacks generation_config.json" in start()


def test_an_offline_start_takes_the_last_commit_that_is_whole(hub, start, tmp_path):
    assert start() == "a 1 9"
    hub.commits["main"], hub.failures = COMMITS["v2"], {"model-2-of-2.safetensors": [500] * 99}
    assert "lacks model-2-of-2.safetensors" in start()
    hub.down = True
    assert start() == "a 1 9"
    hub.down, hub.failures = False, {}
    assert start() == "b 1 9"
    for notes in tmp_path.glob("hub/models--*/.*"):  # as in a cache that `hf download` filled
        shutil.rmtree(notes)
    hub.down = True
    assert start() == "b 1 9"


@pytest.mark.slow
def test_a_tied_models_weights_wait_for_the_cheap_checks(hub, python, tmp_path):
    tiny.write_checkpoint(hub.folder, tiny.BASE | {"tie_word_embeddings": True})
    script = "import jaxllm\ntry: jaxllm.LLM('org/open', max_model_len=9999)\n"
    assert "9" in python(script + "except jaxllm.JaxllmError as error: print(error)")
    cached = {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")}
    assert cached == {"config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.mark.slow_cases("variable", "usual file")
@pytest.mark.parametrize("way", ["variable", "usual file", "flag"])
def test_a_token_opens_a_gated_model(fetch, tmp_path, way):
    file = tmp_path / ("token" if way == "usual file" else "elsewhere")
    file.write_text("secret\n")
    ways = {"variable": {"HF_TOKEN": "secret"}, "flag": {"token_path": file, "HF_TOKEN": "other"}}
    assert fetch("org/gated", **ways.get(way, {})).startswith(COMMITS["main"])


@pytest.mark.slow_cases("*", but=["*is gated*"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/gated"], "org/gated is gated: .*HF_TOKEN"),
        (["org/opne"], "org/opne is not a folder.*check the spelling"),
        (["org/open", "v9"], "org/open has no revision 'v9'"),
        (["no/such/folder"], "neither a folder nor a hub id"),
        (["./absent"], "absent does not exist"),
        (["org/open", "", "absent.txt"], "cannot read absent.txt"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(fetch, arguments, message):
    assert re.fullmatch(f".*{message}.*", fetch(*arguments))


def test_a_quantized_checkpoint_is_planned_before_its_weights_download(hub, env):
    script = """
import jaxllm
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.models.weight_specs import describe_weight_specs
found = Checkpoint.open("org/open", "auto", None, None)
print(describe_weight_specs(found.weight_specs(found.model, None)))
print(*(file.name for file in found.source.folder.glob("*.safetensors")), sep=",")
print(jaxllm.load("org/open")[1]["layers_0"]["mlp"]["up_proj"]["weight"])
"""
    shutil.rmtree(hub.folder)
    quantized_files.write(hub.folder, "modelopt-FP8")  # whose settings have a file of their own
    config = json.loads((hub.folder / "config.json").read_text())
    tiny.write_json(hub.folder / "config.json", config | {"dtype": None})  # as gpt-oss's has none
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["FP8", "", "QuantizedWeight(FP8, (256, 128))"], done.stderr
