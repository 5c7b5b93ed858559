"""Loading a custom function, and detecting edits to its code."""

import importlib
import pickle
import sys

import cloudpickle
import pytest

from gdbench.errors import InputError
from gdbench.plugins import load_function


@pytest.mark.parametrize(
    ("source", "reference", "expected_text"),
    [
        (None, "custom.py:f", "No such file"),
        (None, "custom:f", "No module named"),
        ("def f(): pass", "custom.py", "file.py:function"),
        ("def g(): pass", "custom.py:f", "no attribute 'f'"),
        ("f = 3", "custom.py:f", "not a function"),
        ("def f(", "custom.py:f", "SyntaxError"),
        ("raise SystemExit(3)", "custom.py:f", "SystemExit"),
    ],
)
def test_load_error_names_cause(tmp_path, source, reference, expected_text):
    if source:
        (tmp_path / "custom.py").write_text(source)
    with pytest.raises(InputError, match=f"Cannot load {reference}.*{expected_text}"):
        load_function(str(tmp_path / reference))


@pytest.mark.parametrize("reference", ["custom.py:f", "custom:f"])
def test_editing_helper_changes_function_and_digest(tmp_path, reference):
    (tmp_path / "custom.py").write_text("import local_helper\ndef f(): return local_helper.SHIFT")
    loaded = []
    for shift in (0, 0, 1):
        (tmp_path / "local_helper.py").write_text(f"SHIFT = {shift}")
        loaded.append(load_function(str(tmp_path / reference)))
    functions, digests = zip(*loaded, strict=True)
    assert [function() for function in functions] == [0, 0, 1]
    assert digests[0] == digests[1] != digests[2]


def test_function_is_pickled_with_its_helpers(tmp_path):
    (tmp_path / "custom.py").write_text("import local_helper\ndef f(): return local_helper.twice(2)")
    (tmp_path / "local_helper.py").write_text("def twice(x): return 2 * x")
    payload = cloudpickle.dumps(load_function(f"{tmp_path}/custom.py:f")[0])
    assert "local_helper" not in sys.modules
    assert pickle.loads(payload)() == 4


@pytest.mark.parametrize(
    ("reference", "import_line"),
    [
        ("outer.solver:f", "from .helper import SHIFT"),
        ("custom.py:f", "from outer.helper import SHIFT"),
    ],
)
@pytest.mark.parametrize("is_already_imported", [False, True])
def test_edit_to_package_in_another_directory_is_loaded(
    tmp_path, monkeypatch, reference, import_line, is_already_imported
):
    package = tmp_path / "lib" / "outer"
    package.mkdir(parents=True)
    for path in (package / "solver.py", tmp_path / "custom.py"):
        path.write_text(f"{import_line}\ndef f(): return SHIFT")
    (package / "__init__.py").touch()
    (package / "helper.py").write_text("SHIFT = 0")
    monkeypatch.syspath_prepend(package.parent)
    if is_already_imported:
        importlib.import_module("outer.helper")
    try:
        _, old_digest = load_function(str(tmp_path / reference))
        (package / "helper.py").write_text("SHIFT = 10")
        function, digest = load_function(str(tmp_path / reference))
        assert (function(), digest != old_digest) == (10, True)
        assert ("outer.helper" in sys.modules) is is_already_imported
    finally:
        for name in ("outer", "outer.helper"):
            sys.modules.pop(name, None)
