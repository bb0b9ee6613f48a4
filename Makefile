PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
TORCHRUN := OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1

.PHONY: demo docs test test-cpu test-sim test-gpu test-slow test-newest lint bench bench-host bench-gpu bench-shard bench-stats bench-memory bench-growth bench-link bench-check bench-batches bench-parts bench-checkpoints bench-survive bench-large bench-startup

# One stamp for each extra, so that the demo does not install the frameworks that the tests use.
.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@

demo: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 examples/convnet.py

# In a venv of its own, which needs no torch, and which pip can fill while it also fills the other.
site/venv/has-docs: pyproject.toml
	test -x site/venv/bin/python || $(PYTHON) -m venv site/venv
	site/venv/bin/pip install --quiet $$(site/venv/bin/python -c \
		"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['docs'])")
	touch $@

docs: site/venv/has-docs
	site/venv/bin/python tools/stage_docs.py
	site/venv/bin/zensical build --clean --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site/html"

test: test-cpu test-sim

test-cpu: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2

test-sim: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2 --device sim

# With the Python that is there, since a GPU host has its own torch and may have no network.
test-gpu:
	$(PYTHON) tests/run_gpu_suite.py $(ARGS)

# The newest torch brings gigabytes of CUDA's libraries, so CI stays on the one above.
test-newest:
	test -x build/newest/bin/python || $(PYTHON) -m venv build/newest
	build/newest/bin/pip install --quiet --upgrade uv
	build/newest/bin/uv pip install --quiet --python build/newest --upgrade-package torch --editable ".[dev]"
	build/newest/bin/python -c "import torch; print('torch', torch.__version__)"
	build/newest/bin/pytest -q -n 2

test-slow: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2 -m slow
	$(BIN)/pytest -q -n 2 -m slow --device sim

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/compare.py $(ARGS)

bench-host: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/host.py $(ARGS)

# With the Python that is there. It needs torchvision, transformers and peft.
bench-gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

bench-shard: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/compare.py --suite adamw mlp transformer tiny --blocks 15
	$(TORCHRUN) --nproc-per-node 2 benchmarks/compare.py --suite muon small-mlp --blocks 7 --steps 1

bench-stats: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/straggler.py
	$(TORCHRUN) --nproc-per-node 4 benchmarks/straggler.py

# With this setting glibc gives every big block back when it is freed, so resident memory is what is in use.
bench-memory: $(VENV)/has-examples
	MALLOC_MMAP_THRESHOLD_=65536 $(TORCHRUN) --nproc-per-node 2 benchmarks/compare.py --blocks 1 --steps 2 $(ARGS)

bench-growth: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/compare.py mlp mlp-x10 tiny tiny-x10 --blocks 5 --steps 2
	$(TORCHRUN) --nproc-per-node 4 benchmarks/compare.py mlp tiny --blocks 5 --steps 2
	$(TORCHRUN) --nproc-per-node 8 benchmarks/compare.py mlp tiny --blocks 5 --steps 2

bench-link: $(VENV)/has-examples
	$(BIN)/python benchmarks/link.py --rate 1gbit mlp transformer supernet --blocks 7 --steps 2 --bucket-mb 1 25
	$(BIN)/python benchmarks/link.py --rate 1gbit recommender encoder --blocks 7 --steps 2
	$(BIN)/python benchmarks/link.py --rate 1gbit --suite bf16 mlp transformer --blocks 7 --steps 2
	$(BIN)/python benchmarks/link.py --rate 1gbit --suite compiled transformer --blocks 7 --steps 2

bench-batches: $(VENV)/has-dev
	$(TORCHRUN) --nproc-per-node 2 benchmarks/batches.py $(ARGS)

bench-startup: $(VENV)/has-examples
	$(BIN)/python benchmarks/startup.py $(ARGS)

bench-parts: $(VENV)/has-examples
	$(TORCHRUN) --nproc-per-node 2 benchmarks/parts.py bitwise balance loop purity map
	INSTEP_TRANSPORT=group $(TORCHRUN) --nproc-per-node 2 benchmarks/parts.py bitwise loop map

# It downloads a small encoder.
bench-large: $(VENV)/has-dev
	$(TORCHRUN) --nproc-per-node 2 benchmarks/large_jobs.py recompute auto
	MALLOC_MMAP_THRESHOLD_=65536 $(TORCHRUN) --nproc-per-node 2 benchmarks/large_jobs.py recompute --peaks
	$(TORCHRUN) --nproc-per-node 4 benchmarks/large_jobs.py fsdp
	MALLOC_MMAP_THRESHOLD_=65536 $(TORCHRUN) --nproc-per-node 4 benchmarks/large_jobs.py fsdp map --peaks
	MALLOC_MMAP_THRESHOLD_=65536 $(TORCHRUN) --nproc-per-node 2 benchmarks/load_memory.py

bench-check: $(VENV)/has-examples
	$(BIN)/python benchmarks/checker.py

bench-checkpoints: $(VENV)/has-examples
	MALLOC_MMAP_THRESHOLD_=65536 $(TORCHRUN) --nproc-per-node 2 benchmarks/checkpoints.py $(ARGS)

bench-survive: $(VENV)/has-examples
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/survive.py $(ARGS)
