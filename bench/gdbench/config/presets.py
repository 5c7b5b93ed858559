"""Create studies from command-line options: a comparison, or a built-in experiment."""

import contextlib
import json
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from itertools import cycle
from typing import Any

from gdbench.config.files import create_study
from gdbench.config.study import DataSpec, Study
from gdbench.config.variant import Sweep, parse_list
from gdbench.errors import InputError

EXPERIMENTS = ("classic", "line", "paths")
DEFAULT_EXPERIMENTS = EXPERIMENTS[:2]


def create_comparison_study(sources: Sequence[str], options: Mapping[str, Any]) -> Study:
    """Return the study for the `options` of `compare`. An option that is None takes its default."""
    settings = _drop_none_values(options)
    data = {key: settings.pop(key) for key in DataSpec.model_fields if key in settings and key != "seed"}
    if "step" in settings:
        settings["steps"] = settings.pop("step")
    sweep = {key: parse_list(settings.pop(key)) for key in Sweep.model_fields if key in settings}
    variants, solvers = settings.pop("variants", ()), parse_list(settings.pop("solvers", ()))
    labels = data.pop("label", None)
    labels = list(labels) if isinstance(labels, list | tuple) else [labels]
    if len(labels) not in (1, len(sources)):
        raise InputError(f"Got {len(labels)} labels; expected one, or one per data set ({len(sources)}).")
    specs = [data | {"source": source, "label": label} for source, label in zip(sources, cycle(labels))]
    if len(specs) > 1 and "test" in data:
        raise InputError("A test file belongs to one data set. Set `test` per data set in a study file.")
    settings["data"] = specs if len(specs) > 1 else specs[0]
    settings["sweep"] = None if variants and not sweep else sweep
    settings["variants"] = [*variants, *({"solver": solver} for solver in solvers)]
    settings["tune"] = _parse_tuning_grid(settings.get("tune", {}))
    return create_study(settings)


def create_experiment_study(
    name: str,
    *,
    data: str | None = None,
    seed: int = 0,
    step: float | None = None,
    threads: int | None = None,
) -> Study:
    """Return a built-in experiment. `step` applies to every variant, but in `line` only to the first."""
    if name not in EXPERIMENTS:
        raise InputError(
            f"Unknown experiment {name!r}; choose {', '.join(EXPERIMENTS[:-1])} or {EXPERIMENTS[-1]}."
        )
    if name != "classic" and data is not None:
        raise InputError(f"The {name} experiment generates its data; only classic takes other data.")
    path = resources.files("gdbench.config") / "experiments" / f"{name}.toml"
    settings = tomllib.loads(path.read_text("utf-8"))
    if name == "classic":
        settings["data"] |= _drop_none_values({"source": data, "seed": seed})
    settings |= _drop_none_values({"first_seed": seed, "threads": threads})
    for variant in settings["variants"][: 1 if name == "line" else None]:
        variant |= _drop_none_values({"step": step})
    return create_study(settings)


def override_threads(study: Study, threads: int | None) -> Study:
    return study if threads is None else create_study(dict(study) | {"threads": threads})


def _drop_none_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parse_tuning_grid(tune: Mapping[str, Any] | Sequence[str] | str) -> dict[str, list[Any]]:
    """Return each option's candidate values, from a mapping or from strings such as `momentum=0.5,0.9`."""
    if isinstance(tune, Mapping):
        return {name: parse_list(values) for name, values in tune.items()}
    grid: dict[str, list[Any]] = {}
    for text in [tune] if isinstance(tune, str) else tune:
        name, separator, values = text.partition("=")
        if not (name.strip() and separator and values.strip()) or "=" in values:
            raise InputError(f"--tune must be NAME=VALUE,VALUE, such as momentum=0.5,0.9, not {text!r}.")
        grid.setdefault(name.strip(), []).extend(map(_parse_value, parse_list(values)))
    return grid


def _parse_value(text: str) -> Any:
    """Return `text` as a number or a boolean if it is one, else unchanged."""
    for parse in (json.loads, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text
