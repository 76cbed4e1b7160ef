"""vLLM's options that are not ours: other spellings, those that we lack, and those of no effect.

An option that is in no table here, and is not our own, is refused.
"""

from jaxllm.cli.vllm.syntax import Arity

SPELLINGS = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpl": "--data-parallel-size-local",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-i": "--input-file",
    "-n": "--nnodes",
    "-o": "--output-file",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--enable-log-requests": "--log-requests",
    "--no-enable-log-requests": "--no-log-requests",
    "--num-gpu-blocks-override": "--num-blocks",
}

# These only tune vLLM's internals or its log, or ask for what jaxllm does anyway.
IDLE_SWITCHES = """
    calculate-kv-scales disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
    disable-log-requests disable-mm-preprocessor-cache enable-auto-tool-choice
    enable-chunked-prefill enable-dbo enable-eplb enable-flashinfer-autotune enable-lora
    enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking
    enable-tokenizer-info-endpoint enforce-eager fully-sharded-loras skip-mm-profiling
    trust-remote-code use-tqdm-on-load use-v2-block-manager
""".split()  # noqa: SIM905
IDLE_VALUES = """
    additional-config all2all-backend api-server-count attention-backend attention-config
    chat-template-content-format code-revision collect-detailed-traces compilation-config
    config-format cpu-offload-gb decode-context-parallel-size distributed-executor-backend
    eplb-config guided-decoding-backend kernel-config kv-cache-memory-bytes kv-offloading-backend
    kv-offloading-size linear-backend long-prefill-token-threshold lora-dtype mamba-backend
    mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-ssm-cache-dtype
    max-cudagraph-capture-size max-log-len max-logprobs max-long-partial-prefills
    max-num-partial-prefills max-parallel-loading-workers max-seq-len-to-capture
    mm-encoder-attn-backend mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type
    model-impl model-loader-extra-config moe-backend num-scheduler-steps optimization-level
    performance-mode prefix-caching-hash-algo reasoning-parser-plugin safetensors-load-strategy
    stream-interval tool-parser-plugin uvicorn-log-level video-pruning-rate
""".split()  # noqa: SIM905
IDLE_LISTS = ["cuda-graph-sizes", "cudagraph-capture-sizes", "ignore-patterns"]
# `values.py` turns these into our own options.
CONVERTED = """
    config data-parallel-size download-dir hf-token kv-transfer-config max-cpu-loras
    media-io-kwargs model pipeline-parallel-size rope-scaling rope-theta
""".split()  # noqa: SIM905

OFF = ("false",)
LOADERS = "auto", "fastsafetensors", "gguf", "hf", "mistral", "runai_streamer", "safetensors"
DECIDES = "the checkpoint decides what kind of model it is"
NO_CODE = "jaxllm runs no code that the command line names"
REPLICAS = "share one engine among hosts with --nnodes, or start replicas behind a router"
#: These change results or security. Each has the values that change nothing, and else its reason.
LACKING: dict[str, tuple[tuple[str, ...], str]] = {
    "allow-credentials": (OFF, "pages send the API key in a header, and no cookies"),
    "allowed-headers": (('["*"]',), "an allowed origin may send any header"),
    "allowed-methods": (('["*"]',), "an allowed origin may use any method"),
    "convert": (("auto", "none"), DECIDES),
    "disable-sliding-window": (OFF, "a model always attends as its config says"),
    "enable-force-include-usage": (OFF, "ask for usage in each request's stream_options"),
    "enable-prompt-embeds": (OFF, "a prompt is text, token ids or images"),
    "enable-sleep-mode": (OFF, "the weights stay on the device"),
    "enable-ssl-refresh": (OFF, "restart the server when its certificate changes"),
    "load-format": (LOADERS, "weights are read from safetensors or GGUF files"),
    "omni": (OFF, "it is vLLM-Omni's, and jaxllm makes no images, video or speech"),
    "pooler-config": ((), "pooling comes from the checkpoint's sentence-transformers files"),
    "reasoning-config": ((), "name the format with --reasoning-parser"),
    "response-role": (("assistant",), "a reply is always the assistant's"),
    "return-tokens-as-token-ids": (OFF, "ask for return_token_ids in each request"),
    "runner": (("auto", "generate", "pooling"), DECIDES),
    "scheduling-policy": (("fcfs",), "requests have fair shares, and no priorities"),
    "skip-tokenizer-init": (OFF, "the tokenizer is always loaded"),
    "task": (("auto", "classify", "embed", "embedding", "generate", "score"), DECIDES),
    "tokenizer-mode": (("auto", "hf", "slow"), "tokenizer.json is always used"),
    "tool-server": ((), "the server runs no tools; the client must"),
    "trust-request-chat-template": (OFF, "a request cannot bring its own template"),
    "uds": ((), "the server listens on TCP only"),
    **dict.fromkeys(("ssl-ciphers", "ssl-crl"), ((), "TLS has Python's defaults; use a proxy")),
    **dict.fromkeys(("logits-processors", "middleware", "worker-cls"), ((), NO_CODE)),
    **dict.fromkeys(
        ("hf-config-path", "tokenizer", "tokenizer-revision"),
        ((), "the config and the tokenizer are those beside the weights"),
    ),
    **{
        f"data-parallel-{part}": ((), REPLICAS)
        for part in ("address", "rank", "rpc-port", "size-local", "start-rank")
    },
}

ARITIES = {
    **dict.fromkeys((*IDLE_SWITCHES, "headless"), Arity.SWITCH),
    **dict.fromkeys((*IDLE_VALUES, *CONVERTED), Arity.ONE),
    **{name: Arity.SWITCH if own[0] == OFF else Arity.ONE for name, own in LACKING.items()},
    **dict.fromkeys((*IDLE_LISTS, "logits-processors"), Arity.SEVERAL),
}
