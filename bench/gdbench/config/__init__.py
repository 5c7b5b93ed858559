"""The validated, immutable configuration of a study."""

from gdbench.config.files import create_study, read_study
from gdbench.config.study import CostMetric, DataSpec, Precision, RankingMetric, Study, Thresholds
from gdbench.config.variant import Sweep, Variant

__all__ = [
    "CostMetric",
    "DataSpec",
    "Precision",
    "RankingMetric",
    "Study",
    "Sweep",
    "Thresholds",
    "Variant",
    "create_study",
    "read_study",
]
