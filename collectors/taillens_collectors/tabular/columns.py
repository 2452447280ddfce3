"""Which column holds which field, and in what unit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from taillens_collectors.core.options import DURATION_FIELDS, NS_PER_UNIT, AmbiguityError, ReadOptions
from taillens_data.errors import InputError

# Names are compared without case, punctuation or unit. An earlier group wins over a later one.
_NAMES = {
    "e2e": (
        "e2e e2el e2elatency e2etime endtoend endtoendlatency endtoendtime e2erequestlatency "
        "requeste2etime genailatencye2e",
        "latency totallatency requestlatency totaltime totalduration requestduration "
        "responsetime requesttime",
        "duration elapsed elapsedtime total",
    ),
    "ttft": ("ttft timetofirsttoken firsttokenlatency genailatencytimetofirsttoken", "ttfb timetofirstbyte"),
    "queue": (
        "queue queuetime queuedtime timeinqueue queuelatency queueduration queuewait queuedelay queueing "
        "genailatencytimeinqueue requestschedulingdelay requestfirstschedulingdelay",
        "waittime waitingtime",
    ),
    "prefill": ("prefill prefilltime prefilllatency prefillduration promptevalduration timeinmodelprefill",),
    "decode": (
        "decode decodetime decodelatency decodeduration evalduration generationtime timeinmodeldecode",
    ),
    "tpot": ("tpot timeperoutputtoken",),
    "arrival": (
        "arrival arrivaltime arrivedat arrivalts receivedat requestreceived",
        "start starttime startedat started startts starttimestamp requeststart requeststarttime "
        "sent sentat sendtime launchtime",
        "timestamp time ts datetime date createdat created",
    ),
    "queued": ("queuedts queuedat enqueuedat",),
    "admitted": ("scheduledts scheduledat admittedat firstscheduledtime",),
    "first_token": ("firsttokents firsttokenat firsttokentimestamp firsttokentime completionstarttime",),
    "finish": (
        "lasttokents lasttokenat lasttokentime",
        "end endtime endts endedat endtimestamp finish finishtime finishedat "
        "completedat requestend requestendtime",
    ),
    "prompt_tokens": (
        "prompttokens inputtokens inputtoks prompttoks inputlen inputlength promptlen promptlength "
        "isl tokensin nprompt nprompttokens ninput promptn "
        "contexttokens requesttokens numprompttokens numinputtokens numberinputtokens inputsequencelength "
        "requestnumprefilltokens promptevalcount genaiusageinputtokens genaiusageprompttokens",
    ),
    "cached_tokens": ("cachedtokens ncached cachen numcachedtokens cachereadinputtokens",),
    "output_tokens": (
        "outputtokens completiontokens outputtoks outputlen outputlength osl tokensout generatedtokens "
        "generationtokens gentokens ngen ngenerated noutput npredicted predictedn "
        "responsetokens numoutputtokens numberoutputtokens numgenerationtokens outputsequencelength "
        "requestnumdecodetokens evalcount genaiusageoutputtokens genaiusagecompletiontokens",
    ),
    "preemptions": ("preemptions numpreemptions requesttotalpreemptioncount",),
    "request_id": ("requestid reqid xrequestid genairequestid responseid", "id rid"),
    "model": ("model modelname modelid",),
    "replica": ("replica replicaid", "pod instance"),
    "status": ("outcome status success succeeded ok", "statuscode httpstatus", "finishreason donereason"),
    "error": ("error errors errorcode failed", "errormessage errormsg"),
}
_RANKS = {
    name: (field, rank)
    for field, groups in _NAMES.items()
    for rank, names in enumerate(groups)
    for name in names.split()
}
# Without a unit, these could as well be flags or counts.
_QUEUE_WITH_UNIT = ("queued", "wait", "waiting")
_UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec msecs millis millisecond milliseconds",
    "us": "us usec micros microseconds",
    "ns": "ns nsec nano nanos nanoseconds",
}
UNITS = {word: unit for unit, spellings in _UNIT_WORDS.items() for word in spellings.split()}
# Sets of columns that identify their producer, and so their unit.
_OLLAMA = ("total_duration", "eval_duration", "prompt_eval_duration")
_PRODUCERS = (
    (_OLLAMA, "ns"),
    (("queued_ts", "scheduled_ts", "first_token_ts", "last_token_ts"), "s"),  # vLLM's request statistics
    (("ttft", "generation_time", "launch_time", "finish_time"), "s"),  # LMBench
)


@dataclass(frozen=True)
class Column:
    name: str
    unit: str | None


def _parsed(name: str) -> tuple[str, str | None]:
    """The name without its unit, and the unit."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z]*$)", " ", name.strip()).lower()
    parts = re.findall(r"[a-z0-9]+", re.sub("[µμ]", "u", spaced))
    unit = UNITS.get(parts[-1]) if len(parts) > 1 else None
    parts = parts[:-1] if unit else parts
    while len(parts) > 1 and parts[-1] in ("in", "unix", "epoch", "utc") and "".join(parts) not in _RANKS:
        parts.pop()
    return "".join(parts), unit


