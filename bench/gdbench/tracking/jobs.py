"""The interface through which a worker process measures the workloads of a revision.

The worker script can belong to another revision. The path of `load_jobs`, the keys of its settings, the
method names of `Job` and the workload names must therefore never change.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from gdbench.tracking.accuracy import AccuracyRow
from gdbench.training.timing import Timer


class Job(Protocol):
    """A workload that is ready to be measured."""

    def run(self, timer: Timer) -> None:
        """Train once under `timer`, always from the same initial state."""

    def results(self) -> list[AccuracyRow]:
        """Return the accuracy for each of the fixed seeds."""


def load_jobs(settings: Mapping[str, Any]) -> Mapping[str, Job]:
    """Return the jobs by workload name. Imports are lazy, because a check starts many processes."""
    thread_count = settings["threads"]
    if settings["study"] is None:
        from gdbench.tracking.workloads import WORKLOADS, FitJob

        temp_directory = Path(settings["scratch"])
        return {workload.name: FitJob(workload, thread_count, temp_directory) for workload in WORKLOADS}
    from gdbench.tracking.study_jobs import create_study_jobs

    root, working_tree, study_path = (Path(settings[key]) for key in ("root", "working_tree", "study"))
    return create_study_jobs(root, working_tree, study_path, thread_count)
