PYTHON ?= python3
BIN := .venv/bin

.PHONY: test tools bench bench-gpu sanitize

test: .venv/installed tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n 2 --dist loadfile
	@# The README's first command, with the newest dependencies and no extras.
	$(PYTHON) -m venv --clear build/plain
	build/plain/bin/pip install -q .
	build/plain/bin/castiron run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" | grep Paris

# Debian's, for tests that are skipped without them: the plan page, C exports, AArch64, and ranks on two hosts.
tools:
	@(for tool in chromium cc valgrind qemu-aarch64 aarch64-linux-gnu-gcc ip; do command -v $$tool || exit; done) >/dev/null \
		|| { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium \
			gcc libc6-dev valgrind qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross iproute2; } >/dev/null \
		|| echo "Could not install the tools that some tests need, so those will be skipped."

bench: .venv/installed
	$(BIN)/pip install -q --no-deps -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.generation
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.gguf_accuracy
	$(BIN)/python -m benchmarks.block_formats
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.c_export

# These need a GPU. The first needs a CUDA build of PyTorch too, and the second the CUDA toolkit.
bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu.speed
	$(BIN)/python -m benchmarks.gpu.accuracy
	$(BIN)/python -m benchmarks.ops --device cuda
	$(BIN)/python -m benchmarks.block_formats --device cuda
	$(BIN)/python -m benchmarks.serving --device cuda

sanitize: .venv/installed
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/pytest -q tests/test_gpu_kernels.py -m 'not gpu' || exit; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test]'
	touch $@
