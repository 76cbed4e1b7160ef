import re
from importlib.metadata import version

import pytest

from jaxllm import JaxllmError
from jaxllm.cli.doctor import doctor, probes
from jaxllm.ops.cpu.backend import CpuBackend


def test_the_report_has_what_a_bug_report_needs_and_no_secret(monkeypatch, capsys):
    monkeypatch.setenv("JAXLLM_API_KEY", "hunter2")
    monkeypatch.setattr(probes, "OUTS", 64)
    doctor()
    report = capsys.readouterr().out
    for text in (f"jax {version('jax')}", "because no accelerator", "cpu:0", "GB of RAM", "GB/s"):
        assert text in report
    assert re.search("Donation +in place", report)
    assert "JAXLLM_CACHE_DIR" in report
    assert "hunter2" not in report
    for kernel in ("paged_attention", "sample", "linear", "experts"):
        assert float(re.search(rf"{kernel}.* (\d\.\de.\d\d) +\d+\.\d\d\n", report)[1]) < 1e-5


def test_wrong_and_failing_kernels_are_named_and_the_others_still_run(
    monkeypatch, capsys, checkpoint
):
    monkeypatch.setattr(CpuBackend, "apply_rope", lambda _, queries, keys, *__: (queries, keys))
    monkeypatch.setattr(CpuBackend, "embed", lambda *_: 1 / 0)
    with pytest.raises(JaxllmError, match=r"the check failed: embed, apply_rope$"):
        doctor(str(checkpoint))
    assert re.search("(?s)FAILED: division by zero.*WRONG.*threefry", capsys.readouterr().out)
