# docker build -t ray-omni .                          for a CPU
# docker build -t ray-omni --build-arg TORCH=cu130 .  for CUDA, whose libraries come with torch
ARG BASE=python:3.11-slim-bookworm
FROM $BASE
ARG TORCH=cpu

# Triton compiles its launchers with gcc.
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi

# The dependencies come first, so that a change to the code does not fetch them again.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir uv
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
# A base that has torch keeps it.
RUN python3 -c "import torch" 2>/dev/null || uv pip install --torch-backend "$TORCH" -c constraints.txt torch
RUN uv pip install -c constraints.txt -r pyproject.toml --extra lite --extra webrtc
COPY . .
RUN uv pip install --no-deps .

RUN useradd --create-home --uid 1000 omni && install -d -o omni -g omni /home/omni/.cache
USER omni
WORKDIR /home/omni
# The models and the compiled kernels.
VOLUME /home/omni/.cache

EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s \
    CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["omni", "serve", "--host", "0.0.0.0"]
CMD ["lite"]
