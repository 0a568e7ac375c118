FROM python:3.14-slim AS build
# `--build-arg EXTRAS=` omits local embeddings and tracing.
ARG EXTRAS="[embeddings,tracing]"
WORKDIR /source
COPY . .
RUN python -m venv /opt/turnkeep \
    && /opt/turnkeep/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 turnkeep
COPY --from=build /opt/turnkeep /opt/turnkeep
ENV PATH="/opt/turnkeep/bin:$PATH"
USER 10001
WORKDIR /home/turnkeep
# With the default model in the image, containers need no download. If this fails, they retry it in the background.
RUN python -c "import asyncio; from turnkeep_core.llm.embeddings.local import load_model; asyncio.run(load_model(None))" \
    || echo "The embedding model is not included in this image"
EXPOSE 8420
CMD ["turnkeep", "gateway", "--host", "0.0.0.0"]
