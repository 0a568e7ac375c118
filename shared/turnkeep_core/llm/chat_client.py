"""The chat completion client for summaries, extraction and links.

Workers retry an outage indefinitely, but dead-letter an input that fails repeatedly, so each failure must be
classified. The HTTP status is insufficient: a wrong setting can cause a 400, and a single message can cause a 500.
After a failure, the client therefore sends a probe, which is the same request with a trivial transcript.
"""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache

from prometheus_client import Counter

from turnkeep.errors import Misconfigured
from turnkeep_core.common import tokenizer
from turnkeep_core.common.fair_limiter import FairLimiter, current_workload
from turnkeep_core.llm import provider
from turnkeep_core.llm.circuit_breaker import CircuitBreaker
from turnkeep_core.llm.completions import Usage, decode_completion, extract_reply_text
from turnkeep_core.llm.error_responses import classify_error_response
from turnkeep_core.llm.errors import (
    InputRejectedError,
    InvalidReplyError,
    ModelOutageError,
    ProviderConnectionError,
    ProviderStatusError,
    UnclassifiedModelError,
)
from turnkeep_core.llm.fallbacks import Parameters, find_fallback
from turnkeep_core.llm.reply_schema import ReplySchema
from turnkeep_core.observability.usage import record_model_tokens
from turnkeep_core.settings import EXTRACTIVE, Settings, is_ollama

MODEL_CALLS = Counter("turnkeep_model_calls", "Model calls made by the workers.", ["task", "outcome"])
MODEL_TOKENS = Counter("turnkeep_model_tokens", "Tokens in model calls, as reported by the provider.", ["task", "kind"])

MAX_REPLY_TOKENS = 800

_MAX_ATTEMPTS = 2
_PROBE_TRANSCRIPT = "<user>Good morning.</user>"
_INPUT_REJECTED_STATUSES = (400, 403, 422, 451)


