"""The vLLM plug-in: `vllm serve … --scheduler-cls taillens_probe.vllm.Scheduler`."""

from typing import Any


def __getattr__(name: str) -> Any:
    # On demand, so that the rest of this package can be imported without vLLM.
    if name == "Scheduler":
        from taillens_probe.vllm.scheduler import Scheduler

        return Scheduler
    raise AttributeError(name)
