FROM python:3.11-slim AS build

# `--build-arg EXTRAS=data,otel,postgres` leaves out the knowledge base, and torch with it.
ARG EXTRAS=data,rag,otel,postgres
# PyPI's torch for Linux brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/toolway/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

COPY constraints.txt ./
RUN python -m venv /opt/toolway
RUN case "$EXTRAS" in *rag*) pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch ;; esac

COPY pyproject.toml README.md LICENSE ./
COPY gateway gateway
COPY retrieval retrieval
RUN pip install -c constraints.txt ".[$EXTRAS]"


FROM python:3.11-slim

# For Chinese, Japanese and Korean labels in charts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-wqy-microhei && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /app/.toolway toolway \
    && install -d -o toolway -g toolway -m 700 /app/.toolway
COPY --from=build /opt/toolway /opt/toolway
ENV PATH=/opt/toolway/bin:$PATH

# Mount toolway.yaml, plugins and knowledge/ here. The data folder is also the home, so downloaded models are kept.
WORKDIR /app
VOLUME /app/.toolway
USER 10001:10001
EXPOSE 8000

HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["toolway", "serve", "--host", "0.0.0.0"]
