"""The arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from jaxllm.options import EngineOptions

MODEL_HELP = "A Hugging Face hub id, a folder, a .gguf file, or owner/name:file.gguf on the hub."
ModelName = Annotated[str, Parameter(help=MODEL_HELP)]
Seed = Annotated[int | None, Parameter(help="Seeds the sampling of requests that have no seed.")]
EngineFlags = Annotated[EngineOptions, Parameter(name="*")]
