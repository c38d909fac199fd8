# torch, onnxruntime-gpu and faiss-gpu bring their CUDA libraries as wheels. The driver is the
# host's, which the NVIDIA container runtime mounts.
FROM python:3.14-slim
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton builds a small launcher at run time, with gcc and the Python headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
ENV PIP_CONSTRAINT=/src/constraints.txt
# The large wheels get a layer of their own, which a change to the source leaves cached.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir torch "onnxruntime-gpu[cuda,cudnn]" opencv-python-headless scikit-image

COPY pyproject.toml README.md /src/
COPY faircal_torch /src/faircal_torch
# insightface's own requirements would put the CPU onnxruntime over the GPU one.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /src && pip install --no-cache-dir --no-deps insightface

RUN useradd --uid 10001 faircal && install -d -o faircal /weights /data
# Caches go under /tmp, so that `docker run --user` works with any user.
ENV FAIRCAL_WEIGHTS=/weights HOME=/tmp USER=faircal NUMBA_CACHE_DIR=/tmp/numba \
    ORT_DISABLE_TELEMETRY=1
USER 10001
VOLUME /weights
WORKDIR /data
ENTRYPOINT ["faircal"]
CMD ["--help"]
