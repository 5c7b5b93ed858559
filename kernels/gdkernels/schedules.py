"""Step size (learning rate) schedules. Each maps progress, updates / horizon, to a factor of at most 1."""

from collections.abc import Callable

import numpy as np

from gdkernels.composites import Numbers

SCHEDULES: dict[str, Callable[[Numbers], Numbers]] = {
    "constant": lambda progress: 1.0,
    "inverse-time": lambda progress: 1 / (1 + progress),
    "linear": lambda progress: 1 - np.minimum(progress, 1),
    "cosine": lambda progress: 0.5 + 0.5 * np.cos(np.pi * np.minimum(progress, 1)),
}


def compute_warmup_factor(update: Numbers, warmup: Numbers) -> Numbers:
    """Return an additional factor that rises linearly to 1 over the first `warmup` updates."""
    return np.minimum((update + 1) / warmup, 1)
