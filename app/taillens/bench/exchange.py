"""One request and its streamed reply, timed at the client."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Literal

import httpx
import msgspec

from taillens.bench.endpoint import Endpoint, TooLargeError, lines, whole
from taillens_collectors.core.values import finish_reason, outcome_of, text
from taillens_collectors.formats.json_stream import Json, json_object
from taillens_collectors.formats.replies import Reported, first_choice
from taillens_data.tables import Outcome

UNAUTHORIZED = ("401", "403")
NO_CONNECTION, TIMEOUT, INTERRUPTED = "no connection", "timeout", "interrupted"
_EPOCH_NS = time.time_ns() - time.perf_counter_ns()
_CHAT_CONTENT = ("content", "reasoning_content", "reasoning", "tool_calls")


def now_ns() -> int:
    """Epoch time that does not jump when the system's clock is set."""
    return _EPOCH_NS + time.perf_counter_ns()


@dataclass(frozen=True)
class Api:
    """How to ask this server for a completion."""

    style: Literal["completions", "chat", "sglang"]
    path: str
    model: str | None
    ignore_eos: bool = True  # not in OpenAI's API, but the only way to fix an answer's length
    limit_field: str = "max_tokens"
    adapter: str | None = None  # for SGLang, which takes a bare name in `model` for the base model

    def body(self, prompt: str, output_tokens: int) -> bytes:
        length: Json = {self.limit_field: output_tokens} | ({"ignore_eos": True} if self.ignore_eos else {})
        body: Json = {"lora_path": self.adapter} if self.adapter else {}
        if self.style == "sglang":
            return msgspec.json.encode(body | {"text": prompt, "sampling_params": length, "stream": True})
        body |= {"model": self.model} if self.model else {}
        body |= (
            {"messages": [{"role": "user", "content": prompt}]}
            if self.style == "chat"
            else {"prompt": prompt}
        )
        return msgspec.json.encode(
            body | length | {"stream": True, "stream_options": {"include_usage": True}}
        )


@dataclass
class Exchange:
    """It is filled in as the reply comes, so that one that fails or is cancelled keeps what it had."""

    sent_ns: int = field(default_factory=now_ns)
    chunk_ns: list[int] = field(default_factory=list)  # of those with tokens
    end_ns: int = 0
    id: str | None = None
    outcome: Outcome = Outcome.CANCELLED
    reason: str | None = INTERRUPTED
    message: str = ""  # of a failure; it is printed, and never saved
    reported: Reported = field(default_factory=Reported)
    _finished: str | None = None

    async def run(self, endpoint: Endpoint, path: str, body: bytes, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s), endpoint.open(path, body) as response:
                await self._receive(response)
        except _FailedError as failure:
            self._fail(*failure.args)
        except TimeoutError:
            self._fail(TIMEOUT, f"no whole answer within {timeout_s:g} s")
        except TooLargeError:
            self._fail("bad reply", "it is too large")
        except httpx.ConnectError as error:
            self._fail(NO_CONNECTION, _root_cause(error))
        except httpx.HTTPError as error:
            self._fail("cut off", _root_cause(error))
        finally:
            self.message = endpoint.quotable(self.message)
            completed = self.outcome is Outcome.COMPLETED and self.chunk_ns
            self.end_ns = self.chunk_ns[-1] if completed else now_ns()

    def _fail(self, reason: str, message: str) -> None:
        self.outcome, self.reason, self.message = outcome_of(reason, error=True), reason, message

    async def _receive(self, response: httpx.Response) -> None:
        if not response.is_success:
            raise _FailedError(str(response.status_code), await _why_refused(response))
        if "text/event-stream" in response.headers.get("content-type", ""):
            await self._receive_stream(response)
        else:
            self._take(_parsed(await whole(response)), streamed=False)
            if self._finished is None:
                raise _FailedError("bad reply", "it is not a completion")
        # An answer may be one token without text, such as the end of the sequence.
        if not (self.chunk_ns or self.reported.output_tokens or self._finished == "length"):
            raise _FailedError("no tokens", "the answer was empty")
        self.outcome, self.reason = Outcome.COMPLETED, self._finished

    async def _receive_stream(self, response: httpx.Response) -> None:
        async with aclosing(lines(response)) as stream:
            async for line in stream:
                name, _, data = line.strip().partition(b":")
                if name == b"error":  # from older llama.cpp
                    raise _FailedError("error in stream", _message(_parsed(data)))
                if name == b"data" and data.strip() == b"[DONE]":
                    return
                if name == b"data" and data:
                    self._take(_parsed(data), streamed=True)
        if self._finished is None:
            raise _FailedError("cut off", "the stream ended before the answer did")

    def _take(self, chunk: Json, streamed: bool) -> None:
        moment = now_ns()
        if chunk.get("error") or chunk.get("object") == "error":
            raise _FailedError("error in stream", _message(chunk))
        choice, info = first_choice(chunk), chunk.get("meta_info")
        about = info if isinstance(info, dict) else choice
        self.id = self.id or text(chunk.get("id") or about.get("id"))
        before = self.reported.output_tokens
        self.reported.update(chunk)
        reason = finish_reason(about.get("finish_reason"))
        self._finished = reason or self._finished
        if isinstance(delta := choice.get("delta"), dict):
            has_tokens = any(delta.get(key) for key in _CHAT_CONTENT)
        elif about is info:
            has_tokens = self.reported.output_tokens != before
        else:  # a token may be part of a character, and then has no text yet
            has_tokens = bool(choice.get("text")) or ("text" in choice and reason is None)
        if outcome_of(reason) is not Outcome.COMPLETED:
            raise _FailedError("error in stream", f"the server ended it with {reason!r}")
        if has_tokens and streamed:
            self.chunk_ns.append(moment)


class _FailedError(Exception):
    """Its arguments are the reason that is saved, and a message."""


def _parsed(data: bytes) -> Json:
    try:
        return json_object(data)
    except (ValueError, RecursionError):
        raise _FailedError("bad reply", "it is not whole JSON") from None


def _message(reply: Json) -> str:
    error = reply.get("error") or reply
    return str(error.get("message") or error.get("detail") or "" if isinstance(error, dict) else error)


async def _why_refused(response: httpx.Response) -> str:
    if response.is_redirect:
        return "a redirect, which is not followed: give the address that it leads to"
    if str(response.status_code) not in UNAUTHORIZED:  # those may show a part of the key
        with suppress(_FailedError, TooLargeError, httpx.HTTPError):
            return _message(_parsed(await whole(response))) or response.reason_phrase
    return response.reason_phrase


def _root_cause(error: BaseException) -> str:
    """httpx says only that all attempts failed, also when it is the client that ran out of files."""
    while cause := error.__cause__ or error.__context__:
        if not str(cause):
            break
        error = cause
    return str(error) or type(error).__name__
