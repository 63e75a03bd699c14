# NVIDIA: docker build -t flashjax .
# AMD:    docker build -t flashjax --build-arg GPU=rocm .
ARG GPU=cuda

# JAX's CUDA wheels bring their own libraries. Its ROCm plugin uses the image's, and is built for 7.14.
FROM ubuntu:24.04 AS cuda
FROM rocm/dev-ubuntu-24.04:7.14.0-full AS rocm
RUN printf '%s\n' /opt/rocm/lib /opt/rocm/lib/rocm_sysdeps/lib > /etc/ld.so.conf.d/flashjax-rocm.conf \
    && ldconfig

FROM ${GPU}
ARG GPU
# The version that the tests run on.
ARG JAX=0.12.0
# Without libibverbs, NCCL quietly uses TCP between hosts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m venv /opt/flashjax \
    && /opt/flashjax/bin/pip install --no-cache-dir "/src[${GPU},otel]" "jax==${JAX}"
# NIXL asks for PyTorch, and does not need it.
RUN /opt/flashjax/bin/pip install --no-cache-dir --no-deps "nixl-cu13==1.5.2"
# A plugin that cannot load fails the build, and not the first start.
RUN if [ "${GPU}" = rocm ]; then \
        ldd /opt/flashjax/lib/python3*/site-packages/jax_plugins/xla_rocm*/*.so > /tmp/ldd \
        && ! grep "not found" /tmp/ldd; \
    fi

ENV PATH=/opt/flashjax/bin:$PATH XDG_CACHE_HOME=/cache HF_HOME=/models FLASHJAX_DEVICE=gpu
VOLUME /cache /models
# For -p to reach it, serve needs --host 0.0.0.0.
EXPOSE 8000
ENTRYPOINT ["flashjax"]
CMD ["--help"]
