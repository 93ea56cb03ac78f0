# Two images: `--target cpu`, which is the default, and `--target cuda`. See docs/deploy.md.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS build-cpu
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .
RUN python -m venv --without-pip /opt/headrace \
    && pip --python /opt/headrace/bin/python install --constraint requirements-dev.txt /wheels/*.whl

FROM build-cpu AS build-cuda
RUN pip --python /opt/headrace/bin/python install --constraint requirements-dev.txt "$(echo /wheels/*.whl)[cuda]"

FROM base AS server
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache headrace \
    && install --directory --owner 10001 --group 10001 /cache
# Downloaded models, stored KV and compiled GPU kernels all go under the home folder.
ENV PATH=/opt/headrace/bin:$PATH HOME=/cache
WORKDIR /cache
EXPOSE 30000
# With no shell in between, the server gets SIGTERM and drains.
ENTRYPOINT ["headrace", "serve", "--host", "0.0.0.0"]

FROM server AS cuda
# PyTorch's wheels bring the CUDA libraries and the host lends its driver. Triton compiles its launcher as it runs.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/headrace /opt/headrace
USER 10001:10001

FROM server AS cpu
COPY --from=build-cpu /opt/headrace /opt/headrace
USER 10001:10001
