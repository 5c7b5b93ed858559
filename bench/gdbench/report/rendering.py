"""Render a report's plots, in forked processes, to image files and to SVG elements for the HTML page."""

import gc
import io
import os
import pickle
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar
from xml.etree import ElementTree

import numpy as np

from gdbench.report.blocks import Plot
from gdbench.report.panels import FloatArray, PanelGrid
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import PlotStyle, use_theme
from gdkernels import count_usable_cores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Item = TypeVar("Item")
Result = TypeVar("Result")

POINTS_PER_INCH = 72
FRAME_COUNT = 120
_SAVEFIG_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 2}},
    "svg": {"metadata": dict.fromkeys(("Date", "Creator", "Format", "Type"))},
    "pdf": {"metadata": {"CreationDate": None}},
}
FIGURE_FORMATS = tuple(_SAVEFIG_OPTIONS)


@dataclass(frozen=True)
class RenderedFigure:
    """A figure's file contents by extension, and one `<svg>` element per tile for the page."""

    files: dict[str, bytes]
    tiles: list[str]
    column_count: int
    tile_width: int
    """In points."""
    caption: str
    legend: dict[str, PlotStyle]
    is_animated: bool


def render_plots(
    plots: Sequence[Plot], context: PlotContext, formats: Sequence[str]
) -> dict[str, RenderedFigure]:
    """Return each plot that has something to show, indexed by name, as SVG and in `formats`."""
    with use_theme():
        import_module("matplotlib.figure")  # once before the fork, instead of in each process
        figures = map_forked(partial(_render_plot, context, formats), plots, choose_process_count())
    return {plot.name: figure for plot, figure in zip(plots, figures, strict=True) if figure is not None}


def _render_plot(context: PlotContext, formats: Sequence[str], plot: Plot) -> RenderedFigure | None:
    tables, plotted_count = context.tables, len(context.variant_names)
    if not tables.parts and (tables.traces.empty or not plotted_count):
        return None
    panels = plot.draw(context)
    if panels is None:
        return None
    caveats = ["partial result"] if tables.meta.partial else []
    if (host_count := tables.runs["host"].nunique()) > 1:
        caveats.append(f"times from {host_count} machines")
    if caveats:
        panels.add_footnote("; ".join(caveats))
    if plotted_count < len(tables.meta.variants):
        panels.caption += f" Only {plotted_count} of {len(tables.meta.variants):,} variants are drawn."
    return render_figure(panels, formats)


def render_figure(panels: PanelGrid, formats: Sequence[str] = ("png",)) -> RenderedFigure:
    """Return `panels` as SVG and in `formats`. Call it inside `use_theme()`."""
    for index, axes in enumerate(panels.figure.axes):
        axes.set_gid(f"axes-{index}")
    for index, (line, _) in enumerate(panels.animations):
        line.set_gid(f"{line.get_gid() or 'variant-none'} animation-{index}")
    files = {}
    for extension in dict.fromkeys(["svg", *formats]):
        buffer = io.BytesIO()
        panels.figure.savefig(buffer, format=extension, **_SAVEFIG_OPTIONS[extension])
        files[extension] = buffer.getvalue()
    # Matplotlib can only give an element an id, but many elements belong to one variant.
    files["svg"] = files["svg"].replace(b'<g id="variant-', b'<g class="series variant-')
    tiles = list(_split_svg_into_tiles(panels, files["svg"]))
    width, is_animated = round(panels.tiles[0].width * POINTS_PER_INCH), bool(panels.animations)
    return RenderedFigure(
        files, tiles, panels.column_count, width, panels.caption, panels.legend, is_animated
    )


def _split_svg_into_tiles(panels: PanelGrid, svg: bytes) -> Iterator[str]:
    root = ElementTree.fromstring(svg)
    groups = {element.get("id"): element for element in root.iterfind("{*}g/{*}g")}
    for element in root.iter():
        _minify_element(element)
    for line, times in panels.animations:
        for group in root.iterfind(f".//g[@class='series {line.get_gid()}']"):
            _add_animation(group, line, times)
    # Tiles refer to definitions by id, so these must be moved out of the groups that belong to no tile.
    shared_definitions = ElementTree.Element("defs")
    for definitions in list(root.iter("defs")):
        shared_definitions.extend(element for element in definitions if element.tag != "style")
        definitions.clear()
    height = panels.figure.get_figheight()
    for index, tile in enumerate(panels.tiles):
        bounds = tile.left, height - tile.bottom - tile.height, tile.width, tile.height
        view_box = " ".join(f"{inches * POINTS_PER_INCH:g}" for inches in bounds)
        tile_axes = [axes for axes in panels.figure.axes if _find_tile_index(panels, axes) == index]
        element = ElementTree.Element("svg", viewBox=view_box, role="img")
        element.set("aria-label", "; ".join(axes.get_title("left") for axes in tile_axes))
        if index == 0:
            element.append(shared_definitions)
        element.extend(groups[axes.get_gid()] for axes in tile_axes if axes.get_gid() in groups)
        yield ElementTree.tostring(element, encoding="unicode").replace("<defs />", "")


