"""The race: a pilot finds the leader, a table of step sizes and seeds tunes, and fresh seeds are timed.

Only counted updates and estimated seconds steer it, so a study repeats in all but its measured times. The
number of timed runs is fixed before any of them starts, so their intervals need no sequential correction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from gdbench.comparison.trials import Target, TargetTrial
from gdbench.comparison.tuning import GridPoint, TuningTable
from gdbench.config.study import DEFAULT_EPOCHS, MAX_SCORED_RATIO
from gdbench.execution.procedure import TrialScheduler
from gdbench.storage.journal import compute_digest
from gdbench.storage.tables import TunedSettings
from gdbench.training.crossing import TREND_WINDOW

TRIAL_OVERHEAD_SECONDS, EVALUATIONS_PER_TRIAL, TRIALS_PER_TUNING_SEED, INITIAL_TRIALS = 4e-4, 10, 3.5, 10
"""The cost model of the harness, for the number of seeds and the time left."""
SOLVER_ESTIMATE_ERROR = 16
"""A custom solver may be this much slower than its estimated seconds."""
SCHEDULE_MARGIN = 0.7
"""A schedule that only just reaches the target would end above it on other seeds."""


class Race:
    def __init__(self, scheduler: TrialScheduler, target: Target) -> None:
        self._scheduler, self._target, self._study = scheduler, target, scheduler.study
        self._settings, self._metric, self._is_pilot = scheduler.meta.race, scheduler.meta.by, True
        self._tables = [TuningTable(plan, target.reference, self._metric) for plan in scheduler.plans]
        self._cap_factor = 1.2 * MAX_SCORED_RATIO if self._study.precise_ratios else self._settings.cap_factor

    def run_stages(self) -> None:
        self._run_pilot()
        self._is_pilot = False
        self._fill_tables()
        self._run_timed_seeds()

    def _run_pilot(self) -> None:
        """Search on one seed with growing budgets, until each variant has reached the target or its cap."""
        settings, has_fixed_seeds = self._settings, self._study.seeds is not None
        round_cost = min(
            table.update_cost * max(table.plan.updates_per_epoch / 2, 2) for table in self._tables
        )
        tables = [t for t in self._tables if t.plan.is_tuned or not (t.plan.fixed_budget and has_fixed_seeds)]
        while tables:
            has_leader = self._compute_leader_cost() < math.inf
            for table in tables:
                min_updates = max(settings.min_budget_seconds / 4 / table.plan.update_seconds, 2)
                budget, cap = max(round_cost / table.update_cost, min_updates), self._compute_cap(table)
                if min(budget, cap) > 1.2 * table.budget:
                    table.restart_search(cap if TREND_WINDOW * budget > cap else budget)
                    table.extend_search(None, tries_larger_steps=not has_leader)
            # Once there is a leader, a variant that missed is only checked for too large a step size.
            self._search(tables, lambda t: t.extend_search(None, self._compute_leader_cost() == math.inf))
            tables = [t for t in tables if t.may_improve and 1.2 * t.budget < self._compute_cap(t)]
            round_cost *= settings.budget_growth

    def _fill_tables(self) -> None:
        """Tune the variants that have not lost on new seeds, which double up to each one's planned number."""
        tuned = tables = list(filter(self._needs_table, self._tables))
        for table in tables:
            table.restart_search()
            table.add_sensitivity_curve(self._settings.sensitivity_span)
            table.seed_count = 1 if table.plan.is_deterministic else 2
        while tables:
            self._search(tables, lambda t: t.extend_search(max(self._settings.precision, t.standard_error)))
            planned = self._plan_seed_counts()
            tables = [
                t for t in tuned if planned.get(t, 0) >= 1.4 * t.seed_count and not t.plan.is_deterministic
            ]
            for table in tables:
                table.prune_points()
                table.seed_count = min(2 * table.seed_count, planned[table])

    def _run_timed_seeds(self) -> None:
        """Run each variant's selected point on fresh seeds."""
        scheduler, meta, first_seed = self._scheduler, self._scheduler.meta, self._study.first_seed
        trials, has_leader = {}, self._compute_leader_cost() < math.inf
        for table in self._tables:
            budget = self._compute_cap(table)
            if not has_leader and not table.plan.fixed_budget:  # all may have stalled before their caps
                budget = min(budget, max(t.budget * t.update_cost for t in self._tables) / table.update_cost)
            # A run that misses a validation target overfits, and does not reach it later.
            factor = self._settings.run_cap_factor / (5 if self._target.is_held_out else 1)
            budget = max(budget, factor * (table.expected_updates or 0))
            trials[table] = trial = self._create_trial(table, table.best, first_seed, budget)
            meta.tuning[table.plan.name] = TunedSettings(
                step=trial.hyperparameters.step_size,
                horizon=trial.hyperparameters.horizon,
                options=trial.hyperparameters.tuned_options,
                fixed=not table.plan.tunes_step,
                at_edge=table.is_at_boundary,
                error=table.estimate_tuning_error(),
            )
        choices = sorted((t.plan.key, asdict(t.hyperparameters), t.budget_index) for t in trials.values())
        meta.config_hash = compute_digest(scheduler.settings_digest, self._target.reference.cost, choices)
        counts = self._plan_run_counts()
        trials_by_seed = {
            first_seed + index: [
                replace(trials[t], seed=first_seed + index) for t in trials if index < counts[t]
            ]
            for index in range(max(counts.values()))
        }
        seconds = {table.plan.name: self._estimate_run_seconds(table) for table in self._tables}
        # A replay is repeated for a millisecond, unless there are enough seeds to average the timing noise.
        scheduler.run_seeds(trials_by_seed, min(0.001, 0.02 / len(trials_by_seed)), seconds)

    def _search(self, tables: Sequence[TuningTable], extend_table: Callable[[TuningTable], None]) -> None:
        """Run the trials that the tables lack, and let `extend_table` add points until it adds none."""
        pilot_seed = -1 - 2 * self._settings.max_tuning_seeds * self._study.first_seed
        while cells := [(table, *cell) for table in tables for cell in table.list_missing_cells()]:
            trials = []
            for table, point, index in cells:
                seed = pilot_seed if self._is_pilot else pilot_seed - 1 - index
                trials.append(
                    self._create_trial(table, point, seed, self._compute_trial_budget(table, index))
                )
            stage = "pilot" if self._is_pilot else f"{max(table.seed_count for table in tables)} seeds"
            self._scheduler.start_phase("Tuning step sizes", self._estimate_remaining_seconds(), stage)
            seconds = {table.plan.name: self._estimate_trial_seconds(table) for table in tables}
            for (table, point, _), record in zip(
                cells, self._scheduler.run_untimed(trials, seconds), strict=True
            ):
                table.records[point].append(record)
            for table in tables:
                table.rank_points()
            for table in tables:
                extend_table(table)

    def _create_trial(self, table: TuningTable, point: GridPoint, seed: int, budget: float) -> TargetTrial:
        plan, hyperparameters = table.plan, table.decode_point(point)
        max_final_ratio = math.inf if plan.stops_at_target and not table.tunes_horizon else 1.0
        if table.tunes_horizon and self._target.validation_error is None:
            max_final_ratio = SCHEDULE_MARGIN
        budget_index = plan.find_checkpoint_index(1.06 * budget)
        return TargetTrial(
            plan, hyperparameters, seed, self._target, budget_index, table.expected_updates, max_final_ratio
        )

    def _compute_leader_cost(self) -> float:
        """Return an upper estimate of the lowest cost to the target, or infinity if none has reached it."""
        error = SOLVER_ESTIMATE_ERROR if self._metric == "seconds" else 1
        costs = (t.cost * (error if t.plan.solver else 1) for t in self._tables if t.expected_updates)
        return min(costs, default=math.inf)

    def _compute_cap(self, table: TuningTable) -> float:
        """Return the updates after which the variant has lost: a multiple of the leader's cost."""
        plan, settings, leader_cost = table.plan, self._settings, self._compute_leader_cost()
        if plan.fixed_budget is not None:
            return plan.fixed_budget
        costs = [other.plan.cost_per_update for other in self._tables]
        if leader_cost < math.inf:
            updates = self._cap_factor * leader_cost / table.update_cost
        else:
            updates = (
                DEFAULT_EPOCHS
                * min(cost[self._metric] / cost["passes"] for cost in costs)
                / table.update_cost
            )
            updates = max(updates, settings.max_budget_seconds / plan.update_seconds)
            updates /= 1 if self._target.reference.informative else 64
        if plan.name in self._scheduler.meta.slow_path_reasons:
            seconds = DEFAULT_EPOCHS * min(cost["seconds"] / cost["passes"] for cost in costs)
            updates = min(updates, max(seconds, 1) / plan.update_seconds)
        updates = max(updates, settings.min_budget_seconds / plan.update_seconds, 2)
        return min(updates, plan.checkpoint_updates[-1] / 2)

    def _compute_trial_budget(self, table: TuningTable, seed_index: int) -> float:
        """Return the updates after which a tuning trial has lost to the variant's best point."""
        if table.expected_updates is None:
            return table.budget
        budget = self._settings.trial_cap_factor * table.expected_updates
        if seed_index < 2:  # these seeds draw the sensitivity curve
            budget = max(budget, self._settings.min_budget_seconds / table.plan.update_seconds)
        return budget if table.plan.stops_at_target else table.plan.run_updates

    def _compute_log_ratio(self, table: TuningTable) -> float:
        """Return the log of its cost over the leader's or, without a leader, the lowest extrapolation."""
        leader_cost = self._compute_leader_cost()
        return math.log(
            table.cost / (leader_cost if leader_cost < math.inf else min(t.cost for t in self._tables))
        )

    def _needs_table(self, table: TuningTable) -> bool:
        """Return whether the variant is tuned on more seeds than the pilot's."""
        if not self._target.reference.informative or (self._study.seeds and not table.plan.is_tuned):
            return False
        is_near = self._compute_log_ratio(table) < math.log(self._cap_factor)
        return not table.has_failed and (table.expected_updates is not None or is_near)

    def _plan_seed_counts(self) -> dict[TuningTable, int]:
        """Return each tuned variant's tuning seeds. The nearer a ratio is to the margin, the more it gets."""
        settings, counts = self._settings, {}
        tables = sorted(filter(self._needs_table, self._tables), key=self._compute_log_ratio)
        estimate_error = math.log(settings.estimate_error) if self._metric == "seconds" else 0.01
        for table in tables[1:]:
            distance = self._compute_log_ratio(table) - math.log(settings.tie_margin)
            error = math.hypot(estimate_error, table.standard_error, tables[0].standard_error)
            # This minimizes the seconds spent plus a price for each undecided verdict.
            weight = math.exp(-((distance / error) ** 2) / 3)
            counts[table] = self._count_affordable_seeds([table, tables[0]], settings.precision, weight)
        for table in tables:
            is_near = self._compute_log_ratio(table) < math.log(self._cap_factor)
            count = self._count_affordable_seeds([table], settings.reported_precision, is_near)
            counts[table] = max(count, counts.get(table, 0))
        largest = max(counts.values(), default=0)  # equal counts make a ratio paired
        return {t: largest if t is tables[0] or 1.5 * counts[t] >= largest else counts[t] for t in tables}

    def _count_affordable_seeds(self, tables: Sequence[TuningTable], precision: float, weight: float) -> int:
        """Return the tuning seeds for an interval of half-width `precision`, if they are affordable."""
        settings = self._settings
        # Few seeds underestimate the spread. Tuning and timing add about as much variance as the runs have.
        std = max(0.04 if t.plan.is_deterministic else t.score_std + 0.2 / t.seed_count for t in tables)
        needed = 2 * (2 * std / precision) ** 2 / settings.runs_per_tuning_seed
        affordable = (settings.replicate_seconds / sum(map(self._estimate_run_seconds, tables))) ** (2 / 3)
        requested = (self._study.seeds or 0) // (settings.runs_per_tuning_seed + 1)
        count = min(needed, weight * min(affordable, settings.max_tuning_seeds))
        return max(2, round(count), 1 << max(requested.bit_length() - 1, 0))

    def _plan_run_counts(self) -> dict[TuningTable, int]:
        settings, seed_counts = self._settings, self._plan_seed_counts()
        counts = {table: settings.runs_per_tuning_seed * seed_counts.get(table, 0) for table in self._tables}
        return {table: self._study.seeds or max(count, settings.min_runs) for table, count in counts.items()}

    def _estimate_trial_seconds(self, table: TuningTable, updates: float | None = None) -> float:
        """Return the cost of one trial. `updates` replaces the budget of one that misses the target."""
        plan, updates = table.plan, updates or table.budget or table.plan.run_updates
        if table.expected_updates:
            updates = TREND_WINDOW * table.expected_updates if plan.stops_at_target else plan.run_updates
        evaluation_seconds = plan.evaluation_seconds * (
            EVALUATIONS_PER_TRIAL if table.expected_updates else 2
        )
        return (
            TRIAL_OVERHEAD_SECONDS
            + updates * plan.update_seconds * plan.retraining_factor
            + evaluation_seconds
        )

    def _estimate_run_seconds(self, table: TuningTable) -> float:
        """Return the cost of training, evaluating and replaying one timed run."""
        seconds = self._estimate_trial_seconds(table, self._predict_updates(table))
        replay_seconds = min(seconds / 2, 0.03) if table.plan.is_convex else seconds
        return TRIAL_OVERHEAD_SECONDS + replay_seconds + (0 if table.plan.is_deterministic else seconds)

    def _predict_updates(self, table: TuningTable) -> float:
        """Return the length of a variant's runs if it has not reached the target, from the extrapolations."""
        leader_cost = min(other.cost for other in self._tables)
        updates = min(table.cost, self._cap_factor * leader_cost) / table.update_cost
        cap = self._compute_cap(table)
        return min(max(updates, table.budget), cap) if self._is_pilot and table.plan.stops_at_target else cap

    def _estimate_remaining_seconds(self) -> float:
        total, seed_counts = 0.0, self._plan_seed_counts()
        for table, run_count in self._plan_run_counts().items():
            trial_count = 3.0 * (self._is_pilot and table.may_improve)
            if table in seed_counts:
                seed_count = 1 if table.plan.is_deterministic else seed_counts[table]
                done_count = 0 if self._is_pilot else sum(map(len, table.records.values()))
                trial_count += max(INITIAL_TRIALS + TRIALS_PER_TUNING_SEED * seed_count - done_count, 0)
            total += trial_count * self._estimate_trial_seconds(table, self._predict_updates(table))
            total += run_count * self._estimate_run_seconds(table)
        return total
