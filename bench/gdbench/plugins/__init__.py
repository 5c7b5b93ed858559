"""Load custom rules and solvers, and time custom solvers in the same way as compiled rules."""

from gdbench.plugins.loading import load_function, resolve_rule
from gdbench.plugins.runners import format_failure
from gdbench.plugins.solver import Solver

__all__ = ["Solver", "format_failure", "load_function", "resolve_rule"]
