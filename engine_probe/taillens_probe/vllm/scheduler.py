"""vLLM's own schedulers, with the hooks mixed in."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler

from taillens_probe.vllm.hooks import Hooks


class _Sync(Hooks, SyncScheduler):  # type: ignore[misc]
    pass


class Scheduler(Hooks, AsyncScheduler):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Becomes the scheduler that vLLM would have chosen without the flag."""
        config = kwargs.get("vllm_config", args[0] if args else None)
        if getattr(getattr(config, "scheduler_config", None), "async_scheduling", True):
            return super().__new__(cls)
        return _Sync(*args, **kwargs)
