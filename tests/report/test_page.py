from dataclasses import replace

import table_factories as factories
from gdbench import report
from gdbench.report.blocks import Code, Links, Plot, Section
from gdbench.results import Results


def test_page_escapes_variant_names(special_names_report, html_parser):
    results, names = special_names_report
    page = html_parser((results.directory / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "i", "b"} & set(page.tags)
    assert {*names, "The label is <script>."} <= set(page.texts)
    assert not any("\x1b" in text for text in page.texts)


def test_page_is_self_contained_and_starts_with_the_headline(special_names_report, html_parser):
    results, _ = special_names_report
    page = html_parser((results.directory / "report.html").read_text(encoding="utf-8"))
    assert page.texts[2] == results.headline
    assert page.tags.count("figure") == len(list(results.directory.glob("figures/*.png"))) == 4
    assert all(link.startswith(("data:", "#")) for link in page.links)


def test_glossary_precedes_the_first_figure(special_names_report, html_parser):
    html = (special_names_report[0].directory / "report.html").read_text(encoding="utf-8")
    opening = html_parser(html[: html.index("<figure")]).texts
    assert {"Step", "Batch", "Pass", "Update", "Gap", "Target", "Seeds", "95% interval"} <= set(opening)


def test_training_code_is_escaped_and_keeps_line_breaks():
    results = Results(factories.create_comparison_from_seconds({"a": [1.0] * 2}, with_traces=False))
    findings = replace(results.findings, training_code='if a < b:\n    fit("<b>")\n')
    html = report.render_notebook_html(
        results.tables, findings, results.study_type.build_outline(results.tables, findings)
    )
    assert "<pre><code>if a &lt; b:\n    fit(&#34;&lt;b&gt;&#34;)\n</code></pre>" in html


def test_empty_section_is_omitted_and_links_are_relative(html_parser):
    results = Results(factories.create_comparison_from_seconds({"a": [1.0]}))
    outline = [
        Section("Empty", [Plot("none", lambda context: None)]),
        Section("Kept", [Code("x"), Links({"set": "a:b #1/report.html"})]),
    ]
    page = html_parser(report.render_notebook_html(results.tables, results.findings, outline))
    assert "Kept" in page.texts
    assert "Empty" not in page.texts
    assert page.links == ["./a%3Ab%20%231/report.html"]


def test_notebook_html_is_a_fragment_with_figures(html_parser):
    page = html_parser(
        Results(factories.create_comparison_from_seconds({"a": [1.0] * 2, "b": [2.0] * 2}))._repr_html_()
    )
    assert "html" not in page.tags
    assert page.tags.count("figure") == 3
