# The torch wheel bundles its CUDA libraries, so the host needs only the NVIDIA driver and Container Toolkit.
FROM python:3.11-slim-bookworm

# Triton needs a C compiler at run time to build its kernel launchers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# Dependencies have a separate layer, which stays cached when the source changes.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['qlora'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY mchf_llm mchf_llm
RUN pip install --no-cache-dir --no-deps . && rm -rf build *.egg-info
COPY recipes recipes
COPY scripts scripts

# --non-unique accepts a UID that the base image already has, such as root's 0.
ARG UID=1000
RUN useradd --create-home --non-unique --uid "$UID" mchf && install -d -o mchf /app/runs /models
USER mchf
ENV HF_HOME=/models \
    MCHF_CACHE=/models/judgements \
    WANDB_DIR=/app/runs \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/models", "/app/runs"]

CMD ["mchf", "--help"]
