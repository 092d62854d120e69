# torch's own wheels bring CUDA, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim

# The native runtime on a CPU, and Triton on a GPU, compile their kernels when a model loads.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
COPY requirements/constraints.txt /src/requirements/
RUN pip install --no-cache-dir --constraint /src/requirements/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements/constraints.txt '/src[audio,images,s3]' \
    && useradd --create-home --uid 10001 batchwell \
    && install --directory --owner batchwell /cache /files /models

USER batchwell
ENV HF_HOME=/cache BATCHWELL_CACHE=/cache/batchwell
# Mount batchwell.toml and your predictors here.
WORKDIR /models
CMD ["celery", "-A", "tasks", "worker", "-Q", "gpu0"]
