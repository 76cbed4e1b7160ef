# From the top of the repository:
#   docker build -f deploy/Dockerfile -t jaxllm:cpu .
#   docker build -f deploy/Dockerfile -t jaxllm:cuda --build-arg EXTRAS=otel,cuda .
# JAX's wheels bring CUDA with them, so the host needs only its driver.
FROM python:3.12-slim AS build
ARG EXTRAS=otel
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
COPY . /source
# Without the last command, a failed build of the kernels would leave only the slow backend.
RUN python -m venv /opt/jaxllm \
    && /opt/jaxllm/bin/pip install --no-cache-dir "/source[${EXTRAS}]" \
    && /opt/jaxllm/bin/jaxllm doctor --backend cpu

FROM python:3.12-slim
COPY --from=build /opt/jaxllm /opt/jaxllm
RUN useradd --create-home --uid 1000 jaxllm && install -d -o jaxllm /cache
USER 1000
# Models and compiled programs are kept in /cache.
ENV PATH=/opt/jaxllm/bin:$PATH HF_HOME=/cache/huggingface JAXLLM_CACHE_DIR=/cache/jaxllm \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["jaxllm", "serve", "--host", "0.0.0.0"]
