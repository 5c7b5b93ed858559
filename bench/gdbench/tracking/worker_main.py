"""The script of a worker process, which measures the workloads of one source tree on request.

Requests and responses are lines of JSON. gdbench is imported only after imports are redirected to the tree.
"""

import gc
import json
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE_PARENTS = {"gdbench": "bench", "gdkernels": "kernels"}


class RevisionFinder:
    """An import hook that loads from `root` whatever Python would otherwise load from `working_tree`."""

    def __init__(self, root: Path, working_tree: Path, sources: Mapping[str, str]) -> None:
        """`sources` has the directory in `root` of each package of which a copy is installed."""
        self.root, self.working_tree, self.sources = root, working_tree, sources
        self.package_parents = {
            name: root / parent for name, parent in PACKAGE_PARENTS.items() if (root / parent / name).is_dir()
        }
        self.verified_modules = {"__main__", "__mp_main__"}

    def install_hook(self) -> None:
        entries = [*self.package_parents.values(), self.root / "src", self.root, *map(Path, sys.path)]
        sys.path[:] = [str(self.redirect_path(entry)) for entry in entries]
        sys.meta_path.insert(0, self)

    def redirect_path(self, path: Path) -> Path:
        """Return the equivalent under `root` of a source path in the working tree, or else `path`."""
        path = path.resolve()
        # A virtual environment or a cache may be inside the working tree, but belongs to no revision.
        prefixes = (self.root, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve())
        excluded = [prefix for prefix in prefixes if prefix.is_relative_to(self.working_tree)]
        is_excluded = "site-packages" in path.parts or any(map(path.is_relative_to, excluded))
        if is_excluded or not path.is_relative_to(self.working_tree):
            return path
        return self.root / path.relative_to(self.working_tree)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        """Return the other finders' spec under `root`, because editable installs bypass `sys.path`."""
        if path is not None:
            return None
        if name in self.sources:
            return self._find_in_directory(name, self.root / self.sources[name])
        specs = (finder.find_spec(name, None, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        directory = Path(spec.origin).resolve().parents[bool(spec.submodule_search_locations)]
        if self.redirect_path(directory) == directory:
            return spec
        return self._find_in_directory(name, self.redirect_path(directory))

    def _find_in_directory(self, name: str, directory: Path) -> ModuleSpec:
        if (spec := PathFinder.find_spec(name, [str(directory)])) is None:
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        if spec.origin is None:  # a namespace package would search `sys.path` again
            spec.submodule_search_locations = [str(directory / name)]
        return spec

    def verify_imports(self) -> None:
        """Raise ImportError if a module came from another tree, which would make every check pass."""
        for name in sys.modules.keys() - self.verified_modules:
            if file := getattr(sys.modules[name], "__dict__", {}).get("__file__"):
                path, parent = Path(file).resolve(), self.package_parents.get(name.partition(".")[0])
                if self.redirect_path(path) != path or (parent and not path.is_relative_to(parent)):
                    raise ImportError(f"{name} was loaded from {path}, which belongs to another revision")
            self.verified_modules.add(name)


def _serialize_error(error: BaseException, root: Path) -> dict[str, Any]:
    """Return the fields of a `WorkerFailure`. `gdbench.errors` may not have been imported."""
    if isinstance(error, getattr(sys.modules.get("gdbench.errors"), "InputError", ())):
        return {"reason": str(error), "is_input_error": True}
    reason = f"{type(error).__name__}: {error}"
    while error.__cause__:
        error = error.__cause__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if (
            path.is_relative_to(root)
            and "site-packages" not in path.parts
            and "gdbench/tracking" not in path.as_posix()
        ):
            return {"reason": f"{reason} ({path.relative_to(root)}, line {frame.lineno})"}
    return {"reason": reason}


def serve_requests(settings: dict[str, Any]) -> None:
    """Respond to each request on stdin until it is closed."""
    # Move the pipes to private descriptors, because a custom solver may use stdin or stdout.
    requests, responses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.set_threshold(100_000)  # fewer collections shorten start-up and disturb fewer rounds
    finder = RevisionFinder(Path(settings["root"]), Path(settings["working_tree"]), settings["sources"])
    finder.install_hook()
    jobs: Mapping[str, Any] = {}
    for line in requests:
        query, name, repeat_count = json.loads(line)
        try:
            from gdbench.tracking.clock import time_round
            from gdbench.tracking.jobs import load_jobs

            jobs = jobs or load_jobs(settings)
            if legacy_module := sys.modules.get("gdbench.tracking.workloads.variants"):
                # Version 0.2 clips a timed round to these bounds. Both revisions must time the entire run.
                vars(legacy_module).update(FEWEST_UPDATES=sys.maxsize, MOST_SOLVER_UPDATES=sys.maxsize)
            value: Any = list(jobs)
            if query == "accuracy":
                value = jobs[name].results()
            elif query == "seconds":
                value = time_round(jobs[name].run, repeat_count, settings["threads"])
            finder.verify_imports()
            response = {"value": value}
        except (Exception, SystemExit) as error:
            response = {"failure": _serialize_error(error, finder.root)}
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    serve_requests(json.loads(sys.argv[1]))
