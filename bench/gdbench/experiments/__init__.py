"""The study types, keyed by a study's `kind`. No other code branches on the type of a study."""

from gdbench.experiments.classic import ClassicExperiment
from gdbench.experiments.comparison import Comparison
from gdbench.experiments.line import LineExperiment
from gdbench.experiments.paths import PathsExperiment
from gdbench.experiments.study_type import StudyType
from gdbench.experiments.suite import Suite

__all__ = ["STUDY_TYPES", "StudyType"]

STUDY_TYPES: dict[str, StudyType] = {
    "compare": Comparison(),
    "classic": ClassicExperiment(),
    "line": LineExperiment(),
    "paths": PathsExperiment(),
    "suite": Suite(),
}
