"""The HTTP server: OpenAI's and Anthropic's protocols over the engine, on Litestar and uvicorn."""
