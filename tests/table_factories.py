"""Factories of synthetic result tables with known answers, for the analysis and report tests."""

import math

import numpy as np
import pandas as pd

from gdbench.storage.tables import (
    Metadata,
    ResultTables,
    RunRow,
    TrialRow,
    create_row_table,
    create_trace_table,
)

ROW_COUNT = 41_000


def create_metadata(kind, variants, **overrides):
    data = {
        "name": "digits",
        "rows": ROW_COUNT,
        "test_rows": 1000,
        "features": 300,
        "outputs": 10,
        "loss": "softmax",
    }
    data |= {
        "classes": list("0123456789"),
        "sparse": False,
        "precision": "float32",
        "digest": "0",
        "notes": ["Synthetic."],
    }
    fields = {
        "format_version": 1,
        "kind": kind,
        "name": kind,
        "study": {},
        "variants": list(variants),
        "data": data,
    }
    fields |= {
        "partial": False,
        "resume_command": None,
        "versions": {"numpy": "2"},
        "cpu": "a CPU",
        "threads": 1,
    }
    fields |= {"commit": None, "seconds": {"load": 0.1, "training": 1.0}}
    if kind == "compare":
        fields |= {
            "optimum": {"train_cost": 0.25, "test_error": 0.08, "gradient_norm": 1e-9},
            "start_cost": 2.3,
        }
        fields |= {
            "gap": 0.01,
            "checkpoint_spacing": 1.05,
            "budget_epochs": 300,
            "informative": True,
            "tuning": {},
        }
    return Metadata.model_validate(fields | overrides)


def create_run_table(rows, row_type=RunRow):
    return create_row_table(row_type, [row_type(**row) for row in rows])


def create_run_row(variant, seed=0, result=1.0, batch_size=500, passes=7.0, **overrides):
    """Return a run's columns. `result` is the seconds to target, or the status of a run that missed it."""
    updates_per_pass = math.ceil(ROW_COUNT / (batch_size or ROW_COUNT))
    row = {
        "run": f"{variant}/{seed}",
        "variant": variant,
        "batch_size": batch_size,
        "seed": seed,
        "step": 0.5,
    }
    row |= {"rule": batch_size and "sgd", "schedule": batch_size and "constant", "average": False}
    row |= {"host": "here", "shared_host": False, "eval_seconds": 0.1, "reached": not isinstance(result, str)}
    if row["reached"]:
        row |= {
            "seconds_to_target": result,
            "updates_to_target": round(passes * updates_per_pass),
            "epochs_to_target": passes,
        }
        row |= {"status": "converged", "train_seconds": 2 * result, "epochs": 2 * passes, "gap": 0.003}
    else:
        gap = {"budget": 0.05, "diverged": math.inf, "failed": math.nan}[result]
        row |= {"status": result, "train_seconds": 30.0, "epochs": 300, "gap": gap}
    row |= overrides
    row |= {"updates": round(row["epochs"] * updates_per_pass), "train_cost": 0.25 + 2.05 * row["gap"]}
    return (
        row
        | {"test_cost": row["train_cost"], "test_error": 0.08 + 0.8 * np.minimum(row["gap"], 1)}
        | overrides
    )


def _create_trace(row):
    """Return a trace whose gap falls as a power of the updates, to the run's final gap."""
    update = np.unique(np.r_[0, np.geomspace(1, row["updates"], 50).round()])
    fraction = update / row["updates"]
    scale = 1 / 30 if row["updates"] > 30 else 1 / row["updates"]
    gap = min(max(row["gap"], 1e-9), 1e30) ** (np.log1p(fraction / scale) / np.log1p(1 / scale))
    gap[-1] = row["gap"]
    costs = {"update": update, "epoch": fraction * row["epochs"], "seconds": fraction * row["train_seconds"]}
    return costs | {
        "gap": gap,
        "train_cost": 0.25 + 2.05 * gap,
        "test_error": 0.08 + 0.8 * np.minimum(gap, 1),
    }


def create_comparison(rows, trials=(), variants=None, with_traces=True, **overrides):
    variants = variants or dict.fromkeys(row["variant"] for row in rows)
    traces = {row["run"]: _create_trace(row) for row in rows if with_traces and row["status"] != "failed"}
    return ResultTables(
        create_metadata("compare", variants, **overrides),
        create_run_table(rows),
        create_trace_table(traces),
        create_run_table(trials, TrialRow),
    )


def create_comparison_from_seconds(results, **overrides):
    """Return a comparison from {variant: its result on each seed}."""
    rows = [
        create_run_row(name, seed, result)
        for name, seeds in results.items()
        for seed, result in enumerate(seeds)
    ]
    return create_comparison(rows, **overrides)


