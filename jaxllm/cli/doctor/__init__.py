"""`jaxllm doctor`."""

from typing import Literal

from jaxllm.errors import JaxllmError


def doctor(
    model: str | None = None,
    /,
    *,
    backend: str = "auto",
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto",
) -> None:
    """Check this machine and each kernel, and print what a bug report needs.

    Parameters
    ----------
    model
        A hub id, a folder or a GGUF file whose shapes to check. Its weights are not loaded.
    backend
        As for jaxllm serve.
    dtype
        As for jaxllm serve.
    """
    from jaxllm.cli.doctor.report import Report

    report = Report(model, backend, dtype)
    for line in report.lines():
        print(line, flush=True)  # if a kernel crashes, the lines before it are out
    if report.faults:
        raise JaxllmError(f"the check failed: {', '.join(report.faults)}")
