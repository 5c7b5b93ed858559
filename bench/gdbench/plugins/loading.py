"""Import a custom rule or solver from a reference such as `file.py:function`."""

import functools
import hashlib
import importlib
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gdkernels as gk
from gdbench.errors import InputError

RETAINED_PACKAGES = {"gdbench", "gdkernels", "__main__", "__mp_main__"}
"""They are never imported anew."""


def resolve_rule(rule: str | Callable[..., Any]) -> gk.Rule:
    """Return the update rule for a built-in name, a `file.py:function` reference or a function."""
    if isinstance(rule, str):
        if rule in gk.RULES:
            return gk.RULES[rule]
        if ":" not in rule:
            raise InputError(f"Unknown rule {rule!r}; expected {', '.join(gk.RULES)} or file.py:function.")
        rule, _ = load_function(rule)
    try:
        return gk.Rule.from_function(rule)
    except gk.RuleError as error:
        raise InputError(str(error)) from error


def load_function(reference: str) -> tuple[Callable[..., Any], str]:
    """Import `file.py:name` or `module:name` anew, and return the function and a digest of its code.

    The digest covers the function's package and every imported package that is not an installed library.
    """
    location, separator, name = reference.rpartition(":")
    try:
        if not separator:
            raise ValueError("expected file.py:function or module:function")
        module, files = _import_module(Path(location).absolute())
        function = getattr(module, name)
        if not callable(function):
            raise TypeError(f"{name} is not a function")
        digest = hashlib.sha256(b"".join([name.encode(), *(file.read_bytes() for file in files)]))
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {Path(reference).name}. {type(error).__name__}: {error}") from error
    return function, digest.hexdigest()


@functools.cache
def is_library_directory(directory: Path) -> bool:
    """Return whether `directory` is in the standard library or in an installed distribution."""
    if directory == directory.parent:
        return False
    is_installed = any(directory.glob("*.dist-info")) and directory != Path.cwd()
    return (
        is_installed
        or directory == Path(sysconfig.get_path("stdlib"))
        or is_library_directory(directory.parent)
    )


def _import_module(path: Path) -> tuple[ModuleType, list[Path]]:
    """Return the module at `path`, and the source files of its package and of the user's imports."""
    # Modules that the process has already imported may predate an edit.
    previous_modules = _remove_user_modules()
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    # Bytecode is validated by size and by mtime in seconds, so after a quick edit it could be stale.
    previous_bytecode_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = _execute_file(path) if path.suffix == ".py" else importlib.import_module(path.name)
    finally:
        sys.dont_write_bytecode = previous_bytecode_flag
        sys.path.remove(str(path.parent))
        # A module that is not in `sys.modules` is pickled by value for a cluster.
        user_modules = _remove_user_modules()
        sys.modules.update(previous_modules)
    packages = [*user_modules.values(), sys.modules.get(module.__name__.partition(".")[0])]
    directories = {Path(entry) for package in packages for entry in _get_attribute(package, "__path__") or ()}
    files = {
        Path(file) for item in (module, *user_modules.values()) if (file := _get_attribute(item, "__file__"))
    }
    files.update(file for directory in directories for file in directory.rglob("*.py"))
    return module, sorted(filter(Path.is_file, files))


def _execute_file(path: Path) -> ModuleType:
    """Return the module of a source file, under a name that shadows no other and ignoring cached bytecode."""
    module = ModuleType(f"gdbench_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        del sys.modules[module.__name__]
    return module


def _get_attribute(module: ModuleType | None, name: str) -> Any:
    """Return an attribute or None, without triggering a lazy module's import."""
    return getattr(module, "__dict__", {}).get(name)


def _remove_user_modules() -> dict[str, ModuleType]:
    """Remove the packages that are not libraries from `sys.modules`, and return their modules."""
    user_packages, retained_packages = set[str](), set(RETAINED_PACKAGES)
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package not in retained_packages and (file := _get_attribute(module, "__file__")):
            # An extension module cannot be imported twice.
            is_retained = Path(file).suffix != ".py" or is_library_directory(Path(file).parent)
            (retained_packages if is_retained else user_packages).add(package)
    user_packages -= retained_packages
    return {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in user_packages
    }
