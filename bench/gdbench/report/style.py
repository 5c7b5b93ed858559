"""The Matplotlib theme, and each variant's color, marker and dashes.

Figures are built without pyplot and inside `use_theme()`, so the user's backend and rcParams do not change.
A variant's color depends only on its settings, so it is the same in every report.
"""

import colorsys
import functools
import itertools
import math
import random
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd

TEXT_COLOR, GRAY, LIGHT_GRAY = "#222222", "#666666", "#bbbbbb"
GRID_COLOR, WARNING_COLOR = "#e8e8e8", "#b3261e"
PALETTE_BATCH_SIZES = (math.inf, 500, 32, 1)
# One color per palette batch size. Common combinations are distinct, also with red-green color blindness.
RULE_COLORS = {
    "sgd": ("#0173b2", "#de8f05", "#cc78bc", "#029e73"),
    "momentum": ("#d93e0a", "#610a72", "#8361eb", "#612d0a"),
    "adam": ("#1b1ba6", "#3e610a", "#4fd972", "#a6b7eb"),
    "nesterov": ("#c8b70a", "#0aa6eb", "#b70a72", "#611ba6"),
    "adagrad": ("#832d83", "#94c8a6", "#0a3e61", "#944f0a"),
    "rmsprop": ("#2da60a", "#3e4fd9", "#720a2d", "#eb8383"),
    "svrg": ("#0ac8b7", "#946172", "#6183eb", "#4f2d4f"),
    "saga": ("#c80a3e", "#b73eb7", "#949461", "#0a6161"),
}
COMMON_RULES = ("sgd", "momentum", "adam")
MARKERS = "osD^vPXd<ph*"
DASHES = ((), (5, 1.3), (2.4, 0.9), (7, 1.3, 1.3, 1.3), (1.1, 1.1), (3.5, 1, 1, 1, 1, 1))
SATURATION, MAX_LUMA = 0.75, 0.62
GOLDEN_ANGLE = (3 - math.sqrt(5)) / 2
"""In turns. Any number of hues at this spacing is evenly distributed."""
BATCH_HUE_SHIFT = 0.79
"""In turns per doubling of the batch size. It keeps the powers of two distinct from RULE_COLORS."""

_GENERATED_NAME = re.compile(r"\S+ (?:full|batch \d+|\d+ batches)(?: |$)(.*)")
_NUMBER = re.compile(r"(?<= )\d+\.?\d*(?:e-?\d{1,2})?\b")
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.color": TEXT_COLOR,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 11,
    "axes.titlesize": 12,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed position avoids measuring the axes' decorations
    "axes.labelsize": 11,
    "axes.labelcolor": TEXT_COLOR,
    "axes.edgecolor": LIGHT_GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.bottom": False,
    "xtick.labelsize": 10,
    "xtick.major.pad": 1.5,
    "ytick.left": False,
    "ytick.labelsize": 10,
    "ytick.major.pad": 1.5,
    "grid.color": GRID_COLOR,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.4,
    "legend.borderaxespad": 0.2,
    "lines.linewidth": 1.9,
    "lines.solid_capstyle": "round",
    "figure.dpi": 140,
    "svg.fonttype": "none",
    "svg.hashsalt": "gdbench",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}


@contextmanager
def use_theme() -> Iterator[None]:
    """Apply the report's rcParams. Figures must be built and saved inside this context."""
    import matplotlib

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS)
        # The PNG shows a box for a glyph that the font lacks; the SVG and the page show the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


@dataclass(frozen=True)
class PlotStyle:
    """The style of one series, as keyword arguments for Matplotlib."""

    color: str
    marker: str = ""
    dashes: tuple[float, ...] | None = ()
    """Empty for a solid line, and None for no line."""
    css_class: str | None = None
    """Identifies the series' SVG elements, so that the page can highlight them."""
    is_hollow: bool = False

    @property
    def line_kwargs(self) -> dict[str, Any]:
        linestyle = "none" if self.dashes is None else (0, self.dashes) if self.dashes else "solid"
        return {"color": self.color, "linestyle": linestyle, "gid": self.css_class}

    @property
    def marker_kwargs(self) -> dict[str, Any]:
        face_color = "white" if self.is_hollow else self.color
        return self.line_kwargs | {"linestyle": "none", "marker": self.marker, "markerfacecolor": face_color}

    @property
    def fill_kwargs(self) -> dict[str, Any]:
        return {"color": self.color, "linewidth": 0, "gid": self.css_class}

    def get_marker_kwargs(self, **overrides: Any) -> dict[str, Any]:
        return self.marker_kwargs | overrides