def _find_tile_index(panels: PanelGrid, axes: "Axes") -> int:
    center = axes.get_position().get_points().mean(axis=0) * panels.figure.get_size_inches()
    tile_centers = [(tile.left + tile.width / 2, tile.bottom + tile.height / 2) for tile in panels.tiles]
    return int(np.abs(tile_centers - center).sum(axis=1).argmin())


def _minify_element(element: ElementTree.Element) -> None:
    """Remove namespaces, group ids and the font, which the style sheet sets. Truncate paths to 0.01 pt."""
    element.tag = element.tag.rpartition("}")[2]
    element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
    element.tail = None
    if element.tag == "g":
        element.text = None
        element.attrib.pop("id", None)
    elif element.tag == "text":
        element.set("style", re.sub("font-family: [^;]*;? ?", "", element.get("style", "")))
    elif "d" in element.attrib:
        element.set("d", re.sub(r"(?<=\.\d\d)\d+|\n", "", element.attrib["d"]))


def _add_animation(group: ElementTree.Element, line: "Line2D", times: FloatArray) -> None:
    """Set the paths and the easing function with which the style sheet animates a dash and a dot."""
    figure = line.get_figure(root=True)
    assert figure is not None
    points = line.get_transform().transform(line.get_xydata()) * POINTS_PER_INCH / figure.dpi
    is_finite = np.isfinite(points).all(axis=1)
    points = (points[is_finite] * [1, -1] + [0, figure.get_figheight() * POINTS_PER_INCH]).clip(-1e5, 1e5)
    arc_lengths = np.r_[0, np.hypot(*np.diff(points, axis=0).T).cumsum()]
    if not len(group) or not arc_lengths[-1]:
        return
    fractions = np.interp(np.linspace(0, 1, FRAME_COUNT + 1), times[is_finite], arc_lengths / arc_lengths[-1])
    group.set("style", f"--easing: linear({', '.join(f'{fraction:.4f}' for fraction in fractions)})")
    # Matplotlib's path is simplified and clipped, so its length differs.
    path = group[0].attrib | {"d": "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in points), "pathLength": "1"}
    group[:] = [ElementTree.Element("path", path | {"class": part}) for part in ("trail", "head")]


def choose_process_count() -> int:
    """Return 1 on macOS, or if another thread could hold a lock at the fork, as in a notebook."""
    return count_usable_cores() if sys.platform == "linux" and threading.active_count() == 1 else 1


def map_forked(function: Callable[[Item], Result], items: Sequence[Item], process_count: int) -> list[Result]:
    """Return `function` of each item, in parallel. The parent reruns failed items, so errors propagate.

    Drawing holds the GIL, so threads would not help. A spawned process would lose its gain to importing
    pandas and Matplotlib, and would run the main script again.
    """
    process_count = min(process_count, len(items))
    results: dict[int, Result] = {}

    def map_partition(rank: int) -> dict[int, Result]:
        return {index: function(items[index]) for index in range(rank, len(items), process_count)}

    with ExitStack() as stack:
        pipes = []
        with suppress(OSError):  # the system cannot create another process
            for rank in range(1, process_count):
                pipes.append(stack.enter_context(_fork_child(partial(map_partition, rank))))
        if pipes:
            results = map_partition(0)
        for pipe in pipes:
            with suppress(EOFError, pickle.UnpicklingError):
                results |= pickle.load(pipe)
    return [results[index] if index in results else function(item) for index, item in enumerate(items)]


@contextmanager
def _fork_child(function: Callable[[], object]) -> Iterator[io.BufferedReader]:
    """Call `function` in a child process, and yield the pipe that receives its pickled result."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb") as writer:
        # Python warns about the idle threads of BLAS and Arrow, which are both fork-safe.
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if pid == 0:
            try:
                gc.disable()  # the child must not finalize the parent's objects
                reader.close()
                pickle.dump(function(), writer)
                writer.flush()
            finally:
                os._exit(0)
        try:
            writer.close()
            yield reader
        finally:
            with suppress(ChildProcessError, ProcessLookupError):  # the program may ignore SIGCHLD
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
