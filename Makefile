PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint requirements/pins.txt
STUBS := proto/rlhfuse_proto/v1
CRD := charts/rlhfuse/files/rlhfjobs.yaml

TAG ?= $(shell sed -n 's/^appVersion: //p' charts/rlhfuse/Chart.yaml)
IMAGES ?= operator cpu cuda
BUILD_IMAGE ?= docker build
PUSH_IMAGE ?= docker push
IMAGE_ARGUMENTS_operator := --build-arg EXTRA=operator
# The full base image has the C compiler that vLLM's Triton kernels need at run time.
IMAGE_ARGUMENTS_cuda := --build-arg BASE_IMAGE=python:3.12-bookworm --build-arg EXTRA=engines --build-arg PINS=cuda
IMAGE_ARGUMENTS_cpu := --build-arg TORCH_BACKEND=cpu

.PHONY: demo test test-cluster test-engines test-gpu lint generate check-generated images bench bench-gpu bench-fusion bench-pipelines bench-cluster

demo: .venv/.train
	@set -e; run=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/rlhfuse run examples/positive-reviews/grpo.yaml --output $$run; \
	$(BIN)/python examples/show_learning.py $$run

test: lint
	$(BIN)/pytest --numprocesses 2 --ignore tests/cluster --ignore tests/engines

test-cluster: .venv/.dev
	.ci/with-cluster $(BIN)/pytest tests/cluster $(ARGS)

test-engines: .venv-engines/.ready
	.venv-engines/bin/python -m pytest --numprocesses 2 tests/engines $(ARGS)

test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"make test-gpu needs a GPU, and torch {torch.__version__} finds none")'
	$(BIN)/pytest -m gpu --ignore tests/cluster --ignore tests/engines $(ARGS)

# make images REGISTRY=registry.example.com/you [IMAGES="operator cpu"] [TAG=...]
images: $(IMAGES:%=image-%)

image-%:
	$(if $(REGISTRY),,$(error set REGISTRY, as in: make images REGISTRY=registry.example.com/you))
	$(BUILD_IMAGE) --file docker/Dockerfile $(IMAGE_ARGUMENTS_$*) --tag $(REGISTRY)/rlhfuse-$*:$(TAG) .
	$(PUSH_IMAGE) $(REGISTRY)/rlhfuse-$*:$(TAG)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench JOB=path/to/job.yaml [ARGS="--set training.steps=6"]
bench: .venv/.bench
	$(BIN)/python benchmarks/versus_trl.py $(or $(JOB),examples/positive-reviews/grpo.yaml) $(ARGS)

# make bench-gpu [ARGS="--shapes 3B 8B --set workers.trainer.replicas=8"]
bench-gpu: .venv/.train
	$(BIN)/python benchmarks/on_gpu.py $(ARGS)

# make bench-fusion JOB=path/to/job.yaml [ARGS="--variants unfused fused --rounds 3"]
bench-fusion: .venv/.dev
	$(BIN)/python benchmarks/fusion.py $(or $(JOB),benchmarks/heavy-tail/job.yaml) $(ARGS)

# make bench-pipelines JOB=path/to/job.yaml [ARGS="--variants serial fused whole --rounds 3"]
bench-pipelines: .venv/.dev
	$(BIN)/python benchmarks/pipelines.py $(or $(JOB),benchmarks/pipelined-ppo/job.yaml) $(ARGS)

bench-cluster: .venv/.dev
	.ci/with-cluster $(BIN)/python benchmarks/on_kubernetes.py $(ARGS)

generate: .venv/.dev .venv-proto/.ready
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -Iproto $(STUBS)/*.proto \
		--python_out=proto --grpc_python_out=proto --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto
	$(BIN)/python -m rlhfuse.spec.reference > docs/manifest.md
	$(BIN)/python -m rlhfuse_operator.crd > $(CRD)

check-generated: generate
	git diff --exit-code -- $(STUBS) docs/manifest.md $(CRD)

.venv/.train: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable '.[train]'
	@touch $@

.venv/.dev: requirements/dev.txt .venv/.train
	$(BIN)/python $(INSTALL) --editable '.[train,operator]' --requirement $<
	@touch $@

.venv/.%: requirements/%.txt .venv/.train
	$(BIN)/python $(INSTALL) --requirement $<
	@touch $@

.venv-engines/.ready: pyproject.toml requirements/engines.txt .ci/engines-environment
	PYTHON=$(PYTHON) .ci/engines-environment $(@D)
	@touch $@

# Apart from .venv: stubs from this old generator load on every protobuf that we support, and it pins an old one.
.venv-proto/.ready: requirements/proto.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
