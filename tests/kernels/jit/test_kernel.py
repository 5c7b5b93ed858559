"""Compiling, caching and calling a kernel, with a kernel that compiles quickly."""

import importlib
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

from gdkernels.jit import compile_in_parallel, kernel, numba_compiler, signature, workers
from gdkernels.runtime import cpu

READ_UNCACHED_SETTINGS = cpu.read_numba_settings.__wrapped__

SOURCE = """
from typing import NamedTuple
from gdkernels.jit import Kernel, register_emitter

class Terms(NamedTuple):
    count: int
    weight: float
    enabled: bool
    table: object

@register_emitter
def add_spec(spec, out):
    out[0] = out[0] + float(spec)

@Kernel
def combine_terms(spec, terms, out):
    out[0] = terms.count * terms.weight + terms.table[2] + 2 if terms.enabled else 0.0
    add_spec(spec, out)
"""


@pytest.fixture
def kernel_factory(tmp_path, monkeypatch):
    """A function that loads the kernel for a spec, as a new process would, and returns a call to it."""
    name = f"kernel_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    module = importlib.import_module(name)
    terms = module.Terms(3, 0.5, True, np.array([[1, 2], [10, 20]], np.int32))

    def load_kernel(spec, **overrides):
        out = np.zeros(2)
        code = kernel.Kernel(module.combine_terms.function).compile(spec, terms, out)
        return lambda: code(spec, terms._replace(**overrides), out) or out[0]

    return load_kernel


@pytest.fixture
def compiled_specs(monkeypatch):
    """The specs that this process has compiled."""
    specs, original = [], numba_compiler.compile_object_code
    monkeypatch.setattr(numba_compiler, "compile_object_code", lambda s: specs.append(s.spec) or original(s))
    return specs


def test_arguments_are_unboxed_and_second_load_hits_cache(kernel_factory, compiled_specs):
    assert kernel_factory(100)() == 113.5
    assert kernel_factory(100, count=np.int32(-2), weight=4)() == 104
    assert kernel_factory(100, enabled=np.False_)() == 100
    with pytest.raises(TypeError, match="integer"):
        kernel_factory(100, count="three")()
    assert compiled_specs == [100]


@pytest.mark.parametrize("intact_bytes", [0, 200], ids=["empty", "zeroed"])
def test_corrupt_cache_entry_is_recompiled(kernel_factory, compiled_specs, intact_bytes):
    kernel_factory(100)
    (entry,) = kernel.KERNEL_CACHE.directory.iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:intact_bytes].ljust(len(content), b"\0") if intact_bytes else b"")
    assert (kernel_factory(100)(), kernel_factory(100)(), compiled_specs) == (113.5, 113.5, [100, 100])


def test_kernel_runs_when_cache_path_is_a_file(kernel_factory, tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    assert kernel_factory(100)() == 113.5


@pytest.mark.parametrize(
    "apply_change",
    [
        lambda patch: patch.setattr(signature, "version", lambda name: f"{name} 99"),
        lambda patch: patch.setattr(signature.llvm, "get_host_cpu_name", lambda: "another"),
        lambda patch: patch.setenv("NUMBA_CPU_FEATURES", "+sse2"),
        lambda patch: patch.setenv("NUMBA_OPT", "1"),
        lambda patch: Path(".numba_config.yaml").write_text("cpu_name: generic"),
    ],
    ids=["libraries", "cpu", "features", "settings", "file"],
)
def test_cache_key_depends_on_libraries_and_cpu(monkeypatch, tmp_path, apply_change):
    monkeypatch.chdir(tmp_path)
    for module in (signature, cpu):
        monkeypatch.setattr(module, "read_numba_settings", READ_UNCACHED_SETTINGS)
    original_digest = signature.compute_target_digest.__wrapped__()
    apply_change(monkeypatch)
    assert signature.compute_target_digest.__wrapped__() != original_digest


@pytest.mark.parametrize("worker_behavior", ["succeeds", "crashes", "cannot start"])
def test_compile_in_parallel_tolerates_worker_failure(
    kernel_factory, compiled_specs, monkeypatch, worker_behavior
):
    monkeypatch.setattr(workers, "count_usable_cores", lambda: 2)
    if worker_behavior == "succeeds":
        compile_locally = numba_compiler.compile_object_code

        def compile_after_worker(kernel_signature):
            while len(list(kernel.KERNEL_CACHE.directory.glob("[!.]*"))) < 2:
                time.sleep(0.02)
            return compile_locally(kernel_signature)

        monkeypatch.setattr(numba_compiler, "compile_object_code", compile_after_worker)
    elif worker_behavior == "crashes":
        monkeypatch.setenv("PYTHONHOME", "nonexistent")
    else:
        monkeypatch.setattr(sys, "executable", str(Path("nonexistent", "python")))
    with compile_in_parallel():
        calls = [kernel_factory(spec) for spec in (100, 200, 300)]
        assert not compiled_specs
    assert [call() for call in calls] == [113.5, 213.5, 313.5]
    assert len(compiled_specs) == (1 if worker_behavior == "succeeds" else 3)


def test_call_compiles_deferred_kernel_immediately(kernel_factory):
    with compile_in_parallel():
        assert kernel_factory(100)() == 113.5


def test_kernel_is_not_cached_if_numba_read_other_settings(kernel_factory, compiled_specs, monkeypatch):
    monkeypatch.setattr(numba_compiler, "read_numba_settings", lambda: {"NUMBA_CPU_NAME": "another"})
    assert (kernel_factory(100)(), kernel_factory(100)(), compiled_specs) == (113.5, 113.5, [100, 100])
