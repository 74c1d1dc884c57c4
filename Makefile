PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint requirements/pins.txt
STUBS := proto/rlhfuse_proto/v1

.PHONY: demo test lint generate check-generated bench

demo: .venv/.train
	@set -e; run=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/rlhfuse run examples/positive-reviews/grpo.yaml --output $$run; \
	$(BIN)/python examples/show_learning.py $$run

test: lint
	$(BIN)/pytest --numprocesses 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench JOB=path/to/job.yaml [ARGS="--set training.steps=6"]
bench: .venv/.bench
	$(BIN)/python benchmarks/versus_trl.py $(or $(JOB),examples/positive-reviews/grpo.yaml) $(ARGS)

generate: .venv/.train .venv-proto/.ready
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -Iproto $(STUBS)/*.proto \
		--python_out=proto --grpc_python_out=proto --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto
	$(BIN)/python -m rlhfuse.spec.reference > docs/manifest.md

check-generated: generate
	git diff --exit-code -- $(STUBS) docs/manifest.md

.venv/.train: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[train]'
	@touch $@

.venv/.%: requirements/%.txt .venv/.train
	$(BIN)/python $(INSTALL) --requirement $<
	@touch $@

# Apart from .venv: stubs from this old generator load on every protobuf that we support, and it pins an old one.
.venv-proto/.ready: requirements/proto.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
