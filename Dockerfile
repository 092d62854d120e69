# torch's own wheels bring CUDA, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim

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
