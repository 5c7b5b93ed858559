"""The page in Chromium, offline and with its scripts turned off."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import table_factories as factories
from gdbench import report
from gdbench.report.blocks import Plot, Section
from gdbench.report.panels import PanelGrid
from gdbench.report.plot_context import collect_variant_styles
from gdbench.results import Results

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
TABLES = factories.create_sweep(("sgd", "momentum", "adam"), seed_count=3)


@pytest.fixture(scope="module")
def page_opener():
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        page = browser.new_page(java_script_enabled=False, offline=True)

        def open_page(file, width=1200):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(file.as_uri())
            return page

        yield open_page
        browser.close()


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    Results(TABLES, directory).write_report()
    return directory / "report.html"


def get_opaque_classes(figure):
    """Return the CSS classes of the variants that `figure` draws at full opacity."""
    script = "all => all.filter(e => getComputedStyle(e).opacity == 1).map(e => e.classList[1])"
    return set(figure.locator(".series").evaluate_all(script))


def test_clicking_a_variant_highlights_it_in_every_figure(page_opener, report_path):
    page, classes = (
        page_opener(report_path),
        {name: style.css_class for name, style in collect_variant_styles(TABLES).items()},
    )
    figures = page.locator("figure").all()
    assert [get_opaque_classes(figure) for figure in figures] == [set(classes.values())] * 5
    row = page.locator("tbody tr", has_text="adam full batch").first
    row.click()
    assert [get_opaque_classes(figure) for figure in figures] == [{classes["adam full"]}] * 5
    legend_label = page.locator(".legend label", has_text="sgd batch 32").last
    legend_label.click()
    assert legend_label.evaluate("label => label.getBoundingClientRect().top < innerHeight")
    assert get_opaque_classes(figures[0]) == {classes["adam full"], classes["sgd batch 32"]}
    row.click()
    legend_label.click()
    assert get_opaque_classes(figures[0]) == set(classes.values())


@pytest.mark.parametrize("width", [360, 768, 1200])
def test_no_text_is_clipped_too_small_or_under_a_legend(page_opener, report_path, width):
    page = page_opener(report_path, width)
    problems = page.evaluate("""() => {
        const box = element => element.getBoundingClientRect(), problems = [];
        for (const container of [document.documentElement, ...document.querySelectorAll(".scroll")])
            if (container.scrollWidth > container.clientWidth)
                problems.push("too wide: " + container.tagName);
        for (const tile of document.querySelectorAll(".tiles > svg")) {
            const frame = box(tile), legend = tile.closest("figure").querySelector(".legend");
            const scale = frame.width / tile.viewBox.baseVal.width;
            if (box(legend).bottom > frame.top + 0.5) problems.push("under legend: " + tile.ariaLabel);
            for (const text of tile.querySelectorAll("text")) {
                const size = parseFloat(getComputedStyle(text).fontSize) * scale;
                const {left, right, top, bottom} = box(text);
                if (size < 9) problems.push("too small: " + text.textContent);
                if (left < frame.left || right > frame.right || top < frame.top || bottom > frame.bottom)
                    problems.push("cut off: " + text.textContent);
            }
        }
        for (const use of document.querySelectorAll("use"))
            if (!document.querySelector(use.getAttribute("href"))) problems.push("a marker is missing");
        return problems;
    }""")
    assert problems == []


def test_animation_follows_its_easing_and_can_be_paused(page_opener, tmp_path):
    def draw_line(context):
        panels = PanelGrid()
        (line,) = panels.axes[0].plot([0, 3, 4], [0, 0, 0], **context.get_style("a").line_kwargs)
        panels.animate_line(line, [0, 0.5, 1])
        return panels

    results = Results(factories.create_comparison_from_seconds({"a": [1.0]}))
    report.write_report(
        results.tables, results.findings, [Section("", [Plot("moving", draw_line)])], tmp_path
    )
    page = page_opener(tmp_path / "report.html")
    trail = page.locator(".trail")
    assert trail.evaluate("path => path.getAnimations()[0].playState") == "running"
    page.get_by_label("pause").click()
    assert trail.evaluate("path => path.getAnimations()[0].playState") == "paused"
    midpoint_dash_offset = trail.evaluate("""path => {
        const [animation] = path.getAnimations(), {duration} = animation.effect.getTiming();
        animation.currentTime = duration * animation.effect.getKeyframes()[1].offset / 2;
        return parseFloat(getComputedStyle(path).strokeDashoffset);
    }""")
    assert midpoint_dash_offset == pytest.approx(0.25, abs=0.01)