class MemoryModel:
    """Use one instance per process, so that all requests share its circuit breaker and concurrency limit."""

    def __init__(self, settings: Settings, name: str, *, clock: Callable[[], float] = time.monotonic) -> None:
        from turnkeep_core.llm.provider_session import ProviderSession  # lazily: see its docstring

        self.name = name
        self.context_tokens = settings.memory_context_tokens
        self._timeout = settings.memory_timeout_seconds
        self._extra_body = settings.memory_extra_body
        self._endpoint = provider.resolve_endpoint(settings, "memory_model")
        self._session = ProviderSession(self._endpoint)
        self._limiter = FairLimiter(settings.memory_concurrency)
        self._breaker = CircuitBreaker(clock)
        # On Ollama, reasoning would overflow the context window and occupy the only slot, which chat requests share.
        self._overrides: Parameters = {"reasoning_effort": "none"} if is_ollama(self._endpoint.base_url, name) else {}

    async def close(self) -> None:
        await self._session.close()

    async def request_completion(
        self, task: str, instructions: str, transcript: str, *, schema: ReplySchema | None = None
    ) -> str:
        """Return the complete, non-blank reply text without reasoning. `task` is the metric label.

        Raises `ModelOutageError` or `InvalidReplyError`.
        """
        self._breaker.raise_if_open()
        async with self._limiter.acquire(current_workload.get()):
            self._breaker.admit_request()
            try:
                reply = await self._call_with_probe(task, instructions, transcript, schema)
            except ModelOutageError as error:
                outage = self._breaker.record_outage(error.cause, error.retry_delay)
                outage.provider_message = error.provider_message
                raise outage from None
            except InvalidReplyError:
                self._breaker.record_success()  # the provider is available, so a smaller input must be admitted
                raise
            self._breaker.record_success()
            return reply

    async def _call_with_probe(self, task: str, instructions: str, transcript: str, schema: ReplySchema | None) -> str:
        body = self._build_body(instructions, transcript, schema)
        errors: list[UnclassifiedModelError] = []
        while len(errors) < _MAX_ATTEMPTS and not any(error.timed_out for error in errors):
            try:
                return await self._call_with_fallbacks(task, body, self._timeout)
            except UnclassifiedModelError as error:
                errors.append(error)
        try:
            # A model that needs over a quarter of the timeout for a trivial transcript is slow for every input.
            probe_body = self._build_body(instructions, _PROBE_TRANSCRIPT, schema)
            await self._call_with_fallbacks("control", probe_body, self._timeout / 4)
        except (UnclassifiedModelError, InvalidReplyError) as error:
            raise ModelOutageError(error.cause, 0, provider_message=error.provider_message) from None
        is_rejected = all(error.status in _INPUT_REJECTED_STATUSES for error in errors)
        raise (InputRejectedError if is_rejected else InvalidReplyError)(
            f"{errors[-1].cause} for this input, although a probe request succeeded",
            provider_message=errors[-1].provider_message,
            attempt_count=len(errors),
        )

    def _build_body(self, instructions: str, transcript: str, schema: ReplySchema | None) -> Parameters:
        return {
            "model": self.name,
            "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": transcript}],
            "temperature": 0.2,
            "max_tokens": MAX_REPLY_TOKENS,
            "response_format": schema.to_response_format() if schema else None,
        }

    async def _call_with_fallbacks(self, task: str, default_body: Parameters, timeout: float) -> str:
        """Send the request, and retry with each applicable fallback. Later requests reuse those that succeeded."""
        overrides: Parameters = {}
        while True:
            body = default_body | self._overrides | overrides
            if default_body["response_format"] is None:
                body["response_format"] = None  # a fallback to JSON mode must not apply to a plain completion
            body |= self._extra_body
            try:
                reply = await self._send_request(task, body, timeout)
            except (UnclassifiedModelError, InputRejectedError) as error:
                if not (fallback := find_fallback(error, body, self._extra_body)):
                    raise
                overrides |= fallback
            else:
                self._overrides |= overrides
                return reply

    async def _send_request(self, task: str, body: Parameters, timeout: float) -> str:
        outcome = "failed"
        try:
            completion = decode_completion(await self._post_body(body, timeout))
            if completion.usage:
                _record_usage(task, completion.usage)
            match completion.error:
                case None:
                    outcome = "answered"
                    return extract_reply_text(completion)
                case {"code": int(status)} if 400 <= status < 600:
                    raise classify_error_response(self._endpoint, status, completion.error)
                case _:
                    raise classify_error_response(self._endpoint, 200, completion.error)
        finally:
            MODEL_CALLS.labels(task, outcome).inc()

    async def _post_body(self, body: Parameters, timeout: float) -> bytes:
        try:
            # A read timeout would never expire if the provider sends blank keep-alive lines.
            async with asyncio.timeout(timeout):
                parameters = {name: value for name, value in body.items() if value is not None}
                return await self._session.post_json("/chat/completions", parameters, operation="chat")
        except ProviderStatusError as error:
            raise classify_error_response(self._endpoint, error.status, error.body, error.retry_after) from None
        except TimeoutError:
            raise UnclassifiedModelError(f"the request timed out after {timeout:g} s", timed_out=True) from None
        except ProviderConnectionError as error:
            cause = f"the connection to {self._endpoint.base_url_variable} failed"
            raise UnclassifiedModelError(cause, provider_message=str(error)) from None


def create_memory_model(settings: Settings) -> MemoryModel | None:
    """Create the client for summaries and facts, or return None in `extractive` mode."""
    name = settings.memory_model_name
    if name is None:
        raise Misconfigured(
            "No model is configured for summaries and facts. Set TURNKEEP_MODEL or TURNKEEP_MEMORY_MODEL, "
            f"or set TURNKEEP_MEMORY_MODEL={EXTRACTIVE} to run without a model."
        )
    return None if name == EXTRACTIVE else MemoryModel(settings, name)


@lru_cache(maxsize=256)
def compute_input_budget(instructions: str, context_tokens: int) -> int:
    """Return the tokens available for the transcript. 10% of `context_tokens` is reserved for tokenizer differences."""
    return context_tokens * 9 // 10 - MAX_REPLY_TOKENS - tokenizer.count_tokens(instructions)


def _record_usage(task: str, usage: Usage) -> None:
    prompt_tokens, completion_tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
    MODEL_TOKENS.labels(task, "prompt").inc(prompt_tokens)
    MODEL_TOKENS.labels(task, "completion").inc(completion_tokens)
    record_model_tokens(prompt_tokens, completion_tokens)
