"""The arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from jaxllm.options import EngineOptions

MODEL_HELP = "A Hugging Face hub id, a folder, a .gguf file, or owner/name:file.gguf on the hub."
ModelName = Annotated[str, Parameter(help=MODEL_HELP)]
EngineFlags = Annotated[EngineOptions, Parameter(name="*")]
