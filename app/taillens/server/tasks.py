"""Work that the server repeats."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from taillens.base.escaping import for_terminal
from taillens_data.errors import TaillensError

_log = logging.getLogger(__name__)
_STOP_WAIT_S = 10


@dataclass(frozen=True)
class Task:
    name: str
    interval_s: float
    run: Callable[[], None]
    interrupt: Callable[[], None] = lambda: None  # asks a long `run` to end early


@contextmanager
def repeating(tasks: Sequence[Task]) -> Iterator[None]:
    """Each task has a thread, so that a slow or failing one holds up no other."""
    stop = threading.Event()
    threads = [
        threading.Thread(target=_repeat, args=(task, stop), name=task.name, daemon=True) for task in tasks
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for task in tasks:
            task.interrupt()
        deadline = time.monotonic() + _STOP_WAIT_S
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _repeat(task: Task, stop: threading.Event) -> None:
    failing = False
    while not stop.is_set():
        started = time.monotonic()
        try:
            task.run()
            failing = False
        except Exception as error:
            if not failing:
                explained = isinstance(error, TaillensError)
                said = f"{task.name} failed, and is tried again every {task.interval_s:g} s."
                _log.error(
                    "%s", f"{said} {for_terminal(str(error))}" if explained else said, exc_info=not explained
                )
            failing = True
        stop.wait(max(0, started + task.interval_s - time.monotonic()))
