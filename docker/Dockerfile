# All three images. `make images` gives each its arguments.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ARG EXTRA=train
ARG PINS=pins
# "cpu" leaves out gigabytes of CUDA libraries. Empty takes torch's default build, which brings its own.
ARG TORCH_BACKEND=

# Libraries first, so that a change to the source rebuilds only a small layer. They are compiled now, because a pod's
# root is read-only.
COPY pyproject.toml requirements/pins.txt requirements/cuda.txt /usr/src/rlhfuse/
RUN cd /usr/src/rlhfuse \
    && pip install --no-cache-dir --constraint pins.txt --target /tmp/uv uv \
    && /tmp/uv/bin/uv pip install --system --no-cache --compile-bytecode --constraints "$PINS.txt" \
        --requirements pyproject.toml --extra "$EXTRA" ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"} \
    && rm -r /tmp/uv

COPY . /usr/src/rlhfuse/
RUN pip install --no-cache-dir --no-deps /usr/src/rlhfuse

# For NVIDIA's container runtime, and for clusters such as GKE that mount the driver without it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
