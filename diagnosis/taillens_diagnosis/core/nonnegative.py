"""Non-negative least squares in a few unknowns. scipy has it, but takes as long to import as a fit takes."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask

# Swapping all wrong unknowns at once is quick, but can cycle. Swapping only the first always ends (Murty).
_BLOCK_SWAPS = 4
_ROUNDING = 1e-12  # of the target: a smaller pull on an unknown at zero is no reason to free it


def solve_nonnegative(normal: Floats, target: Floats, free: Mask) -> Floats:
    """Minimises `x @ normal @ x / 2 - target @ x` for `x >= 0`. `free` is a guess at which are above 0."""
    identity, least_pull = np.eye(len(target)), _ROUNDING * np.abs(target).max()
    for swaps in range(_BLOCK_SWAPS + 2 ** len(target)):
        x = np.linalg.solve(np.where(free & free[:, None], normal, identity), target * free)
        wrong = np.where(free, x < 0, target - normal @ x > least_pull)
        if not wrong.any():
            break
        free = free ^ (wrong if swaps < _BLOCK_SWAPS else np.arange(len(x)) == wrong.argmax())
    return np.asarray(np.maximum(x, 0))
