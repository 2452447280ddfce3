"""An engine's settings by name: reading them, and changing them."""

from dataclasses import replace

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.simulator.engine import LIMITS, Engine, Queues
from taillens_diagnosis.whatif.changes import STATIC_POLICIES, as_text
from taillens_diagnosis.whatif.results import Setting

_CHUNKING = LIMITS[:2]
_MIXING = _UNMIXED, _MIXED = ("prefill_first", "mixed_chunks")  # the other schedulers always mix
_ONLY_UNDER = {
    **dict.fromkeys(_CHUNKING, ("chunked",)),
    "max_wait_ms": STATIC_POLICIES,
    "bucket_edges": ("bucketed",),
    "kv_cache_tokens": ("continuous", "chunked"),
}
_NEEDED = {
    "static": ("max_num_seqs",),
    "bucketed": ("max_num_seqs", "bucket_edges"),
    "chunked": ("max_num_batched_tokens",),
}


def policy_of(engine: Engine) -> str:
    if engine.settings.static:
        return "bucketed" if engine.queues.bucket_edges else "static"
    limited = any(np.isfinite(getattr(engine.settings, name)) for name in _CHUNKING)
    return "chunked" if limited else "continuous"


def settings_of(engine: Engine) -> tuple[Setting, ...]:
    """Those that have an effect under its policy. A limit that the trace never reached is assumed absent."""
    settings, policy = engine.settings, policy_of(engine)

    def source(name: str, shows: bool = True) -> str:
        if name in engine.stated:
            return "stated"
        return "inferred" if shows and name not in engine.assumed else "assumed"

    found = [Setting("policy", policy, source("static"))]
    for name in LIMITS if not settings.static else ("max_num_seqs",):
        limited = bool(np.isfinite(value := getattr(settings, name)))
        found.append(Setting(name, as_text(int(value) if limited else 0), source(name, limited)))
    if settings.static:
        found.append(Setting("max_wait_ms", f"{settings.max_wait:.0f}", source("max_wait")))
    if engine.queues.bucket_edges:
        found.append(Setting("bucket_edges", as_text(engine.queues.bucket_edges), "stated"))
    if engine.queues.separate:
        found.append(Setting("separate_queues", "true", "stated"))
    return tuple(found)


def changed_engine(engine: Engine, changes: Changes) -> Engine:
    settings, queues = engine.settings, engine.queues
    policy = _policy_after(engine, changes)
    limits = {name: float(changes[name] or np.inf) for name in LIMITS if name in changes}
    if policy != "chunked":
        limits |= dict.fromkeys(_CHUNKING, np.inf)
    static = policy in STATIC_POLICIES
    settings = settings._replace(
        **limits,  # type: ignore[arg-type]
        static=static,
        chunked_prefill=settings.chunked_prefill or "max_num_batched_tokens" in changes,
        evicts_sessions="kv_cache_tokens" in changes,
        return_with_batch=static and (settings.return_with_batch or not settings.static),
        max_wait=float(changes.get("max_wait_ms", settings.max_wait)),
    )
    if changes.get("mixed_chunks") == (settings.scheduler == _UNMIXED) and settings.scheduler in _MIXING:
        settings = settings._replace(scheduler=_MIXED if changes["mixed_chunks"] else _UNMIXED)
    edges = changes.get("bucket_edges", queues.bucket_edges) if policy == "bucketed" else ()
    separate = changes.get("separate_queues", queues.separate) or "queue_prompts_over" in changes
    after = replace(engine, settings=settings, queues=Queues(edges, separate))
    if "policy" in changes:
        _require_settings(after, policy)
    return after


def _policy_after(engine: Engine, changes: Changes) -> str:
    policy = changes.get("policy") or policy_of(engine)
    if "policy" not in changes:
        if policy == "continuous" and changes.keys() & _CHUNKING:
            policy = "chunked"
        elif policy == "static" and "bucket_edges" in changes:
            policy = "bucketed"
    for name, policies in _ONLY_UNDER.items():
        if changes.get(name) and policy not in policies:
            raise InputError(
                f"{name} has no effect under the {policy} policy; also set policy to {' or '.join(policies)}."
            )
    return str(policy)


def _require_settings(engine: Engine, policy: str) -> None:
    for name in _NEEDED.get(policy, ()):
        edges = name == "bucket_edges"
        if not (engine.queues.bucket_edges if edges else np.isfinite(getattr(engine.settings, name))):
            raise InputError(f"The {policy} policy needs {name}, which the trace does not show; set it too.")
