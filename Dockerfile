# torch's own wheels bring CUDA, so the host needs only NVIDIA's driver and container toolkit.
# Another base needs apt, and Python 3.11 with pip and its C headers.
ARG BASE=docker.io/library/python:3.11-slim
FROM $BASE

# The native runtime on a CPU, and Triton on a GPU, compile their kernels when a model loads.
# Celery cannot be imported without the time zones.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        gcc libc6-dev tzdata \
    && rm -r /var/lib/apt/lists/*
COPY requirements/constraints.txt /src/requirements/
RUN pip install --no-cache-dir --constraint /src/requirements/constraints.txt torch
COPY . /src
ARG EXTRAS=audio,images,onnx,postgres,s3
RUN pip install --no-cache-dir --constraint /src/requirements/constraints.txt "/src[$EXTRAS]" \
    && useradd --create-home --uid 10001 batchwell \
    && install --directory --owner batchwell /cache /files /models

# By number, so that Kubernetes can tell that it is not root.
USER 10001
ENV HF_HOME=/cache BATCHWELL_CACHE=/cache/batchwell
# Mount batchwell.toml and your predictors here.
WORKDIR /models
CMD ["celery", "-A", "tasks", "worker", "-Q", "gpu0"]
