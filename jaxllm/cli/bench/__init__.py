"""`jaxllm bench`."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from jaxllm.cli.arguments import EngineFlags, ModelName
from jaxllm.cli.bench.measurement import Measurement
from jaxllm.cli.bench.workload import Workload
from jaxllm.errors import JaxllmError
from jaxllm.options import EngineOptions

app = App(name="bench", help="Measure speed.")


@app.command
def serve(
    *,
    base_url: str = "http://127.0.0.1:8000",
    model: str | None = None,
    api_key: Annotated[str | None, Parameter(env_var="OPENAI_API_KEY")] = None,
    workload: Annotated[Workload, Parameter(name="*")] = Workload(),  # noqa: B008
    output_json: Path | None = None,
) -> None:
    """Measure any OpenAI-compatible server with streamed completions of random tokens.

    Parameters
    ----------
    base_url
        The server, with or without /v1.
    model
        The model to ask for. By default, the first that the server lists.
    api_key
        Sent as a bearer token.
    output_json
        Also write the results to this file.
    """
    from jaxllm.cli.bench import client

    _check_output(output_json)
    _report(asyncio.run(client.measure(base_url, workload, model, api_key)), output_json)


@app.command
def throughput(
    model: ModelName,
    /,
    *,
    workload: Annotated[Workload, Parameter(name="*")] = Workload(),  # noqa: B008
    options: EngineFlags = EngineOptions(),  # noqa: B008
    profile: Path | None = None,
    output_json: Path | None = None,
) -> None:
    """Measure the engine in this process, with the same requests and no HTTP.

    Parameters
    ----------
    profile
        Write a JAX profiler trace of the requests to this folder, for Perfetto or XProf.
    output_json
        Also write the results to this file.
    """
    from jaxllm.cli.bench import local
    from jaxllm.engine.startup import start_engine

    _check_output(output_json)
    if profile:
        with contextlib.suppress(OSError):
            profile.mkdir(parents=True, exist_ok=True)
        if not (profile.is_dir() and os.access(profile, os.W_OK)):
            raise JaxllmError(f"--profile {profile} is not a writable folder")
    engine = start_engine(model, options)
    _report(asyncio.run(local.measure(engine, model, workload, profile)), output_json)
    if profile:
        print(f"The trace is in {profile / 'plugins' / 'profile'}")


def _check_output(file: Path | None) -> None:
    if file and (file.is_dir() or not os.access(file.parent, os.W_OK)):
        raise JaxllmError(f"--output-json {file} is not a file in a writable folder")


def _report(measurement: Measurement, file: Path | None) -> None:
    from jaxllm.cli.bench import report

    summary = report.summarize(measurement)
    report.show(summary)
    if file:
        file.write_text(json.dumps(summary, indent=2) + "\n")
    if measurement.errors:
        raise JaxllmError(
            f"{len(measurement.errors)} of the requests failed; the first: {measurement.errors[0]}"
        )
