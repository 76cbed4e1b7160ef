"""`jaxllm run-batch`. Most tests give it an engine that has started already."""

import json
import subprocess
import tracemalloc

import pytest

from jaxllm import JaxllmError, SamplingParams
from jaxllm.api.batch.files import BatchInput, BatchOutput, Result
from jaxllm.cli.run_batch import BatchOptions, run_batch
from tests.helpers import JAXLLM, assert_empty, reschedule, wait_until

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def line(custom_id, url="/v1/completions", **body):
    body = GREEDY | (body or {"prompt": f"Number {custom_id}"})
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results(file):
    records = list(map(json.loads, file.read_text().splitlines()))
    return sorted(records, key=lambda record: int(record["id"].rpartition("_")[2]))


@pytest.fixture
def run(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.startup.start_engine", lambda *_: llm._engine)

    def run(text, output="out", model="tiny"):
        (tmp_path / "in").write_bytes(text.encode())
        run_batch(
            model, batch=BatchOptions(input_file=tmp_path / "in", output_file=tmp_path / output)
        )
        return results(tmp_path / output)

    return run


def test_results_equal_the_llms_and_a_bad_line_gets_its_own_error(run, llm):
    scheduler, chat = reschedule(llm, seqs=2), [{"role": "user", "content": "Hi"}]
    good = [line(str(number)) for number in range(9)]
    good.append(line("chat", "/v1/chat/completions", messages=chat, n=2, stream=True))
    bad = {
        "not json": "request 11: the body is not valid JSON",
        '{"url": "/v1/completions"}': "request 12: invalid request: Object missing",
        line("a", "/v1/files"): "the url is '/v1/files'",
        line("b", prompt="a" * 600): "maximum context length",
        line("c", prompt="a", model="other"): "'other' is not served",
        line("d", "/v1/embeddings", input="a"): "needs an embedding model",
        line("e", prompt="a" * (17 << 20)): "over 16 MiB",
    }
    records = run("\n".join([*good, *bad, line("last")]))
    params = SamplingParams(**GREEDY)
    expected = llm.generate([f"Number {number}" for number in range(9)], params)
    bodies = [record["response"]["body"] for record in records]
    assert [b["choices"][0]["text"] for b in bodies[:9]] == [r.outputs[0].text for r in expected]
    reply = llm.chat(chat, params)[0].outputs[0].text
    assert [choice["message"]["content"] for choice in bodies[9]["choices"]] == [reply] * 2
    assert [r["custom_id"] for r in records[9:]] == ["chat", None, None, *"abcd", None, "last"]
    for record, message in zip(records[10:-1], bad.values(), strict=True):
        assert message in record["error"]["message"]
        assert record["response"]["status_code"] in (400, 404)
    assert (records[-1]["error"], records[-1]["response"]["status_code"]) == (None, 200)
    assert_empty(scheduler)


def test_a_run_that_was_cut_anywhere_is_finished_from_the_input_as_any_editor_saves_it(
    run, tmp_path
):
    lines = [line(str(number)) for number in range(3)]
    ids = [record["id"] for record in run("\n".join(lines))]
    whole = (tmp_path / "out").read_bytes()
    second = whole.index(b"\n") + 1
    for size in (0, 3, 60, second - 1, second, second + 9, len(whole) - 1, len(whole)):
        (tmp_path / "out").write_bytes(whole[:size])
        assert [record["id"] for record in run("\ufeff" + "\r\n\r\n".join(lines) + "\r\n ")] == ids
        assert (tmp_path / "out").read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_no_other_file_is_written_to(run, tmp_path):
    run(line("a"))
    own = (tmp_path / "out").read_bytes()
    for content, text, model in [
        (b"My notes", line("a"), "tiny"),
        (own, line("b"), "tiny"),
        (own, line("a"), "another"),
        (own + b"My notes", line("a"), "tiny"),
        (own * 2, line("a"), "tiny"),
    ]:
        (tmp_path / "out").write_bytes(content)
        with pytest.raises(JaxllmError, match="is not the output of this input"):
            run(text, model=model)
        assert (tmp_path / "out").read_bytes() == content
    with pytest.raises(JaxllmError, match="is not the output"):
        run(line("a"), output="in")
    writing = BatchOutput.open(tmp_path / "new", BatchInput.scan(tmp_path / "in"), "tiny")
    with writing, pytest.raises(JaxllmError, match="another run is writing"):
        run(line("a"), output="new")


def test_a_run_in_which_all_fail_says_so(run):
    with pytest.raises(JaxllmError, match=r"1 of the 1 results .* are errors, .*gpt-4o"):
        run(line("a", prompt="a", model="gpt-4o"))


def test_the_files_are_not_held(tmp_path):
    (tmp_path / "in").write_text(f"{line('a', prompt='a' * 1000)}\n" * 2000)
    tracemalloc.start()
    requests = BatchInput.scan(tmp_path / "in")
    for _ in range(2):
        with BatchOutput.open(tmp_path / "out", requests, "tiny") as output:
            for number, data in requests.lines():
                if not output.has(number):
                    output.write(Result(number, "a", 200, {"text": data.decode()}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output.num_done == 2000
    assert peak < (tmp_path / "in").stat().st_size / 4


@pytest.mark.slow
def test_a_batch_that_is_killed_twice_ends_with_one_result_for_each_line(checkpoint, tmp_path):
    requests, output = tmp_path / "in", tmp_path / "out"
    requests.write_text("\n".join(line(str(number)) for number in range(10_000)))
    command = [JAXLLM, "run-batch", "-i", requests, "-o", output, "--model", checkpoint]
    for size in (500_000, 2_000_000):
        with subprocess.Popen(command) as process:
            wait_until(lambda size=size: output.exists() and output.stat().st_size > size)
            process.kill()
        assert output.read_bytes().count(b"\n") < 10_000
    subprocess.run(command, check=True)
    assert [record["custom_id"] for record in results(output)] == list(map(str, range(10_000)))
