"""Reads a /v1/completions request, and turns text into tokens and back."""

import codecs
import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taillens_probe.engine.sequence import Sequence

# Accepted only at the value that changes nothing: ignoring them would give a wrong answer.
NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "top_p": 1,
    "stop": [],
    "echo": False,
    "logprobs": None,
    "logit_bias": {},
    "suffix": "",
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}


class Codec:
    """The model's tokenizer; without one, a token is a byte of UTF-8."""

    def __init__(self, tokenizer_file: Path | None, stop_tokens: frozenset[int]) -> None:
        self.stop_tokens = stop_tokens
        self._tokenizer = None
        if tokenizer_file is not None:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(tokenizer_file))

    def encode(self, text: str) -> list[int]:
        data = text.encode()  # also turns away lone surrogates
        return list(data if self._tokenizer is None else self._tokenizer.encode(text).ids)

    def decoder(self) -> Callable[[int], str]:
        """Gives the text that each token adds, holding back a character that is not yet whole."""
        if (tokenizer := self._tokenizer) is None:
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            return lambda token: decoder.decode(bytes([token % 256]))
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(tokenizer, token) or ""


@dataclass(frozen=True)
class Completion:
    id: str
    sequence: Sequence
    traceparent: str | None
    stream: bool
    include_usage: bool


def parse_completion(
    body: bytes, headers: Mapping[str, str], codec: Codec, unique_id: str, arrival_ns: int
) -> Completion:
    """Raises ValueError with a message for the client."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("The body must be a JSON object.")
    for name, neutral in NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            raise ValueError(f"This engine does not implement {name}: leave it out.")

    def field(name: str, default: Any, wanted: str, *kinds: type) -> Any:
        value = default if fields.get(name) is None else fields[name]
        if type(value) not in kinds:
            raise ValueError(f"{name} must be {wanted}.")
        return value

    prompt = field("prompt", None, "a string or a list of token ids", str, list)
    tokens = codec.encode(prompt) if isinstance(prompt, str) else prompt
    if any(type(token) is not int for token in tokens):
        raise ValueError("prompt must be one string or one list of token ids.")
    temperature = field("temperature", 1.0, "a number", int, float)
    if not 0 <= temperature <= 2:
        raise ValueError("temperature must be from 0 to 2.")
    queue_class = field("class", "realtime", "realtime or offline", str)
    if queue_class not in ("realtime", "offline"):
        raise ValueError("class must be realtime or offline.")
    sequence = Sequence(
        unique_id,
        tokens,
        max_tokens=field("max_tokens", 16, "a whole number", int),
        arrival_ns=arrival_ns,
        offline=queue_class == "offline",
        stop_tokens=frozenset() if field("ignore_eos", False, "true or false", bool) else codec.stop_tokens,
        temperature=temperature,
        seed=field("seed", random.getrandbits(63), "a whole number", int),
    )
    return Completion(
        id=f"cmpl-{headers.get('x-request-id') or unique_id}",
        sequence=sequence,
        traceparent=headers.get("traceparent"),
        stream=field("stream", False, "true or false", bool),
        include_usage=bool(field("stream_options", {}, "an object", dict).get("include_usage")),
    )
