"""The levels of a run: the same load at each number of clients, or at each arrival rate."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile

from taillens_data.tables import CONCURRENCY_KEY, REQUEST_RATE_KEY, STAGE_KEY
from taillens_diagnosis.core import words
from taillens_probe.lab.load import Planned


@dataclass(frozen=True)
class Level:
    """With neither `clients` nor `rate`, the requests keep their planned times."""

    load: Sequence[Planned]
    clients: int | None = None
    rate: float | None = None  # requests/s
    duration_s: float | None = None  # the load repeats for this long; None sends it once
    in_sweep: bool = False
    seed: int = 0

    @property
    def name(self) -> str:
        if self.clients:
            return words.count(self.clients, "user")
        return f"{self.rate:g}/s" if self.rate else ""

    @property
    def labels(self) -> dict[str, str]:
        key, value = (CONCURRENCY_KEY, self.clients) if self.clients else (REQUEST_RATE_KEY, self.rate)
        if value is None:
            return {}
        return {key: f"{value:g}"} | ({STAGE_KEY: self.name} if self.in_sweep else {})

    def requests(self) -> Iterator[Planned]:
        """For a closed loop with a duration, the requests never end and their times are not used."""
        if not self.labels:
            return iter(self.load)
        requests = islice(self._repeated(), None if self.duration_s else len(self.load))
        if not self.rate:
            return requests
        timed = _at_poisson_times(requests, self.rate, random.Random(self.seed))
        return takewhile(lambda each: each.at_s < (self.duration_s or math.inf), timed)

    def _repeated(self) -> Iterator[Planned]:
        """New names give new text, so that no level or repeat finds an earlier one's prompts in the cache."""
        labels = self.labels
        for repeat in count():
            suffix = f"/{self.clients or self.rate:g}/{repeat}" if repeat or self.in_sweep else ""
            for request in self.load:
                yield replace(
                    request,
                    id=request.id + suffix,
                    shared=tuple((name + suffix, length) for name, length in request.shared),
                    attributes=(*request.attributes, *labels.items()),
                )


def _at_poisson_times(requests: Iterator[Planned], rate: float, rng: random.Random) -> Iterator[Planned]:
    at_s = 0.0
    for request in requests:
        yield replace(request, at_s=at_s)
        at_s += rng.expovariate(rate)
