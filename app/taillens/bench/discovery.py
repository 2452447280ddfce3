"""Finds out what the server is, how to ask it, and how it counts tokens. This also warms it up."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import httpx

from taillens.bench.endpoint import Endpoint, TooLargeError, whole
from taillens.bench.exchange import NO_CONNECTION, UNAUTHORIZED, Api, Exchange
from taillens_collectors.core.values import count, text
from taillens_collectors.formats.json_stream import Json, json_object
from taillens_data.errors import InputError, listed
from taillens_data.tables import Outcome
from taillens_probe.lab.load import Planned

# Common, so each is one token in the usual vocabularies; and of one length, for those that spell them out.
WORDS = """
that with this from have they were been more when will what them than some time into only then such
like over even most made also many must back much your well down each just good very make work long
here both life same know last year come used take home hand high part fact head left away less form
look give case need face side
""".split()  # noqa: SIM905
_ENGINES = ("vllm", "sglang", "llamacpp")  # as they name themselves in `owned_by`
_TRIAL_WORDS, _TRIAL_OUTPUT = (8, 40), 4  # small enough for any context
_GET_TIMEOUT_S = 10
_NO_SUCH_ROUTE, _BAD_FIELD = ("404", "405", "501"), ("400", "422")


@dataclass(frozen=True)
class Filler:
    tokens_a_word: float = 1.0
    added_tokens: int = 0  # by the server, such as a chat template's
    # New in every run, or a second run would find the first one's prompts in the server's cache.
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def text(self, request: Planned) -> str:
        own = replace(request, prompt_tokens=max(request.prompt_tokens - self.added_tokens, 1))
        return " ".join(WORDS[k] for k in own.scaled(1 / self.tokens_a_word).prompt(self.seed, len(WORDS)))

    def calibrated(self, tokens_by_words: dict[int, int]) -> Self:
        """From what the server counted for two prompts."""
        (few, few_tokens), (many, many_tokens) = sorted(tokens_by_words.items())
        if many_tokens <= few_tokens:
            return self
        slope = (many_tokens - few_tokens) / (many - few)
        return replace(self, tokens_a_word=slope, added_tokens=round(few_tokens - few * slope))


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    api: Api
    filler: Filler
    engine: str | None
    conditions: dict[str, str]


async def get(endpoint: Endpoint, path: str) -> bytes | None:
    """None on any failure: a run needs none of these pages."""
    with suppress(httpx.HTTPError, TimeoutError, TooLargeError):
        async with asyncio.timeout(_GET_TIMEOUT_S), endpoint.open(path) as response:
            return await whole(response) if response.is_success else None
    return None


async def discover(endpoint: Endpoint, model: str | None, timeout_s: float) -> Server:
    data = (await _get_json(endpoint, f"{endpoint.api_path}/models")).get("data")
    cards = [card for card in data if isinstance(card, dict)] if isinstance(data, list) else []
    names = [name for card in cards if (name := text(card.get("id")))]
    if model is None and len(names) > 1:
        raise InputError(
            f"{endpoint.name} serves {len(names)} models ({listed(names)}): choose one with --model."
        )
    model = model or next(iter(names), None)
    engine = next((str(card["owned_by"]) for card in cards if card.get("owned_by") in _ENGINES), None)

    filler = Filler()
    short, long = (Planned(f"trial-{words}", 0, words, _TRIAL_OUTPUT) for words in _TRIAL_WORDS)
    adapter = _sglang_adapter(model, cards) if engine == "sglang" and model else None
    apis = [replace(each, adapter=adapter) for each in _apis(endpoint, engine, model)]
    api, first = await _working_api(endpoint, apis, filler.text(short), timeout_s)
    second = await _try(endpoint, api, filler.text(long), timeout_s)
    if second.outcome is not Outcome.COMPLETED:
        raise _unusable(endpoint, api, second)
    if first.reported.prompt_tokens and second.reported.prompt_tokens:
        counts = first.reported.prompt_tokens, second.reported.prompt_tokens
        filler = filler.calibrated(dict(zip(_TRIAL_WORDS, counts, strict=True)))
    engine = engine or second.reported.engine
    return Server(endpoint, api, filler, engine, await _conditions(endpoint, engine))


def _sglang_adapter(model: str, cards: list[Json]) -> str | None:
    """Any name but a base model's is an adapter, bare or as BASE:ADAPTER. SGLang refuses unknown ones."""
    bases = [str(card.get("id")) for card in cards if not card.get("parent")]
    if model in bases:
        return None
    return next((model.removeprefix(f"{base}:") for base in bases if model.startswith(f"{base}:")), model)


def _apis(endpoint: Endpoint, engine: str | None, model: str | None) -> Iterator[Api]:
    """The ways to ask, best first. SGLang gives its phases in a stream only on its own route."""
    if not endpoint.chat_only:
        if engine == "sglang":
            yield Api("sglang", f"{endpoint.root_path}/generate", model, limit_field="max_new_tokens")
        completions = Api("completions", f"{endpoint.api_path}/completions", model)
        yield from (completions, replace(completions, ignore_eos=False))
    chat = Api("chat", f"{endpoint.api_path}/chat/completions", model)
    yield from (chat, replace(chat, ignore_eos=False))
    yield replace(chat, ignore_eos=False, limit_field="max_completion_tokens")


async def _working_api(
    endpoint: Endpoint, apis: list[Api], prompt: str, timeout_s: float
) -> tuple[Api, Exchange]:
    failures = []
    for api in apis:
        trial = await _try(endpoint, api, prompt, timeout_s)
        if trial.outcome is Outcome.COMPLETED:
            return api, trial
        if trial.reason not in (*_NO_SUCH_ROUTE, *_BAD_FIELD) and api.style != "sglang":
            raise _unusable(endpoint, api, trial)
        failures.append((api, trial))
    # A route that exists says more than one that does not.
    raise _unusable(endpoint, *min(failures, key=lambda each: each[1].reason in _NO_SUCH_ROUTE))


async def _try(endpoint: Endpoint, api: Api, prompt: str, timeout_s: float) -> Exchange:
    trial = Exchange()
    await trial.run(endpoint, api.path, api.body(prompt, _TRIAL_OUTPUT), timeout_s)
    return trial


def _unusable(endpoint: Endpoint, api: Api, trial: Exchange) -> InputError:
    if trial.reason == NO_CONNECTION:
        return InputError(
            f"{endpoint.name} cannot be reached ({trial.message}): check that it is up. No proxy is used."
        )
    advice = "Check the address and --model."
    if trial.reason in UNAUTHORIZED:
        advice = f"{'Check the' if endpoint.has_key else 'Put its'} API key in {endpoint.key_variable}."
    return InputError(
        f"A trial request to {endpoint.name}{api.path} failed ({trial.reason}: {trial.message}). {advice}"
    )


async def _conditions(endpoint: Endpoint, engine: str | None) -> dict[str, str]:
    found: dict[str, object] = {}
    if engine == "llamacpp":
        props = await _get_json(endpoint, f"{endpoint.root_path}/props")
        found = {"max_num_seqs": count(props.get("total_slots")), "engine_version": props.get("build_info")}
    elif engine == "vllm":
        found = {
            "engine_version": (await _get_json(endpoint, f"{endpoint.root_path}/version")).get("version")
        }
    return {name: shown for name, value in found.items() if (shown := text(value))}


async def _get_json(endpoint: Endpoint, path: str) -> Json:
    with suppress(ValueError, RecursionError):
        return json_object(await get(endpoint, path) or b"")
    return {}
