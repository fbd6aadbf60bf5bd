FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY src src
ARG EXTRAS=events,grpc
# `plancha drift watch` grades with jsonschema, and needs nothing else of the extra lab.
RUN python -m venv /opt/plancha && /opt/plancha/bin/pip install --no-cache-dir ".[$EXTRAS]" jsonschema

FROM python:3.12-slim
ARG EXTRAS
# Triton builds its launcher when it first runs.
RUN case ",$EXTRAS," in *,gpu,*) apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*;; esac
RUN case ",$EXTRAS," in *,wgpu,*) apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers && rm -rf /var/lib/apt/lists/*;; esac
RUN groupadd --gid 10001 plancha && useradd --uid 10001 --gid 10001 --home-dir /cache --create-home plancha
COPY --from=build /opt/plancha /opt/plancha
ENV PATH=/opt/plancha/bin:$PATH HOME=/cache
# GKE mounts NVIDIA's driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["plancha", "serve"]
