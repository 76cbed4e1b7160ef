"""The HTTP server: OpenAI's protocol over the engine, on Litestar and uvicorn."""
