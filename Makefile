MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/ready
STAGE := build/stage
# Installs leave bytecode to be written on first use; without it, every start would take seconds more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint test-slow test-checkpoints notebooks check-gpu check-gpu-slow check-mosaic \
	check-mosaic-slow with-cuda check-card benchmark-gpu \
	check-metal check-metal-slow check-clients check-tunix check-install soak check-all

# ARGS goes to `jaxllm serve`: make serve ARGS="--port 8001"
serve: $(READY)
	"$(BIN)/jaxllm" serve "$(MODEL)" $(ARGS)

# ARGS goes to pytest. The files run in order, so that the tests of a folder share its fixtures.
test: $(READY)
	"$(BIN)/pytest" -n 2 --dist loadfile --no-loadscope-reorder --quick-compile $(ARGS)

# mypy and import-linter see the package as it is installed, with its folders in their places.
lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf $(STAGE) && mkdir -p $(STAGE)
	cp -R jaxllm $(STAGE) && cp -R api cpu_kernels metal_plugin pallas_kernels $(STAGE)/jaxllm
	cd $(STAGE) && "$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir ../mypy -p jaxllm
	cd $(STAGE) && "$(BIN)/python" -S -c "$$LINT_IMPORTS" "$(BIN)"/../lib/python*/site-packages

# Without `site`, the editable install cannot put the checkout in the staged copy's place.
export LINT_IMPORTS = import sys; sys.path.append(sys.argv[1]); from importlinter import cli; \
	sys.exit(cli.lint_imports("../../pyproject.toml", no_cache=True))

# The repeats that `test` leaves out: more families, backends, types and meshes.
test-slow: $(READY)
	"$(BIN)/pytest" -n 2 -m slow $(ARGS)

# The real models against recorded transformers outputs. Downloads 5.5 GB.
test-checkpoints: $(READY)
	"$(BIN)/pytest" -m checkpoints -rP $(ARGS)

# Prints the packages of an extra.
export EXTRA = import sys, tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])

# Runs the notebooks. ARGS=--inplace keeps their new outputs.
NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb))
notebooks: $(READY)
	"$(BIN)/pip" install --quiet --no-compile $$("$(BIN)/python" -c "$$EXTRA" notebooks)
	PATH="$(BIN):$$PATH" jupyter execute $(ARGS) $(NOTEBOOKS)

# Interprets the Triton kernels, and compiles both dialects to machine code. Needs no GPU.
# Mosaic takes one architecture in a process, and Hopper's is the default.
ARCHS ?= sm_80 sm_89 sm_100a sm_120a
MACHINE_CODE := $(addprefix tests/gpu/test_,mosaic_code.py sharded.py triton_code.py \
	triton_quantized.py)
define compile-kernels
JAX_PLATFORMS=cpu .venv-gpu/bin/pytest -n 2 $(MACHINE_CODE) $(1) $(ARGS)
for arch in $(ARCHS); do JAXLLM_TEST_ARCH=$$arch JAX_PLATFORMS=cpu \
	.venv-gpu/bin/pytest -n 2 tests/gpu/test_mosaic_code.py $(1) $(ARGS) || exit; done
endef
check-gpu: $(READY) .venv-gpu/ready
	"$(BIN)/pytest" -n 2 --quick-compile -m interpreted $(ARGS)
	$(call compile-kernels)

# Every quantized format at every choice of tiles, for each card.
check-gpu-slow: .venv-gpu/ready
	$(call compile-kernels,-m slow)

# Interprets the Mosaic kernels with race detection, on the newest jax. Needs no GPU.
KERNELS := tests/gpu/test_mosaic.py tests/ops/test_dense.py::test_norm \
	$(addprefix tests/ops/test_,experts.py gpu_quantized.py key_range.py paged.py recurrent.py sample.py) \
	--deselect tests/ops/test_recurrent.py::test_the_cpu_kernels
THOUSANDS_OF_ROWS := tests/ops/test_sample.py::test_draws_follow_the_distribution
check-mosaic: .venv-newest/ready
	JAXLLM_TEST_MOSAIC=1 .venv-newest/bin/pytest -n 2 -m 'not interpreted' $(KERNELS) \
		tests/gpu/test_benchmark.py --deselect $(THOUSANDS_OF_ROWS) $(ARGS)

# SmolLM2 on those kernels.
check-mosaic-slow: .venv-newest/ready
	.venv-newest/bin/pytest -n 2 -rP -m checkpoints tests/gpu/test_smollm2.py $(ARGS)

# These two need an NVIDIA card. CUDA=cuda12 is for drivers older than 580.
CUDA ?= cuda
with-cuda: $(READY)
	"$(BIN)/pip" install --quiet --no-compile $$("$(BIN)/python" -c "$$EXTRA" $(CUDA))

# Runs the kernels and whole models.
check-card: with-cuda
	JAXLLM_TEST_CARD=1 XLA_PYTHON_CLIENT_PREALLOCATE=false "$(BIN)/pytest" -n auto --maxprocesses 8 \
		tests/card $(addprefix tests/models/test_,families.py pooling.py vision.py) $(KERNELS) $(ARGS)

# Checks and measures the kernels and a server, and writes gpu-results.md.
benchmark-gpu: with-cuda
	"$(BIN)/python" benchmarks/gpu.py $(ARGS)

