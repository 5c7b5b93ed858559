"""A reduced run of docs/tutorials/test-an-optimiser.md, from its code blocks to a compiled paper."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import gdbench
from test_docs import ROOT, read_examples


def test_tutorial_study_produces_verdict_table_and_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, title, text in read_examples(ROOT / "docs" / "tutorials" / "test-an-optimiser.md"):
        if title:
            Path(title).write_text(text, encoding="utf-8")
        else:
            exec(text, {})
    speed, quality = (tomllib.loads(Path(f"{name}.toml").read_text("utf-8")) for name in ("speed", "quality"))
    assert quality == speed | {"metric": "test-cost"}
    assert len(gdbench.Study(**speed).split_by_dataset()) == 3

    changes = {"seeds": 2, "epochs": 5, "data": [spec | {"rows": 200} for spec in speed["data"][:2]]}
    changes["sweep"] = speed["sweep"] | {"rules": speed["sweep"]["rules"][:2]}
    gdbench.run(quality | changes, out="results/quality")
    results = gdbench.run(speed | changes | {"epochs": 100}, out="results/speed")

    assert results.headline.startswith("On 2 data sets")
    assert set(results.summary["variant"]) == {"adamw batch 64", "cautious batch 64"}
    assert results.summary[["ratio_diabetes", "ratio_digits"]].min().tolist() == [1, 1]
    network = results.parts["digits"].tables.meta
    assert (network.hidden, network.tuning["cautious batch 64"].options.keys()) == ([32], {"weight_decay"})
    assert Path("results/speed/figures/profile.png").exists()
    assert r"variant & diabetes & digits" in Path("results/speed/summary.tex").read_text(encoding="utf-8")
    assert "cautious" in Path("results/quality/summary.tex").read_text(encoding="utf-8")
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
