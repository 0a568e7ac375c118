"""An embedder that calls an OpenAI-compatible endpoint."""

import asyncio
import hashlib
from collections.abc import Sequence
from itertools import batched

import msgspec

from turnkeep_core.common import tokenizer
from turnkeep_core.llm import provider
from turnkeep_core.llm.embeddings.base import (
    MAX_EMBEDDED_CHARACTERS,
    MAX_EMBEDDED_TOKENS,
    EmbedderUnavailableError,
    normalize_vector,
)
from turnkeep_core.llm.errors import ProviderConnectionError, ProviderStatusError
from turnkeep_core.llm.provider_session import ProviderSession
from turnkeep_core.observability.logging import log
from turnkeep_core.search.index_format import Vector
from turnkeep_core.settings import Settings

_MAX_BATCH_SIZE = 10  # DashScope's limit
_TIMEOUT_SECONDS = 30
_MAX_ATTEMPTS_PER_TEXT = 2  # after its batch has failed
_PROBE_TEXT = "hello"
_INPUT_ERROR_STATUSES = (400, 403, 413, 422, 451, 500)  # Ollama returns 500 if a text's vector contains NaN


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingsResponse(msgspec.Struct):
    data: list[_Embedding]


class _UnclassifiedRequestError(Exception):
    """A failure that either an outage or a single input text can cause."""


class RemoteEmbedder:
    is_enabled = True

    def __init__(self, settings: Settings) -> None:
        self._session = ProviderSession(provider.resolve_endpoint(settings, "embeddings"))
        self._model_name = settings.embeddings
        # Some servers accept any model name, so the id also includes a hash of the base URL.
        self.model_id = f"{self._model_name}@{hashlib.sha256(str(self._session.base_url).encode()).hexdigest()[:8]}"

    async def embed_texts(self, texts: Sequence[str]) -> list[Vector | None]:
        inputs = [tokenizer.truncate_to_tokens(text[:MAX_EMBEDDED_CHARACTERS], MAX_EMBEDDED_TOKENS) for text in texts]
        vectors: list[Vector | None] = []
        for batch in batched(inputs, _MAX_BATCH_SIZE, strict=False):
            vectors += await self._embed_batch(batch)
        if len(dimensions := {len(vector) for vector in vectors if vector is not None}) > 1:
            raise self._build_error(f"the vectors have inconsistent dimensions {sorted(dimensions)}")
        return vectors

    async def aclose(self) -> None:
        await self._session.close()

    async def _embed_batch(self, inputs: Sequence[str]) -> list[Vector | None]:
        try:
            return await self._request_vectors(inputs)
        except _UnclassifiedRequestError:
            await self._send_probe()
        return [await self._embed_or_skip_text(text) for text in inputs]

    async def _embed_or_skip_text(self, text: str) -> Vector | None:
        """Return None if the endpoint repeatedly fails on `text` while it accepts a probe."""
        for _ in range(_MAX_ATTEMPTS_PER_TEXT):
            try:
                return (await self._request_vectors([text]))[0]
            except _UnclassifiedRequestError as error:
                cause = str(error)
            await self._send_probe()
        log.warning("skipping a text that the embeddings endpoint fails on", cause=cause)
        return None

    async def _send_probe(self) -> None:
        try:
            await self._request_vectors([_PROBE_TEXT])
        except _UnclassifiedRequestError as error:
            raise self._build_error(str(error)) from None

    async def _request_vectors(self, inputs: Sequence[str]) -> list[Vector | None]:
        body = {"model": self._model_name, "input": inputs, "encoding_format": "float"}
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response_body = await self._session.post_json("/embeddings", body, operation="embeddings")
            embeddings = msgspec.json.decode(response_body, type=_EmbeddingsResponse).data
        except ProviderStatusError as error:
            reason = str(error)
            if error.status in _INPUT_ERROR_STATUSES:
                raise _UnclassifiedRequestError(reason) from None
            raise self._build_error(reason) from None
        except (ProviderConnectionError, TimeoutError) as error:
            raise self._build_error(f"{type(error).__name__} (timeout {_TIMEOUT_SECONDS} s)") from None
        except msgspec.DecodeError:
            raise _UnclassifiedRequestError("the response body is not JSON with a `data` array of embeddings") from None
        if len(embeddings) != len(inputs):
            raise self._build_error(f"expected {len(inputs)} vectors, received {len(embeddings)}")
        return [normalize_vector(item.embedding) for item in sorted(embeddings, key=lambda item: item.index)]

    def _build_error(self, reason: str) -> EmbedderUnavailableError:
        return EmbedderUnavailableError(f"Embeddings request to {self._session.base_url.host} failed: {reason}.")
