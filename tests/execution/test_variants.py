"""A study's variants are the ones asked for, and no option is silently ignored."""

import pytest

import gdbench
from gdbench.config import create_study
from gdbench.execution.variants import resolve_variants


def run_sgd(task, step, damping=1.0):
    for rows in task.batches():
        task.weights -= damping * step * task.gradient(task.weights, rows)
        yield task.weights


def return_start(task):
    return task.weights


def list_names(**study):
    return [variant.name for variant in resolve_variants(create_study(study))]


def test_batch_of_all_rows_is_skipped_beside_full_batch(problem):
    def list_variants(*sizes):
        return gdbench.compare(problem.X, problem.y, batch_sizes=sizes, step=0.1, seeds=1).meta["variants"]

    assert list_variants(8, 10**6, "full") == ["sgd batch 8 step 0.1", "sgd full step 0.1"]
    assert list_variants(10**6) == ["sgd batch 1000000 step 0.1"]


def test_a_solver_with_a_step_runs_at_the_batch_sizes_given():
    solvers = [{"solver": run_sgd}, {"solver": return_start}]
    assert list_names(sweep={"batch_sizes": [50, "full"]}, variants=solvers)[2:] == [
        "run_sgd batch 50",
        "run_sgd",
        "return_start",
    ]


def test_a_solver_gets_the_steps_that_the_rules_get():
    solvers = [{"solver": run_sgd}, {"solver": run_sgd, "name": "mine"}, {"solver": return_start}]
    assert list_names(sweep={"steps": [0.01, 0.1]}, variants=solvers)[8:] == [
        "run_sgd step 0.01",
        "run_sgd step 0.1",
        "mine step 0.01",
        "mine step 0.1",
        "return_start",
    ]


def test_tune_list_applies_to_variants_with_that_option_unset():
    variants = [{}, {"rule": "adam"}, {"rule": "momentum", "momentum": 0.5}, {"solver": run_sgd}]
    study = create_study({"variants": variants, "tune": {"momentum": [0.1, 0.2], "damping": [1]}})
    assert [list(variant.config.tune) for variant in resolve_variants(study)] == [
        [],
        ["momentum"],
        [],
        ["damping"],
    ]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"variants": [{"momentum": 0.95}]}, "sgd.*momentum.*nesterov"),
        ({"variants": [{"rule": "momentum", "decay": 0.9}]}, "decay.*rmsprop"),
        ({"variants": [{"rule": "adam", "options": {"beta": 0.9}}]}, "beta"),
        ({"variants": [{"rule": "adam", "tune": {"momentum": [0.5, 1.5]}}]}, "below 1"),
        ({"tune": {"momentum": [0.5]}}, "No variant.*momentum, nesterov, adam"),
        ({"tune": {"step": [0.5]}}, "always tuned"),
        ({"tune": {"warmup": [-1]}}, "warmup"),
    ],
)
def test_unused_option_raises_input_error(study, message):
    with pytest.raises(gdbench.InputError, match=message):
        list_names(**study)


def test_a_solver_is_not_mistaken_for_the_rule_of_its_name():
    def sgd(task, step):
        yield task.weights

    with pytest.raises(gdbench.InputError, match="named 'sgd batch 32'"):
        list_names(sweep={"batch_sizes": [32]}, variants=[{"solver": sgd}])


def test_full_batch_is_never_named_for_a_replacement_that_it_does_not_use():
    assert list_names(sweep={"batch_sizes": [8, "full"], "replacement": [True, False]}) == [
        "sgd batch 8 with replacement",
        "sgd full",
        "sgd batch 8",
    ]
    with pytest.raises(gdbench.InputError, match="batch_size"):
        list_names(variants=[{"replacement": True}])
