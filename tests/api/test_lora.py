"""Loading and unloading adapters while the server runs."""

import json

import jax
import pytest

from jaxllm import LLM
from tests import adapters, families
from tests.api.conftest import in_thread, send
from tests.api.test_faults import Gate
from tests.engine.test_adapters import greedy_tokens

FIRST, SECOND = "attention", "all-linear"
GREEDY = {"prompt": families.PROMPTS[0], "max_tokens": 24, "temperature": 0}
GREEDY_EXTRA = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    for name in adapters.OF_LLAMA:
        adapters.write_adapter(folder / name, name)
    return folder


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def roomy(folder, request):
    options = {
        "max_num_seqs": 2,
        "max_num_batched_tokens": 4,
        "tensor_parallel_size": request.param,
    }
    return LLM(families.write_checkpoint(folder / "base", "llama"), max_loras=2, **options)


@pytest.fixture
def server(roomy):
    with in_thread(roomy, allow_runtime_lora_updating=True) as running:
        yield running
    roomy._engine.adapters.by_name.clear()


def load(server, name, path, **others):
    body = {"lora_name": name, "lora_path": str(path), **others}
    response, data = send(server, "/v1/load_lora_adapter", body)
    return response.status if response.status == 200 else json.loads(data)["error"]["message"]


def unload(server, name):
    return send(server, "/v1/unload_lora_adapter", {"lora_name": name})[0].status


def start(server, model):
    return server.lenient.completions.create(
        model=model, stream=True, extra_body=GREEDY_EXTRA, **GREEDY
    )


def tokens(stream):
    return [token for chunk in stream for token in chunk.choices[0].token_ids]


def test_the_routes_are_off_unless_enabled(roomy, folder):
    with in_thread(roomy) as server:
        assert load(server, "a", folder / FIRST) == "Not Found"


def test_an_adapter_gives_pefts_tokens_with_no_compilation_and_no_old_prefix(server, folder):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for name in (FIRST, SECOND):  # under one name, and in one place
        assert load(server, "a", folder / name) == 200
        assert [model.id for model in server.client.models.list()] == ["tiny", "a"]
        assert tokens(start(server, "a")) == greedy_tokens(name)[0]
        assert tokens(start(server, "tiny")) == greedy_tokens(None)[0]
        assert [unload(server, "a"), unload(server, "a")] == [200, 404]
    assert send(server, "/v1/completions", GREEDY | {"model": "a"})[0].status == 404
    assert not [name for name in events if "compile" in name]


def test_a_running_request_keeps_its_adapter_and_its_place(server, folder, monkeypatch):
    gate = Gate(monkeypatch, server.engine.runner)
    load(server, "a", folder / FIRST)
    old = start(server, "a")
    assert "set load_inplace" in load(server, "a", folder / SECOND)
    assert load(server, "a", folder / SECOND, load_inplace=True) == 200
    assert "all 2 places for adapters are taken" in load(server, "b", folder / FIRST)
    new = start(server, "a")
    gate.allow(1000)
    assert [tokens(old), tokens(new)] == [greedy_tokens(name)[0] for name in (FIRST, SECOND)]
    assert load(server, "b", folder / FIRST) == 200


def test_what_does_not_fit_is_refused_and_changes_nothing(server, folder):
    weights = {
        name: array.repeat(9, axis=int("lora_B" in name)).copy()
        for name, array in adapters.tensors(FIRST).items()
    }
    rank = 9 * adapters.recorded(FIRST)["config"]["r"]
    wide = adapters.write_adapter(folder / "wide", FIRST, weights, r=rank)
    assert f"rank {rank}, and there is room for 16" in load(server, "a", wide)
    assert "no such folder" in load(server, "a", folder / "absent")
    assert "the model's own name" in load(server, "tiny", folder / FIRST)
    assert not server.engine.requests.adapters
