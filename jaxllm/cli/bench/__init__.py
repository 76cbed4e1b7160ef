"""`jaxllm bench`."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from jaxllm.cli.bench.workload import Workload
from jaxllm.errors import JaxllmError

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
    from jaxllm.cli.bench import client, report

    if output_json and (output_json.is_dir() or not os.access(output_json.parent, os.W_OK)):
        raise JaxllmError(f"--output-json {output_json} is not a file in a writable folder")
    run = asyncio.run(client.measure(base_url, workload, model, api_key))
    summary = report.summarize(run)
    report.show(summary)
    if output_json:
        output_json.write_text(json.dumps(summary, indent=2) + "\n")
    if run.errors:
        raise JaxllmError(f"{len(run.errors)} of the requests failed; the first: {run.errors[0]}")
