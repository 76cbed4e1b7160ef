"""`jaxllm run-batch`."""

import logging
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from jaxllm.api.catalog import Catalog
from jaxllm.cli.arguments import EngineFlags, ModelName, Seed
from jaxllm.errors import JaxllmError
from jaxllm.options import SEVERAL, EngineOptions
from jaxllm.progress import progress

log = logging.getLogger(__name__)

REPORT_SECONDS = 30  # in a log file, which shows no progress bar


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    input_file: Annotated[Path, Parameter(alias="-i")]
    """An OpenAI batch file: one request on each line, as JSON."""
    output_file: Annotated[Path, Parameter(alias="-o")]
    """Gets one result on each line. If a run was cut short, the same command finishes it."""
    served_model_name: Annotated[tuple[str, ...], SEVERAL] = ()
    """The names that the requests may ask for, as in jaxllm serve. By default, MODEL."""


OPTIONS = BatchOptions, EngineOptions


def run_batch(
    model: ModelName,
    *,
    batch: Annotated[BatchOptions, Parameter(name="*")],
    options: EngineFlags = EngineOptions(),  # noqa: B008
    seed: Seed = None,
) -> None:
    """Answer the requests of an OpenAI batch file, with no server."""
    from jaxllm.api.batch.files import BatchInput, BatchOutput
    from jaxllm.api.batch.running import BatchRunner
    from jaxllm.engine.startup import start_engine

    catalog = Catalog(batch.served_model_name or [model], options.adapters)
    requests = BatchInput.scan(batch.input_file.expanduser())
    with BatchOutput.open(batch.output_file.expanduser(), requests, model) as output:
        if output.num_done:
            log.info(f"{output.path} has {output.num_done:,} of the {requests.count:,} results")
        if left := requests.count - output.num_done:
            runner = BatchRunner(start_engine(model, replace(options, seed=seed)), catalog)
            lines = (line for line in requests.lines() if not output.has(line.number))
            next_report = math.inf if sys.stderr.isatty() else time.monotonic() + REPORT_SECONDS
            for result in progress(runner.run(lines), "Requests", left):
                output.write(result)
                if time.monotonic() > next_report:
                    log.info(f"{output.num_done:,} of {requests.count:,} results are written")
                    next_report = time.monotonic() + REPORT_SECONDS
    if not output.num_failed:
        log.info(f"All {requests.count:,} results are in {output.path}")
        return
    failures = (
        f"{output.num_failed:,} of the {requests.count:,} results in {output.path} are errors"
    )
    if output.num_failed == requests.count:
        raise JaxllmError(f"{failures}, such as: {output.first_error}. Delete it to try again")
    log.warning(f"{failures}, such as: {output.first_error}")
