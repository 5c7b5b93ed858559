"""Convert studies from TOML files and dictionaries, and back, with errors that name the invalid key."""

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gdbench.config.study import DataSpec, Study, SuiteDataSpec, Thresholds
from gdbench.config.variant import (
    ConfigSection,
    FunctionSource,
    Sweep,
    Variant,
    get_function_name,
    is_custom_rule,
)
from gdbench.errors import InputError

BUILTIN_SOURCES = ("mnist-5k", "mnist", "fashion-mnist", "line", "plane")
_SECTION_TYPES: dict[object, type[ConfigSection]] = {
    "data": DataSpec,
    "sets": SuiteDataSpec,
    "sweep": Sweep,
    "variants": Variant,
    "track": Thresholds,
}


def create_study(settings: Mapping[str, Any], error_prefix: str = "") -> Study:
    """Return the validated study, or raise an `InputError` whose lines start with `error_prefix`."""
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        # Pydantic also reports a list whose items are all invalid as "too short", which is misleading.
        details = [item for item in error.errors() if item["type"] != "too_short" or not item["input"]]
        raise InputError("\n".join(error_prefix + _format_error(item) for item in details[:10])) from None


def read_study(path: str | Path) -> Study:
    """Return the study in a TOML file, with its paths resolved against the file's directory."""
    path = Path(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the study {path}: {getattr(error, 'strerror', error)}") from None
    study, directory = create_study({"name": path.stem} | settings, f"{path}: "), path.absolute().parent
    return map_paths(study, lambda relative_path: str(directory / Path(str(relative_path)).expanduser()))


def serialize_study(study: Study) -> dict[str, Any]:
    """Return the study as JSON values. Paths lose their directories, because results are shared."""
    return map_paths(study, get_function_name).model_dump(mode="json")


def get_custom_rules(study: Study) -> dict[str, FunctionSource]:
    """Return the custom rules, keyed by their names in the result tables."""
    variants = study.list_variants()
    return {variant.method_name: variant.rule for variant in variants if is_custom_rule(variant.rule)}


def map_paths(study: Study, transform: Callable[[FunctionSource], FunctionSource]) -> Study:
    """Return the study with `transform` applied to every data file, custom rule and custom solver."""

    def map_data(spec: DataSpec) -> DataSpec:
        paths = {"source": spec.source, "test": spec.test}
        file_keys = [key for key, path in paths.items() if path and path not in BUILTIN_SOURCES]
        return spec.model_copy(update={key: transform(getattr(spec, key)) for key in file_keys})

    def map_rule(rule: FunctionSource) -> FunctionSource:
        return transform(rule) if is_custom_rule(rule) else rule

    def map_variant(variant: Variant) -> Variant:
        solver = variant.solver and transform(variant.solver)
        return variant.model_copy(update={"rule": map_rule(variant.rule), "solver": solver})

    variants, specs = tuple(map(map_variant, study.variants)), tuple(map(map_data, study.sets))
    sweep = study.sweep and study.sweep.model_copy(update={"rules": tuple(map(map_rule, study.sweep.rules))})
    return study.model_copy(
        update={"data": map_data(study.data), "sets": specs, "variants": variants, "sweep": sweep}
    )


def _format_error(details: ErrorDetails) -> str:
    """Return one pydantic error as a line that names the key, such as `variants[2].step`."""
    location = details["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    key = re.sub(r"^sets", "data", key)
    if details["type"] == "extra_forbidden":
        fields = (_SECTION_TYPES[location[0]] if len(location) > 1 else Study).model_fields
        valid_keys = [name for name in fields if name not in ("sets", "validation")]
        matches = difflib.get_close_matches(str(location[-1]), valid_keys, 1)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        return f"unknown key {key!r}.{hint} The valid keys are {', '.join(valid_keys)}."
    if details["type"] == "value_error":
        reason = details["msg"].removeprefix("Value error, ")
    else:
        reason = f"{details['msg']}, not {details['input']!r}"
    return f"{key}: {reason}." if key else f"{reason}."