def assign_variant_styles(settings: pd.DataFrame, row_count: int) -> dict[str, PlotStyle]:
    """Return a color and a marker for each variant, and dashes that it shares with its family.

    `settings` has one row of the runs per variant, indexed by name. `row_count` counts the training rows.
    """
    records = dict(zip(settings.index, settings.to_dict("records"), strict=True))
    families = {name: _parse_family(name, row) for name, row in records.items()}
    colors: dict[str, str] = {}
    # If variants have the same settings, the one with a generated name takes their color.
    for name in sorted(records, key=lambda name: not _GENERATED_NAME.fullmatch(name)):
        rule, modifiers = families[name]
        batch_size = _get_nominal_batch_size(name, records[name]["batch_size"], row_count)
        color = compute_color(rule, batch_size, modifiers)
        if color not in colors.values():
            colors[name] = color
    for name in records:
        if name not in colors:
            colors[name] = _select_most_distinct(itertools.chain(*RULE_COLORS.values()), colors.values())
    dashes = dict(zip(dict.fromkeys(families.values()), itertools.cycle(DASHES), strict=False))
    return {
        name: PlotStyle(colors[name], marker, dashes[families[name]], f"variant-{_hash_text(name):x}")
        for name, marker in zip(records, itertools.cycle(MARKERS), strict=False)
    }


def _get_nominal_batch_size(name: str, batch_size: Any, row_count: int) -> float:
    if name.startswith("mini-batch"):  # the experiments scale its size to their data
        return PALETTE_BATCH_SIZES[1]
    return math.inf if pd.isna(batch_size) or batch_size >= row_count else float(batch_size)


def _hash_text(text: str) -> int:
    return zlib.crc32(ascii(text).encode())


def _parse_family(name: str, row: dict[Any, Any]) -> tuple[str, str]:
    """Return the rule or solver, and the other settings except the batch size, as in a generated name."""
    generated = _GENERATED_NAME.fullmatch(name)
    rule = row["rule"] if pd.notna(row["rule"]) else name.split(" ")[0]
    if generated:
        return rule, generated[1]
    if pd.isna(row["rule"]):
        return rule, name.partition(" ")[2]
    modifiers = [] if row["schedule"] == "constant" else [row["schedule"]]
    return rule, " ".join([*modifiers, "averaged"] if row["average"] else modifiers)


def compute_color(rule: str, batch_size: float, modifiers: str = "") -> str:
    """Return the hex color of `rule` at the nearest palette batch size, hue-shifted by the other settings.

    The shift is the same for every rule, so variants that share a schedule stay equally distinct.
    """
    octaves = [
        0.0 if batch_size == size else math.log2(batch_size) - math.log2(size) for size in PALETTE_BATCH_SIZES
    ]
    column = min(range(len(octaves)), key=lambda index: abs(octaves[index]))
    base_color = (RULE_COLORS.get(rule) or _generate_custom_colors(rule))[column]
    keywords = _NUMBER.sub("", modifiers)
    if not keywords and not octaves[column]:
        return base_color
    # Numbers shift the hue by their log2, so that a sweep of step sizes or batch sizes covers all hues.
    numbers = [float(number) for number in _NUMBER.findall(modifiers)]
    odds = [value / (1 - value) if value < 1 else value for value in numbers if 0 < value < math.inf]
    hue_shift = BATCH_HUE_SHIFT * octaves[column] + GOLDEN_ANGLE * sum(map(math.log2, odds))
    if keywords:
        hue_shift += 0.15 + 0.7 * _hash_text(keywords) / 2**32
    hue, lightness, _ = colorsys.rgb_to_hls(*_parse_rgb(base_color))
    # Inverting the lightness avoids collisions with RULE_COLORS.
    return _create_hex_color(hue + hue_shift, min(max(0.95 - lightness, 0.3), 0.65))


@functools.cache
def _generate_custom_colors(rule: str) -> list[str]:
    """Return a palette row for a custom rule or solver, seeded by its name and distinct from COMMON_RULES."""
    common_colors = [color for name in COMMON_RULES for color in RULE_COLORS[name]]
    rng = random.Random(_hash_text(rule))
    colors: list[str] = []
    for _ in PALETTE_BATCH_SIZES:
        candidates = [_create_hex_color(rng.random(), 0.2 + 0.4 * rng.random()) for _ in range(12)]
        colors.append(_select_most_distinct(candidates, [*common_colors, *colors]))
    return colors


def _select_most_distinct(candidates: Iterable[str], used_colors: Iterable[str]) -> str:
    """Return the candidate farthest from `used_colors` in YIQ, which is more perceptual than RGB."""
    used_points = [colorsys.rgb_to_yiq(*_parse_rgb(color)) for color in set(used_colors)]

    def compute_distance(color: str) -> float:
        point = colorsys.rgb_to_yiq(*_parse_rgb(color))
        return min(math.dist(point, used_point) for used_point in used_points)

    return max(candidates, key=compute_distance)


def _parse_rgb(hex_color: str) -> list[float]:
    return [channel / 255 for channel in bytes.fromhex(hex_color[1:])]


def _create_hex_color(hue: float, lightness: float) -> str:
    """Return the color, darkened to MAX_LUMA so that yellows and greens are visible on white."""
    channels = colorsys.hls_to_rgb(hue % 1, lightness, SATURATION)
    scale = min(1, MAX_LUMA / colorsys.rgb_to_yiq(*channels)[0])
    return "#" + bytes(round(255 * scale * channel) for channel in channels).hex()
