"""Two real processes on loopback, each of which stands for a host."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from jaxllm.distributed import cluster
from jaxllm.text.tokenizer import Tokenizer
from tests import adapters, families, pooling, tiny, vision
from tests.helpers import JAXLLM, wait_until
from tests.mesh.models import write_wide
from tests.mesh.test_engine import on_one_device
from tests.models.test_pooling import expected as recorded_vectors

SMALL = "--max-num-seqs", 1, "--max-num-batched-tokens", 4
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


class Rank(subprocess.Popen):
    log = ""

    def expect(self, pattern):
        while not (found := re.search(pattern, self.log)):
            line = self.stderr.readline()
            assert line, f"no {pattern!r} in:\n{self.log}"
            self.log += line
        return found


@contextlib.contextmanager
def hosts(*commands, devices=1):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}"
    environment = os.environ | {"XLA_FLAGS": flags, "JAXLLM_NUM_THREADS": "1"}
    shared = ["--nnodes", 2, "--master-port", port, "--tensor-parallel-size", 2 * devices]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, command in enumerate(commands):
            words = map(str, [JAXLLM, "serve", *command, *shared, "--node-rank", rank, "--port", 0])
            ranks.append(Rank(list(words), stderr=subprocess.PIPE, text=True, env=environment))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        yield ranks


def client_of(leader):
    url = leader.expect(r"Serving .* at (http\S+)")[1]
    return openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=60)


def complete(client, prompt, model=None, max_tokens=24, **extra):
    extra["ignore_eos"] = True
    options = {"temperature": 0, "max_tokens": max_tokens, "logprobs": 0, "extra_body": extra}
    return client.completions.create(model=model, prompt=prompt, **options).choices[0]


def assert_tokens(choices, folder, expected):
    spell = Tokenizer(folder).spell
    assert [c.logprobs.tokens for c in choices] == [list(map(spell, row)) for row in expected]


def health(client):
    try:
        return urllib.request.urlopen(str(client.base_url).replace("/v1/", "/health")).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("how", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
def test_two_hosts_give_transformers_tokens_and_stop_together(folder, how):
    with hosts(*[[folder, *SMALL]] * 2) as (leader, follower):
        client = client_of(leader)
        replies = [complete(client, prompt) for prompt in families.PROMPTS]
        assert_tokens(replies, folder, families.recorded("llama")["greedy"])
        guided = complete(client, "a", max_tokens=3, structured_outputs={"regex": "[xy]{9}"})
        assert re.fullmatch("[xy]{3}", guided.text)
        biased = complete(client, [5], max_tokens=2, logit_bias={"7": 100})
        assert_tokens([biased], folder, [[7, 7]])
        for rank in (leader, follower):
            sockets = psutil.Process(rank.pid).net_connections()
            listening = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
            assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        leader.send_signal(how)
        assert (leader.wait(60), follower.wait(60)) == (0, 0)


@slow
def test_two_hosts_read_a_picture(tmp_path):
    with hosts(*[[vision.write_checkpoint(tmp_path, "qwen3_vl"), *SMALL]] * 2) as (leader, _):
        picture = {"url": vision.data_url(vision.picture(30, 50))}
        parts = [{"type": "image_url", "image_url": picture}]
        parts.append({"type": "text", "text": "What is this?"})
        reply = client_of(leader).chat.completions.create(
            model=None,
            messages=[{"role": "user", "content": parts}],
            temperature=0,
            max_tokens=vision.NEW_TOKENS,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
    assert reply.choices[0].token_ids == vision.recorded("qwen3_vl")["replies"][0]["tokens"]


@slow
def test_two_hosts_embed(tmp_path):
    with hosts(*[[pooling.write_checkpoint(tmp_path, "bert")]] * 2) as (leader, _):
        (entry,) = client_of(leader).embeddings.create(model=None, input=pooling.TEXTS[0]).data
    np.testing.assert_allclose(entry.embedding, recorded_vectors("bert", "plain")[0], atol=2e-5)


@slow
def test_ranks_listen_on_the_master_address_alone(folder):
    with hosts(*[[folder, *SMALL, "--master-addr", "127.0.0.2"]] * 2) as (leader, _):
        client_of(leader)
        sockets = psutil.Process(leader.pid).net_connections()
        listening = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
        assert listening == {"127.0.0.1", "127.0.0.2"}


@slow
def test_hosts_with_two_devices_each_swap_fork_and_idle(tmp_path):
    wide, prompts = write_wide(tmp_path, "llama"), [tiny.TOKENS[i : i + 47] for i in range(4)]
    expected = on_one_device(wide, prompts).tokens.tolist()
    command = [wide, "--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--num-blocks", 7]
    with hosts(*[[*command, "--swap-space", 0.01]] * 2, devices=2) as (leader, _):
        client = client_of(leader)
        time.sleep(2 * cluster.PATIENCE * cluster.BEAT_SECONDS)
        options = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "n": 2}
        extra = {"ignore_eos": True}
        reply = client.completions.create(model=None, prompt=prompts, extra_body=extra, **options)
        assert_tokens(reply.choices, wide, [row for row in expected for _ in range(2)])
        metrics = urllib.request.urlopen(str(client.base_url).replace("/v1/", "/metrics")).read()
        assert float(re.search(rb"\njaxllm:num_preemptions_total\S* (\S+)", metrics)[1]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "busy"),
    [
        (signal.SIGKILL, True),
        pytest.param(signal.SIGKILL, False, marks=slow),
        pytest.param(signal.SIGTERM, False, marks=slow),
        pytest.param(signal.SIGSTOP, True, marks=slow),  # as if its cable were pulled
    ],
)
def test_a_lost_follower_fails_requests_and_health_and_ends_the_leader(folder, how, busy):
    with hosts(*[[folder, *SMALL]] * 2) as (leader, follower), ThreadPoolExecutor() as pool:
        client = client_of(leader)
        assert health(client) == 200
        if busy:
            endless = {"prompt": [[5]] * 100, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(model=None, stream=True, **endless)
            next(stream)
            rest = pool.submit(list, stream)
        follower.send_signal(how)
        wait_until(lambda: health(client) == 503)
        with pytest.raises(openai.InternalServerError, match="the engine has stopped"):
            complete(client, "a")
        if busy:
            with pytest.raises(openai.APIError, match=r"step failed|engine has stopped"):
                rest.result(60)
        assert leader.wait(60) == 1
        follower.send_signal(signal.SIGCONT)
        assert follower.wait(60) != 0


@slow
def test_a_lost_leader_ends_the_follower(folder):
    with hosts(*[[folder, *SMALL]] * 2) as (leader, follower):
        client_of(leader)
        leader.kill()
        assert follower.wait(60) != 0


@slow
@pytest.mark.parametrize("difference", ["options", "config", "weights", "lora"])
def test_ranks_that_differ_say_how(folder, tmp_path, difference):
    first, second = [folder], [folder, "--block-size", 32]
    message = "in --block-size: rank 0 has 16, and rank 1 has 32"
    if difference == "config":
        second = [tiny.write_checkpoint(tmp_path, tiny.BASE | {"num_hidden_layers": 1})]
        message = "in the model's num_hidden_layers: rank 0 has 2, and rank 1 has 1"
    elif difference == "weights":
        second, message = [tiny.write_checkpoint(tmp_path)], "in their weights"
    elif difference == "lora":
        paths = (adapters.write_adapter(tmp_path / name, name) for name in adapters.OF_LLAMA[:2])
        first, second = ([folder, "--lora-modules", f"own={path}"] for path in paths)
        message = "in their adapters"
    with hosts(first, second) as ranks:
        for rank in ranks:
            rank.expect(f"jaxllm: error: .*the ranks differ {message}")
            assert rank.wait(60) == 1


@slow
def test_a_rank_that_cannot_start_ends_the_other(folder, tmp_path):
    with hosts([folder], [tmp_path]) as (leader, follower):
        leader.expect("jaxllm: error: rank 1 has stopped: .*config.json")
        assert (leader.wait(60), follower.wait(60)) == (1, 1)
