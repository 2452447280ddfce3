"""Divides the time that an engine was busy among the requests that it ran."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints

_TINY = 1e-9


class EngineUse:
    """At any moment, prefills take what they would need alone, and decodes share the rest equally."""

    def __init__(
        self, arrival: Floats, admitted: Floats, first: Floats, finish: Floats, own_prefill: Floats
    ) -> None:
        moments = np.array([arrival, admitted, first, finish])
        edges, places = np.unique(moments, return_inverse=True)
        self._arrival, self._admitted, self._first, self._finish = places.reshape(moments.shape)
        self._widths = np.r_[np.diff(edges), 0]
        self._density = own_prefill / np.maximum(first - admitted, own_prefill + _TINY)
        prefills = self._summed(self._admitted, self._first, self._density)
        decodes = self._summed(self._first, self._finish, np.ones(len(arrival)))
        to_prefills = np.where(decodes > 0, np.minimum(prefills, 1), 1) * (prefills > _TINY)
        self._per_prefill = to_prefills / np.maximum(prefills, _TINY)
        self._per_decode = (1 - to_prefills) * (decodes > 0) / np.maximum(decodes, 1)
        in_flight = self._summed(self._arrival, self._finish, np.ones(len(arrival)))
        self._crowding = in_flight * ((prefills > _TINY) | (decodes > 0))

    def times(self, weights: Floats | float = 1.0) -> Floats:
        """Each request's part. `weights` count some intervals between the edges more than others."""
        prefill = self._integral(self._admitted, self._first, self._per_prefill * weights)
        return self._density * prefill + self._integral(self._first, self._finish, self._per_decode * weights)

    def shared_out(self, delays: Floats) -> Floats:
        """Each request's delay goes to those that used the engine meanwhile, most where it was crowded."""
        met = np.maximum(self._integral(self._arrival, self._finish, self._crowding), _TINY)
        return self.times(self._summed(self._arrival, self._finish, delays / met) * self._crowding)

    def _summed(self, since: Ints, until: Ints, values: Floats) -> Floats:
        """In each interval, the sum over the requests that span it."""
        size = len(self._widths)
        sums = np.cumsum(np.bincount(since, values, size) - np.bincount(until, values, size))
        return np.where(sums > _TINY, sums, 0.0)

    def _integral(self, since: Ints, until: Ints, rate: Floats) -> Floats:
        total = np.r_[0, np.cumsum(rate * self._widths)]
        return np.asarray(total[until] - total[since])
