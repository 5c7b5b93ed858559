"""The command-line application. Commands import their dependencies on demand, for a fast start-up."""

import atexit
import gc
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gdbench.cli import studies, track
from gdbench.errors import InputError, translate_memory_errors

EXIT_INVALID_INPUT = 2


class InputErrorHandlingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            with translate_memory_errors():
                return super().invoke(ctx)
        except InputError as error:
            from gdbench.cli.terminal import print_error

            print_error(f"Error: {error}")
            raise typer.Exit(EXIT_INVALID_INPUT) from error


app = typer.Typer(
    cls=InputErrorHandlingGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"gdbench {version('gdbench')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Compare gradient-descent variants on a CPU."""


app.command("reproduce")(studies.reproduce_experiments)
app.command("compare")(studies.compare_variants)
app.command("run")(studies.run_study_file)
app.command("report")(studies.rebuild_report)
app.command("track")(track.check_regressions)
app.command("history")(track.plot_history)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal's encoding has × or µ
        sys.stdout.reconfigure(errors="replace")
    # Most objects belong to libraries and live until exit. Scanning them would slow start-up and shutdown.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="gdbench")
