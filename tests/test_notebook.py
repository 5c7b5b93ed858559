"""Run the starter notebook's cells in this process, rendering each cell's value as Jupyter does."""

import ast
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

NOTEBOOK = Path(__file__).parents[1] / "examples" / "start.ipynb"


def run_cell(source, namespace):
    """Execute `source` and return the value of its final expression, or None."""
    *statements, last_statement = ast.parse(source).body
    exec(compile(ast.Module(statements, []), NOTEBOOK.name, "exec"), namespace)
    if isinstance(last_statement, ast.Expr):
        return eval(ast.unparse(last_statement), namespace)
    return exec(ast.unparse(last_statement), namespace)


def test_notebook_runs_and_renders_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    cells, namespace = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"], {}
    values = [run_cell("".join(cell["source"]), namespace) for cell in cells if cell["cell_type"] == "code"]
    plt.close(namespace["figure"])

    line, paths, classic, table = (value._repr_html_() for value in values if hasattr(value, "_repr_html_"))
    assert [page.count("<figure") for page in (line, paths, classic)] == [2, 3, 4]
    assert "stochastic" in table
    assert namespace["path"].shape == (201, 2)
    np.testing.assert_allclose(namespace["path"][-1], [3, 2], atol=0.7)
    assert namespace["results"].verdict.leaders
    assert not list(tmp_path.iterdir())
