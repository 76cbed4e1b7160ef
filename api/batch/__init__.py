"""OpenAI's batch files, which `jaxllm run-batch` answers with no server."""
