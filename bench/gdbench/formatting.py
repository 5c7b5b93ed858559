"""Format numbers, durations, lists and names for messages and tables."""

import math
import re
from collections.abc import Sequence

MISSING = "–"


def format_number(value: float) -> str:
    """Return `value` with three significant digits, or with all integer digits if it is below 1e9."""
    if math.isnan(value):
        return MISSING
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, ms or µs, or MISSING if it is not finite."""
    if not math.isfinite(seconds):
        return MISSING
    for unit, unit_seconds in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * unit_seconds:
            return f"{format_number(seconds / unit_seconds)} {unit}"
    return f"{format_number(seconds * 1e6)} µs"


def format_count(amount: float, noun: str) -> str:
    """Return `amount` with the singular or plural of `noun`: `1 pass`, `2 passes`."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{format_number(amount)} {noun if format_number(amount) == '1' else plural}"


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    """Return `a, b and c`. A list longer than `max_count` is truncated, and ends in `and N others`."""
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_variant_name(stored_name: str) -> str:
    """Return the display name of a variant: `sgd full` is "full batch", and `adam full` "adam full batch"."""
    return re.sub(r"^(?:sgd |(\w+ ))full(?! batch)(?= |$)", r"\1full batch", stored_name)


def format_status(status: str) -> str:
    """Return the display text of a run's status, or of status counts such as `3 converged, 2 budget`."""
    return status.replace("budget", "stopped at its limit")