def recognised(name: str) -> tuple[str, int] | None:
    """The field and how well the name fits it. A nested key, such as usage.prompt_tokens, fits less well."""
    stem, unit = _parsed(name)
    if found := _RANKS.get(stem):
        return found
    if unit and stem in _QUEUE_WITH_UNIT:
        return "queue", 2
    inner = _RANKS.get(_parsed(name.rpartition(".")[2])[0])
    return (inner[0], inner[1] + 3) if inner and inner[1] == 0 else None


def field_of(name: str, options: ReadOptions) -> str | None:
    chosen = (field for field, column in options.columns.items() if _find(column, [name]))
    return next(chosen, None) or (found[0] if (found := recognised(name)) else None)


def fields_among(names: Sequence[str], options: ReadOptions) -> set[str]:
    chosen = {field for field, column in options.columns.items() if _find(column, names)}
    return chosen | {found[0] for name in names if (found := recognised(name))}


def _find(wanted: str, names: Sequence[str]) -> str | None:
    alike = (name for name in names if name.strip().casefold() == wanted.strip().casefold())
    return wanted if wanted in names else next(alike, None)


def mapping(names: Sequence[str], file: str, options: ReadOptions) -> dict[str, Column]:
    chosen: dict[str, str] = {}
    for field, wanted in options.columns.items():
        if (name := _find(wanted, names)) is None:
            listed = ", ".join(repr(name[:40]) for name in names[:20])
            raise InputError(f"{file} has no column {wanted!r} for {field}; choose from {listed}.")
        chosen[field] = name
    candidates: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if name not in chosen.values() and (found := recognised(name)) and found[0] not in chosen:
            candidates.setdefault(found[0], {}).setdefault(found[1], []).append(name)
    for field, ranked in candidates.items():
        best = ranked[min(ranked)]
        if len({_parsed(name)[0] for name in best}) > 1 and field in (*DURATION_FIELDS, "arrival", "finish"):
            raise AmbiguityError(f"{file}: which column holds {field}?", "columns", best, field)
        # Of two spellings of one name, prefer the one that states its unit.
        chosen[field] = max(best, key=lambda name: _parsed(name)[1] is not None)
    if "e2e" in chosen or "finish" in chosen or "decode" in chosen:
        chosen.pop("tpot", None)  # tools define it in different ways, so it is the last resort
    if set(_OLLAMA) <= set(names) and chosen.get("arrival") == "created_at" and not options.columns:
        chosen["finish"] = chosen.pop("arrival")  # it stamps the last chunk
    known = {name: unit for group, unit in _PRODUCERS if set(group) <= set(names) for name in group}
    return {
        field: Column(name, stated_unit(name, field, options) or _parsed(name)[1] or known.get(name))
        for field, name in chosen.items()
    }


def stated_unit(name: str, field: str, options: ReadOptions) -> str | None:
    key = _find(name, list(options.units))
    return options.units.get(key or field)


def ask_unit(
    column: Column, example: str, file: str, doubt: str = "", more: Sequence[str] = ()
) -> AmbiguityError:
    question = f"{file}: in what unit is column {column.name!r}, with values such as {example[:30]}?{doubt}"
    return AmbiguityError(question, "units", (*more, *NS_PER_UNIT), column.name)
