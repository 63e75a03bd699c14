# NVIDIA: docker build -t flashjax .
# AMD:    docker build -t flashjax --build-arg GPU=rocm .
ARG GPU=cuda

# JAX's CUDA wheels bring their own libraries. Its ROCm plugin uses the image's.
FROM ubuntu:24.04 AS cuda
FROM rocm/dev-ubuntu-24.04:7.2-complete AS rocm

FROM ${GPU}
ARG GPU
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m venv /opt/flashjax && /opt/flashjax/bin/pip install --no-cache-dir "/src[${GPU}]"

ENV PATH=/opt/flashjax/bin:$PATH XDG_CACHE_HOME=/cache HF_HOME=/models
VOLUME /cache /models
EXPOSE 8000
ENTRYPOINT ["flashjax"]
CMD ["--help"]
