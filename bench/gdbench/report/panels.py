"""Figure layout: a grid of equal panels under one legend, log axes and annotations.

Margins are fixed in inches, because a layout engine would draw each figure a second time.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gdbench.formatting import format_duration
from gdbench.report.style import GRAY, PlotStyle

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

FloatArray: TypeAlias = NDArray[np.float64]

AXIS_LABELS = {"update": "updates", "epoch": "passes over the data", "seconds": "training time"}
"""Indexed by column of the traces."""
TILE_WIDTHS = {1: 5.5, 2: 5.0, 3: 4.0, 4: 3.2}
"""Inches, indexed by column count. A wider tile's text would be too small on a phone."""
TOP_MARGIN, BOTTOM_MARGIN, RIGHT_MARGIN = 0.42, 0.62, 0.22
LEGEND_ROW_HEIGHT, LEGEND_HANDLE_WIDTH, FOOTER_HEIGHT = 0.24, 0.75, 0.16
CHARACTER_WIDTH = 0.085
"""Inches per character of a label, with a safety margin."""
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Tile(NamedTuple):
    """The bounds of a panel with its margins, in inches from the figure's lower left corner."""

    left: float
    bottom: float
    width: float
    height: float


class PanelGrid:
    """A figure with `panel_count` axes. `height` and the margins are per panel, in inches.

    Image files show the panels in a grid, and the HTML page reflows them.
    """

    def __init__(
        self,
        panel_count: int = 1,
        *,
        column_count: int = 3,
        height: float = 3.0,
        left_margin: float = 0.9,
        top_margin: float = TOP_MARGIN,
        caption: str = "",
        legend: Mapping[str, PlotStyle] | None = None,
    ) -> None:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D

        self.caption, self.legend = caption, dict(legend or {})
        self.animations: list[tuple[Line2D, FloatArray]] = []
        self.column_count = min(column_count, panel_count)
        row_count = math.ceil(panel_count / self.column_count)
        tile_width, tile_height = TILE_WIDTHS[self.column_count], top_margin + height + BOTTOM_MARGIN
        width = self.column_count * tile_width
        entry_widths = [LEGEND_HANDLE_WIDTH + CHARACTER_WIDTH * len(label) for label in self.legend]
        legend_columns = max(1, int(width // max(entry_widths, default=width)))
        if sum(entry_widths) < width:
            legend_columns = max(legend_columns, len(self.legend))
        legend_rows = math.ceil(len(self.legend) / legend_columns)
        figure_height = FOOTER_HEIGHT + row_count * tile_height + legend_rows * LEGEND_ROW_HEIGHT + 0.1
        self.figure = Figure(figsize=(width, figure_height))
        self.tiles: list[Tile] = []
        self.axes: list[Axes] = []
        axes_width = tile_width - left_margin - RIGHT_MARGIN
        for index in range(panel_count):
            row, column = divmod(index, self.column_count)
            left, bottom = column * tile_width, FOOTER_HEIGHT + (row_count - 1 - row) * tile_height
            self.tiles.append(Tile(left, bottom, tile_width, tile_height))
            self.axes.append(self._add_axes(left + left_margin, bottom + BOTTOM_MARGIN, axes_width, height))
        if self.legend:
            handles = [
                Line2D([], [], **style.marker_kwargs | style.line_kwargs) for style in self.legend.values()
            ]
            legend_columns = math.ceil(len(self.legend) / legend_rows)
            self.figure.legend(handles, list(self.legend), loc="upper center", ncols=legend_columns)

    def split_panel(self, index: int, row_count: int, spacing: float = 0.5) -> list["Axes"]:
        """Return `row_count` stacked axes, `spacing` inches apart and top first, replacing `axes[index]`."""
        axes = self.axes[index]
        left, bottom, width, height = axes.get_position().bounds * np.tile(self.figure.get_size_inches(), 2)
        axes.remove()
        row_height = (height - (row_count - 1) * spacing) / row_count
        bottoms = [bottom + row * (row_height + spacing) for row in reversed(range(row_count))]
        return [self._add_axes(left, row_bottom, width, row_height) for row_bottom in bottoms]

    def animate_line(self, line: "Line2D", times: ArrayLike) -> None:
        """Animate `line` in the HTML page. `times` holds the time of each vertex, from 0 to 1."""
        self.animations.append((line, np.asarray(times, float)))

    def add_footnote(self, text: str) -> None:
        """Add `text` to the image files, which may be viewed without the page."""
        self.figure.text(0.995, 0.005, text, ha="right", va="bottom", style="italic", size=10, color=GRAY)

    def _add_axes(self, *bounds_inches: float) -> "Axes":
        left, bottom, width, height = bounds_inches / np.tile(self.figure.get_size_inches(), 2)
        return self.figure.add_axes((left, bottom, width, height))


def compute_positive_range(arrays: Sequence[ArrayLike]) -> tuple[float, float]:
    """Return the minimum and maximum of the finite, positive values in `arrays`, or (1, 1) without any."""
    values = np.concatenate([[], *(np.ravel(array) for array in arrays)])
    values = values[np.isfinite(values) & (values > 0)]
    return (float(values.min()), float(values.max())) if len(values) else (1.0, 1.0)


def set_log_axis(
    axes: "Axes",
    axis_name: Literal["x", "y"],
    low: float,
    high: float,
    max_ticks: int = 5,
    *,
    is_duration: bool = False,
) -> None:
    """Set a log scale from `low` to `high` plus padding, with at most about `max_ticks` plain-text labels.

    Call it after plotting. Matplotlib's minor ticks and mathtext labels would dominate the drawing time.
    """
    from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

    padding = max((high / low) ** 0.04, 1.05)
    low, high = low / padding, high * padding
    axes.set(**{f"{axis_name}lim": (low, high)})
    axes.set(**{f"{axis_name}scale": "log"})
    ticks = _compute_log_ticks(low, high, max_ticks)
    format_plain = "{:,.6g}".format if all(1e-4 <= tick < 1e6 for tick in ticks) else _format_power_of_ten
    format_tick = format_duration if is_duration else format_plain
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
    axis.set_minor_locator(NullLocator())


def _compute_log_ticks(low: float, high: float, max_ticks: int) -> list[float]:
    from matplotlib.ticker import MaxNLocator

    if high / low < 6:
        linear_ticks = MaxNLocator(max_ticks, steps=[1, 2, 5, 10]).tick_values(low, high)
        return [tick for tick in linear_ticks if low <= tick <= high]
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) <= max_ticks:
            return ticks
    stride = math.ceil(len(ticks) / max_ticks)
    return [tick for tick in ticks if round(math.log10(tick)) % stride == 0]


def _format_power_of_ten(value: float) -> str:
    mantissa, exponent = np.format_float_scientific(value, precision=2, trim="-").split("e")
    return f"{mantissa}×10".removeprefix("1×") + str(int(exponent)).translate(_SUPERSCRIPT)


def add_annotation(
    axes: "Axes",
    text: str,
    position: tuple[float, float],
    coordinates: Any,
    offset: tuple[int, int],
    **kwargs: Any,
) -> None:
    """Add small text at `offset` points from `position`. `coordinates` is Matplotlib's `xycoords`."""
    kwargs = {"color": GRAY, "fontsize": 10, **kwargs}
    axes.annotate(text, position, offset, xycoords=coordinates, textcoords="offset points", **kwargs)
