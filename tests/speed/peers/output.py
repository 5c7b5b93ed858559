"""Write the table and the figure of one part."""

import pandas as pd
import seaborn as sns
from scipy.stats import gmean

from gdbench.execution.environment import get_cpu_name
from gdbench.report import style
from gdbench.report.panels import PanelGrid, set_log_axis

TARGET_SPEEDUP, MAX_RATIO_TO_BOUND = 2, 1.4
CASE_COLUMNS = ("shape", "loss", "rule", "gap", "dtype", "measurement")


def classify_case(row):
    if row["speed-up"] >= TARGET_SPEEDUP:
        return "2x"
    is_unreachable = row["peer time"] / TARGET_SPEEDUP < row["lower bound"]
    return "hardware-bound" if is_unreachable and row["ratio to bound"] <= MAX_RATIO_TO_BOUND else "under 2x"


def plot_speedups(table):
    cases = table[[name for name in CASE_COLUMNS if name in table]].astype(str).agg(" ".join, axis=1)
    counts = table.threads.unique()
    panels = PanelGrid(len(counts), column_count=1, height=max(2, 0.3 * cases.nunique()), left_margin=2.6)
    for axes, thread_count in zip(panels.axes, counts, strict=True):
        rows = table[table.threads == thread_count]
        colors = {"hue": "batch", "style": "batch", "palette": "colorblind"} if "batch" in rows else {}
        sns.scatterplot(rows, x="speed-up", y=cases[rows.index], s=60, ax=axes, **colors)
        axes.axvline(TARGET_SPEEDUP, color=style.GRAY, linestyle=":")
        axes.set(title=f"threads: {thread_count}", xlabel="speed-up over the fastest peer", ylabel="")
        axes.tick_params(axis="y", labelsize=8)
        set_log_axis(axes, "x", min(1, table["speed-up"].min()), table["speed-up"].max(), max_ticks=6)
    return panels.figure


def write_results(part, rows, directory):
    table = pd.DataFrame(rows)
    if "lower bound" in table:
        table["ratio to bound"] = table.gdbench / table["lower bound"]
        table["verdict"] = table.apply(classify_case, axis=1)
        print(table.verdict.value_counts().to_string())
    print(f"\n{part} on {get_cpu_name()}: speed-up over the fastest peer")
    print(table.groupby("threads")["speed-up"].agg([gmean, "min", "max"]).round(2).to_string(), end="\n\n")
    directory.mkdir(parents=True, exist_ok=True)
    table.to_csv(directory / f"{part}.csv", index=False, float_format="%.4g")
    with style.use_theme():
        plot_speedups(table).savefig(directory / f"{part}.png")