def create_trial_rows(variant, batch_size, best_step_size):
    outcomes = [
        (1 / 16, "budget", 9),
        (1 / 4, "budget", 9),
        (0.7, 1.2, 9),
        (1, 1.0, 7),
        (1.4, 1.4, 10),
        (4, "diverged", 9),
    ]
    return [
        create_run_row(
            variant,
            -1,
            result,
            batch_size,
            passes,
            step=best_step_size * factor,
            dropped=isinstance(result, str),
            run=f"{variant}/{factor}",
        )
        for factor, result, passes in outcomes
    ]


def create_sweep(rules=("sgd",), batch_sizes=(1, 32, 500, ROW_COUNT), seed_count=5, **overrides):
    """Return rules × batch sizes, with trials. Batch 500 is the fastest, and passes rise beyond it."""
    rng, rows, trials = np.random.default_rng(0), [], []
    for index, rule in enumerate(rules):
        for size in batch_sizes:
            name, step_size = f"{rule} {'full' if size == ROW_COUNT else f'batch {size}'}", 0.002 * size**0.9
            passes = 7 * max(1, size / 500) ** 0.9 * (1 + index / 5)
            seconds = passes * (0.01 + 0.04 / size**0.5)
            noise_factors = rng.lognormal(0, 0.05, seed_count)
            rows += [
                create_run_row(name, seed, seconds * factor, size, passes * factor, rule=rule, step=step_size)
                for seed, factor in enumerate(noise_factors)
            ]
            trials += create_trial_rows(name, size, step_size)
    tuning = {row["variant"]: {"step": row["step"], "fixed": False, "at_edge": False} for row in rows}
    return create_comparison(rows, trials, **{"tuning": tuning} | overrides)


def create_experiment(kind, curves, seconds, statuses=None, **overrides):
    """Return runs evaluated after every update, from {variant: (batch size, step, trace columns)}."""
    rows, traces = [], {}
    for name, (batch_size, step_size, columns) in curves.items():
        update = np.arange(len(columns["test_cost"]))
        costs = {
            "update": update,
            "epoch": update * batch_size / ROW_COUNT,
            "seconds": update / update[-1] * seconds[name],
        }
        traces[f"{name}/0"] = costs | columns
        final_values = {column: values[-1] for column, values in columns.items() if column != "coef"}
        final_values |= {
            "updates": int(update[-1]),
            "epochs": costs["epoch"][-1],
            "train_seconds": seconds[name],
            "step": step_size,
        }
        rows.append(create_run_row(name, 0, (statuses or {}).get(name, "budget"), batch_size, **final_values))
    return ResultTables(
        create_metadata(kind, curves, **overrides),
        create_run_table(rows),
        create_trace_table(traces),
        create_run_table([], TrialRow),
    )


def create_classic_experiment(
    full_rate=0.5, full_seconds=1.5, stochastic_rate=1e-4, jitter=0.01, statuses=None
):
    """Return tables in which all four claims hold by default; each argument can refute one."""
    rng, curves = np.random.default_rng(0), {}
    settings = {
        "full": (ROW_COUNT, 200, full_rate, 0),
        "mini-batch": (500, 4100, 0.005, jitter),
        "stochastic": (1, 500, stochastic_rate, jitter),
    }
    for name, (batch_size, updates, rate, noise) in settings.items():
        remaining = 1 / (1 + rate * np.arange(updates + 1)) ** 2
        cost = 0.3 + 2.2 * remaining + noise * rng.standard_normal(updates + 1) / 10
        curves[name] = (
            batch_size,
            1e-4 * batch_size,
            {"test_cost": cost, "test_error": 0.09 + 0.8 * remaining},
        )
    return create_experiment(
        "classic", curves, {"full": full_seconds, "mini-batch": 0.5, "stochastic": 0.001}, statuses
    )


def create_line_experiment():
    x = np.arange(-20.0, 20, 2)
    settings = {
        "descent": (0.001, 26),
        "too small": (0.00002, 200),
        "oscillating": (0.007, 55),
        "diverging": (0.008, 12),
    }
    curves = {}
    for name, (step_size, updates) in settings.items():
        coef = 2.3 * (1 - (1 - 2 * step_size * np.mean(x**2)) ** np.arange(updates + 1))
        cost = np.mean(x**2) * (coef - 2.3) ** 2
        curves[name] = (
            20,
            step_size,
            {"coef": coef, "train_cost": cost, "test_cost": cost, "test_error": cost**0.5},
        )
    tables = create_experiment(
        "line", curves, dict.fromkeys(settings, 1e-4), line={"x": list(x), "y": list(2.3 * x)}
    )
    tables.runs["status"] = pd.array(["converged", "budget", "converged", "diverged"], dtype="str")
    return tables