# The metal backend on the CPU and lowered for each plugin, and the NEON kernels. Needs no Mac.
CONFORMANCE := $(addprefix tests/ops/test_,dense.py paged.py key_range.py experts.py sample.py \
	quantized.py lora.py adjust.py)
check-metal: $(READY) .venv-metal/ready .venv-mps/ready
	JAXLLM_TEST_METAL=1 .venv-metal/bin/pytest -n 2 --quick-compile $(CONFORMANCE) tests/metal \
		-m 'not new_jax and not interpreted and not slow' $(ARGS)
	.venv-mps/bin/pytest -n 2 --quick-compile tests/metal -m 'new_jax and not slow' $(ARGS)
	"$(BIN)/pytest" tests/arm $(ARGS)

# Every family in the engine on `metal`, and the kernels built by gcc and for macOS.
check-metal-slow: $(READY) .venv-metal/ready .venv-mps/ready
	JAXLLM_TEST_METAL=1 .venv-metal/bin/pytest -n 2 $(CONFORMANCE) tests/metal \
		-m 'slow and not new_jax and not interpreted' $(ARGS)
	.venv-mps/bin/pytest -n 2 tests/metal -m 'slow and new_jax' $(ARGS)
	"$(BIN)/pip" install --quiet --no-compile ziglang
	"$(BIN)/pytest" tests/arm -m slow $(ARGS)

# The examples of the docs, the chat page in Chromium, HAProxy, Prometheus and schemathesis.
check-clients: $(READY) .venv-clients/ready
	.venv-clients/bin/pytest -rP tests/clients $(ARGS)

# Tunix's GRPO trainer on our rollout engine.
check-tunix: .venv-tunix/ready
	.venv-tunix/bin/pytest -rP tests/tunix $(ARGS)

# 2,000 mixed requests against a pool that is too small, and then hostile ones. ARGS goes to both
# scripts: a model, and flags for the server.
soak: $(READY)
	"$(BIN)/python" benchmarks/soak.py $(ARGS)
	"$(BIN)/python" benchmarks/hostile.py $(ARGS)

# ARGS names the checks of .ci/check-install; by default, all.
check-install: $(READY)
	.ci/check-install $(ARGS)

check-all: lint test test-slow test-checkpoints notebooks check-gpu check-gpu-slow check-mosaic \
	check-mosaic-slow check-metal check-metal-slow check-clients check-tunix check-install soak

$(READY): pyproject.toml cpu_kernels/CMakeLists.txt $(wildcard cpu_kernels/src/* cpu_kernels/src/*/*)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxllm needs Python 3.11 or later; choose one with PYTHON=")'
	@echo "Installing into .venv and compiling the kernels, which takes a few minutes"
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-compile --editable ".[dev]"
	touch $@

# uv is quicker than pip. It can also override the jax that Linux asks for, and fetch a Mac's wheel.
UV := UV_NATIVE_TLS=1 "$(BIN)/uv" --quiet

# The GPU checks use none of the C++ kernels.
.venv-gpu/ready: pyproject.toml | $(READY)
	python=$$(.ci/newer-python) && $(UV) venv --clear --python "$$python" .venv-gpu
	$(UV) pip install --python .venv-gpu -C wheel.cmake=false --editable ".[check-gpu]"
	touch $@

.venv-newest/ready: pyproject.toml | $(READY)
	python=$$(.ci/newer-python) && $(UV) venv --clear --python "$$python" .venv-newest
	$(UV) pip install --python .venv-newest -C wheel.cmake=false --editable ".[test]" "jax>=0.12.2"
	touch $@

# jax-metal's versions, without the plugin, and with the kernels that were built for .venv.
.venv-metal/ready: $(READY)
	$(UV) venv --clear --python "$(BIN)/python" .venv-metal
	printf '%s\n' $$("$(BIN)/python" -c "$$EXTRA" jax-metal) > .venv-metal/pins.txt
	$(UV) pip install --python .venv-metal --override .venv-metal/pins.txt \
		-C wheel.cmake=false --editable ".[test]" uv
	cp -R .venv/lib/python*/site-packages/jaxllm .venv/lib/python*/site-packages/_*jaxllm*.py \
		.venv-metal/lib/python*/site-packages
	touch $@

# jax-mps's versions, and its wheel in a folder where JAX does not look for plugins.
.venv-mps/ready: $(READY)
	python=$$(.ci/newer-python) && $(UV) venv --clear --python "$$python" .venv-mps
	printf '%s\n' $$("$(BIN)/python" -c "$$EXTRA" jax-mps) > .venv-mps/pins.txt
	$(UV) pip install --python .venv-mps --constraint .venv-mps/pins.txt \
		-C wheel.cmake=false --editable ".[test]"
	MACOSX_DEPLOYMENT_TARGET=14.0 $(UV) pip install --python .venv-mps --target .venv-mps/plugin \
		--python-platform aarch64-apple-darwin --constraint .venv-mps/pins.txt --no-deps jax-mps
	touch $@

# The outside programs get an environment of their own, so that their pins leave .venv alone.
.venv-clients/ready: $(READY)
	test -x .venv-clients/bin/pip || $(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --no-compile --editable ".[test,check-clients]"
	touch $@

.venv-tunix/ready: $(READY)
	python=$$(.ci/newer-python) && $(UV) venv --clear --python "$$python" .venv-tunix
	$(UV) pip install --python .venv-tunix --editable ".[test,tunix]"
	touch $@
