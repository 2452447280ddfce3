"""Replicas of a fleet that served too few requests to be fitted, as pods do that an autoscaler soon stops.

A fit of five requests would take a slow replica's time for their own work, and call it healthy. So they
get only the lower bound on own work that they give each other, and the rest of their time is unexplained.
"""

from collections.abc import Mapping

import numpy as np

from taillens_diagnosis.core.arrays import Ints
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN
from taillens_diagnosis.core.traffic import Traffic

TOO_FEW = (
    f"A replica with fewer than {MIN_FOR_MEDIAN} requests is not modelled. Widen the window; if one engine "
    "goes by many names, name a steadier attribute with --replica-from."
)
_MOST_APART = 16  # each costs a shard, and more would drown the others in the fleet's table


def pools(traffic: Traffic, rows: Mapping[str, Ints]) -> dict[str, tuple[str, ...]]:
    """Of these replicas of a fleet, the short-lived ones, by the name that they are reported under.

    A few keep their own names. Many share one ledger for each model.
    """
    short = [name for name, own in rows.items() if len(own) < MIN_FOR_MEDIAN]
    if len(short) <= _MOST_APART:
        return {name: (name,) for name in short}
    codes, models = traffic.codes("model")
    labels = ["(short-lived replicas)", *(f"(short-lived replicas of {model})" for model in models)]
    found: dict[str, list[str]] = {}
    for name in short:
        found.setdefault(labels[np.bincount(codes[rows[name]].astype(np.int64) + 1).argmax()], []).append(
            name
        )
    return {label: tuple(names) for label, names in found.items()}
