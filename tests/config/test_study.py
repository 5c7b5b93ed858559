import json
from pathlib import Path

import pytest

from gdbench.config import Variant, create_study, read_study
from gdbench.config.files import serialize_study
from gdbench.config.presets import create_comparison_study, create_experiment_study
from gdbench.errors import InputError


def test_default_study_has_four_batch_sizes_and_adaptive_seeds_and_budgets():
    study = create_comparison_study(["mnist"], {})
    assert [variant.batch_size for variant in study.list_variants()] == [1, 32, 500, "full"]
    assert (study.seeds, study.training_gap, study.l2, study.epochs) == (None, 1e-2, 1e-4, None)


@pytest.mark.parametrize(("gap", "precision"), [(1e-4, "float32"), (9e-5, "float64")])
def test_precision_is_derived_from_gap(gap, precision):
    assert create_study({"gap": gap}).dtype == precision


def test_sweep_lists_each_combination_once():
    sweep = {"batch_sizes": "8, full,8", "rules": ["sgd", "adam"], "schedules": "cosine", "step": "0.1,1"}
    names = [variant.label for variant in create_comparison_study(["mnist"], sweep).list_variants()]
    assert len(set(names)) == len(names) == 8
    assert names[0] == "sgd batch 8 cosine step 0.1"


def test_similar_step_sizes_get_distinct_names():
    assert len(create_comparison_study(["mnist"], {"steps": [0.1000001, 0.1000002]}).list_variants()) == 8


@pytest.mark.parametrize(
    ("settings", "expected_fragments"),
    [
        ({"seedss": 3}, ["'seedss'", "Did you mean 'seeds'", "gap"]),
        ({"data": {"lable": "y"}}, ["data.lable", "label", "pca"]),
        ({"track": {"slow": 1}}, ["track.slow", "slowdown"]),
        ({"variants": [{}, {"stepp": 1}]}, ["variants[2].stepp", "step"]),
        ({"sweep": {"rules": ["adamq"]}}, ["sweep.rules[1]", "'adamq'", "adam, ", "svrg"]),
        ({"sweep": {"batch_sizes": [0]}}, ["batch_sizes[1]", "'full'"]),
        ({"sweep": {"batch_sizes": []}}, ["batch_sizes"]),
        ({"variants": [{"schedule": "cos"}]}, ["schedule", "cosine"]),
        ({"variants": [{"step": 0}]}, ["step", "greater than 0"]),
        ({"variants": [{"step": float("nan")}]}, ["step"]),
        ({"variants": [{}, {}]}, ["'sgd full'", "name"]),
        ({"variants": [{"solver": "a.py:f", "rule": "adam"}]}, ["options", "rule"]),
        ({"variants": [{"horizon": 3}]}, ["horizon", "schedule"]),
        ({"variants": [{"epochs": 3, "updates": 3}]}, ["not both"]),
        ({"precision": "half"}, ["precision", "float32", "'half'"]),
        ({"precision": "float32", "gap": 1e-8}, ["float32", "gap"]),
        ({"gap": 1}, ["gap"]),
        ({"l2": -1}, ["l2"]),
        ({"seeds": 10**9}, ["100,000 runs"]),
        ({"kind": "classic"}, ["step"]),
        ({"tol": 0.1}, ["tol"]),
        ({"hidden": [8, 0]}, ["hidden", "width", "0"]),
        ({"hidden": "8,x"}, ["hidden", "'x'"]),
        ({"by": "epochs"}, ["by", "passes"]),
        ({"gap": 0.1, "target_error": 0.1}, ["not both"]),
        ({"tune": {"momentum": []}}, ["momentum", "no values"]),
        ({"variants": [{"momentum": 0.5, "tune": {"momentum": [0.1]}}]}, ["momentum", "twice"]),
        ({"data": [{"source": "a"}, {"lable": 1}]}, ["data[2].lable", "label", "hidden"]),
        ({"data": []}, ["at least one"]),
        ({"kind": "line", "variants": [{"step": 1}], "hidden": [4]}, ["hidden", "comparison"]),
    ],
)
def test_validation_error_names_key_and_valid_values(settings, expected_fragments):
    with pytest.raises(InputError) as error:
        create_study(settings)
    assert all(fragment in str(error.value) for fragment in expected_fragments), error.value


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"a = ", "line 1|end"), (b"\xff", "utf")]
)
def test_unreadable_file_error_names_file(tmp_path, content, cause):
    if content:
        (tmp_path / "study.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"study\.toml.*({cause})"):
        read_study(tmp_path / "study.toml")


def test_paths_are_relative_to_study_file_and_not_serialized(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text(
        '[data]\nsource = "in/rows.csv"\n[[variants]]\nsolver = "rules.py:f"\n'
        '[sweep]\nrules = ["adam", "rule.py:g"]'
    )
    study = read_study(path)
    assert (study.name, Path(study.data.source)) == ("custom", tmp_path / "in" / "rows.csv")
    assert study.variants[0].solver == str(tmp_path / "rules.py:f")
    assert study.sweep.rules == ("adam", str(tmp_path / "rule.py:g"))
    assert tmp_path.name not in json.dumps(serialize_study(study))


@pytest.mark.parametrize(("row_count", "size"), [(41_000, 500), (4_000, 50), (12_300, 150), (20, 1)])
def test_classic_batch_size_scales_with_row_count(row_count, size):
    assert create_experiment_study("classic").variants[1].compute_batch_size(row_count) == size


def test_batch_size_is_capped_at_row_count():
    assert Variant(batch_size=500).compute_batch_size(20) == 20


def test_tuning_grid_is_parsed_from_strings():
    study = create_comparison_study(["mnist"], {"tune": ["momentum=.5, 0.9", "fast=true,false", "mode=a"]})
    assert study.tune == {"momentum": (0.5, 0.9), "fast": (True, False), "mode": ("a",)}
    with pytest.raises(InputError, match="NAME=VALUE"):
        create_comparison_study(["mnist"], {"tune": "momentum"})


def test_suite_data_sets_get_unique_safe_names_and_overrides():
    specs = [{"source": "a/train.csv", "hidden": [4]}, "b/Train.csv", {"source": "x", "name": "../figures"}]
    studies = create_study({"data": specs, "hidden": [9], "seeds": 2}).split_by_dataset()
    assert {name: study.hidden for name, study in studies.items()} == {
        "train": (4,),
        "Train-2": (9,),
        "figures-2": (9,),
    }
    assert {(study.kind, study.seeds) for study in studies.values()} == {("compare", 2)}


def test_labels_apply_to_all_data_sets_or_one_each():
    for labels, expected in ((["a"], ["a", "a"]), (["a", "b"], ["a", "b"])):
        study = create_comparison_study(["x.csv", "y.csv"], {"label": labels})
        assert [spec.label for spec in study.sets] == expected
    with pytest.raises(InputError, match="Got 2 labels"):
        create_comparison_study(["x.csv"], {"label": ["a", "b"]})
