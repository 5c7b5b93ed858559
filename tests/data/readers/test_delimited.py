"""The delimited text reader, on equivalent and on invalid files."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gdbench.errors import InputError

HEADER = ["length", "mass", "site", "label"]
ROWS = [
    [f"{1.25 + i % 17 / 2}", f"{900 + 37 * i}", ("north", "south", "east")[i % 3], ("no", "yes")[i % 2]]
    for i in range(100)
]


def create_csv(rows=ROWS, header=HEADER, separator=",", **options):
    result = io.StringIO()
    csv.writer(result, delimiter=separator, lineterminator="\n", **options).writerows(
        [header, *rows] if header else rows
    )
    return result.getvalue()


def modify_column(column, modify, row_index=None):
    return [
        [
            modify(cell) if index == column and row_index in (None, number) else cell
            for index, cell in enumerate(row)
        ]
        for number, row in enumerate(ROWS)
    ]


def insert_line(number, line):
    lines = PLAIN.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def create_zip(*contents):
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return result.getvalue()


PLAIN = create_csv()
GROUPED = modify_column(1, lambda cell: f"{int(cell):,}")
EQUIVALENT_FILES = {
    "semicolons": create_csv(separator=";"),
    "tabs": create_csv(separator="\t"),
    "bars": create_csv(separator="|"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + PLAIN,
    "no final line end": PLAIN.rstrip(),
    "all quoted": create_csv(quoting=csv.QUOTE_ALL),
    "spaces": PLAIN.replace(",", " , "),
    "spaces before quotes": create_csv(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "blank rows": "\n\n" + PLAIN.replace("\n", "\n\n"),
    "late row of spaces": insert_line(90, "   "),
    "bare separators": PLAIN + ",,,\n,,,\n",
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "title": "Survey, 2024\n\n" + PLAIN,
    "padded title": "Survey,,,\nExported,2024,,\n,,,\n" + PLAIN,
    "title with crlf and a mark": ("\ufeffSurvey é\n" + PLAIN).replace("\n", "\r\n"),
    "comments": "# one, two\n" * 70 + "# a, b, c, d\n" + PLAIN,
    "header as a comment": "# " + PLAIN,
    "group names": "size,,place,answer\n" + PLAIN,
    "sep line": "sep=;\n" + create_csv(separator=";"),
    "no header": create_csv(header=None),
    "no header, but a title": "Survey\n" + create_csv(header=None),
    "no header, trailing separator": create_csv(header=None).replace("\n", ",\n"),
    "decimal commas": create_csv(separator=";").replace(".", ","),
    "decimal commas, no header": create_csv(header=None, separator=";").replace(".", ","),
    "thousands commas": create_csv(GROUPED),
    "thousands points": create_csv(GROUPED, separator=";").translate(str.maketrans(".,", ",.")),
    "thousands spaces": create_csv(modify_column(1, lambda cell: f"{int(cell):,}".replace(",", "\u202f"))),
    "one late thousands comma": create_csv(modify_column(1, lambda cell: f"{int(cell):,}", row_index=90)),
    "currency": create_csv(modify_column(1, lambda cell: f"${int(cell):,}")),
    "units row": insert_line(2, "mm,g,,"),
    "group names as full as the header": "size,size,place,answer\n" + PLAIN,
    "label named a row higher": "size,,,label\n" + PLAIN.replace(",label", ",", 1),
    "export details": "Exported,Monday,by,\nRows,100,,\n" + PLAIN,
    "joined files": insert_line(50, ",".join(HEADER)),
    "totals": PLAIN + "Total,273150,,\n",
    "totals and means": PLAIN + ",,,\n517.5,273150,Total,no\n5.2,2731.5,Mean,no\n",
    "subtotal": insert_line(50, "12,13,North total,"),
    "sums without a keyword": PLAIN + "517.5,273150,,no\n",
    "sums on top": insert_line(2, "517.5,273150,all,no"),
    "source line": PLAIN + "Source: a survey,,,\n",
    "closing comment": PLAIN + "# the end\n",
    "empty columns": "".join(f",{line.replace(',', ',,', 1)}\n" for line in PLAIN.splitlines()),
    "cells beside it": PLAIN.replace("\n", ",,\n").replace("no,,", "no,,7.5", 3),
    "single spaces": create_csv(separator=" "),
    "aligned": "".join("".join(f"{cell:>9}" for cell in row) + " \n" for row in [HEADER, *ROWS]),
    "spaces and a tab": "".join(f"{a}  {b} {c}\t{d}\n" for a, b, c, d in [HEADER, *ROWS]),
    "spaces and decimal commas": create_csv(header=None, separator=" ").replace(".", ","),
    "spaces under a comment": "# " + create_csv(separator=" "),
    "as R writes it": create_csv(
        [[i + 1, *r] for i, r in enumerate(ROWS)], separator=" ", quoting=csv.QUOTE_ALL
    ),
    "separator ends only the data": ",".join(HEADER) + "\n" + create_csv(header=None).replace("\n", ",\n"),
    "row numbers": create_csv([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
}


def test_values_are_those_of_the_file(load_file):
    data = load_file(PLAIN, test=PLAIN)
    numbers = np.array([row[:2] for row in ROWS], float)
    assert data.feature_names == ("length", "mass", "site=east", "site=north", "site=south")
    np.testing.assert_allclose(data.X[:, :2], (numbers - numbers.mean(0)) / numbers.std(0), atol=1e-12)
    assert data.X[:3, 2:].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert [data.classes[int(code)] for code in data.y] == [row[3] for row in ROWS]


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_file_gives_the_same_arrays(load_file, variant):
    assert load_file(EQUIVALENT_FILES[variant]).digest == load_file(PLAIN).digest


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", create_zip)],
)
def test_compressed_file_is_read_unless_truncated(load_file, suffix, compress):
    compressed = compress(PLAIN.encode())
    assert load_file(compressed, f"a [1].CSV.{suffix}").digest == load_file(PLAIN).digest
    with pytest.raises(InputError, match=f"cut.csv.{suffix}"):
        load_file(compressed[:-30], f"cut.csv.{suffix}")


@pytest.mark.parametrize("marker", ["?", " ?", "NA", "n/a", "", "-", "None"])
@pytest.mark.parametrize("row", [0, 90])
def test_a_marker_among_numbers_is_a_missing_value(load_file, marker, row):
    text = create_csv(modify_column(0, lambda _: marker, row_index=row))
    data = load_file(text, test=text)
    assert data.X.shape == (100, 5)
    assert data.X[row, 0] == 0
    assert "1 missing value" in data.notes[-1]


INVALID_FILES = {
    "empty": ("", "is empty"),
    "blank": ("\ufeff \n\n", "is empty"),
    "header only": (create_csv([]), "no rows"),
    "one column": ("a\n1\n2\n", "no comma"),
    "binary": (bytes(range(256)), "binary"),
    "utf-16": (PLAIN.encode("utf-16"), "--encoding utf-16"),
    "latin-1": (
        insert_line(80, "1,2,caf\xe9,no").encode("latin-1"),
        "line 80: .* not UTF-8.*--encoding cp1252",
    ),
    "latin-1 header": (PLAIN.replace("mass", "gr\xf6sse").encode("latin-1"), "line 1: .* not UTF-8"),
    "truncated": (PLAIN[:-12], "line 101: found 2 fields"),
    "truncated inside a label": (PLAIN[:-2], "truncated: its last value, 'ye'"),
    "truncated inside quotes": (EQUIVALENT_FILES["all quoted"][:-2], "line 101: a quote"),
    "web page": ("<!DOCTYPE html>\n<p>Sorry, not found</p>\n", "HTML"),
    "json": ('[{"a": 1, "b": 2},\n{"a": 2, "b": 3}]', "JSON"),
    "long row": (insert_line(7, "1,2,north,no,5"), "line 7: found 5 fields"),
    "short first row": ("1,2\n" + create_csv(header=None), "line 1: found 2 fields"),
    "short header": (create_csv(header=HEADER[1:]), "line 1: found 3 fields"),
    "open quote": (insert_line(80, '1,2,north,"no'), "line 80: a quote"),
    "rare text value": (
        create_csv(modify_column(1, lambda _: "heavy", row_index=89)),
        "row 90, column 'mass': 'heavy'",
    ),
    "frequent text value": (
        create_csv(modify_column(1, lambda c: "low" if c < "2" else c)),
        "column 'mass': 'low'",
    ),
    "second table": (PLAIN + "\nwidth,load,town,answer\n" + create_csv(header=None), "row 101, .* 'width'"),
    "word in the first row": ("n.d.,900,north,no\n" + create_csv(header=None), "--header or --no-header"),
    "ragged with spaces": (
        create_csv(separator=" ").replace("900 north", "900 far north"),
        "line 2: found 5",
    ),
    "one decimal comma": (
        create_csv(modify_column(0, lambda _: "1,5", row_index=4)),
        "row 5, column 'length': '1,5'",
    ),
    "ambiguous comma": (
        create_csv([row[1:] for row in GROUPED], HEADER[1:]),
        "row 4, column 'mass': '1,011'",
    ),
    "infinite": (
        create_csv(modify_column(0, lambda _: "-inf", row_index=2)),
        "row 3, column 'length': .* infinite",
    ),
    "overflow": (
        create_csv(modify_column(0, lambda _: "1e999", row_index=2)),
        "row 3, column 'length': .* infinite",
    ),
    "one class": (create_csv(modify_column(3, lambda _: "yes")), "single class, 'yes'"),
    "no labels": (create_csv(modify_column(3, lambda _: "")), "no row with a label"),
    "duplicate columns": (create_csv(header=["a", "a", "b", "label"]), "more than one column named 'a'"),
    "no default label name": (create_csv(header=list("abcd")), "--label.*'a', 'b', 'c' and 'd'"),
    "two default label names": (create_csv(header=["a", "b", "class", "target"]), "--label"),
}


@pytest.mark.parametrize("defect", INVALID_FILES)
def test_error_reports_file_and_location(load_file, defect):
    content, message = INVALID_FILES[defect]
    with pytest.raises(InputError, match=message) as error_info:
        load_file(content)
    assert "table.csv" in str(error_info.value)


def test_multi_file_archive_raises_input_error(load_file):
    with pytest.raises(InputError, match="contains 2 files"):
        load_file(create_zip(PLAIN, PLAIN), "two.zip")


@pytest.mark.parametrize("label", ["site", "SITE", 2, "2", "-2"])
def test_label_is_selected_by_name_or_index(load_file, label):
    assert load_file(PLAIN, label=label).classes == ("east", "north", "south")


@pytest.mark.parametrize("label", ["colour", 4])
def test_an_unknown_label_lists_the_columns(load_file, label):
    with pytest.raises(InputError, match=r"no column .*'length', 'mass'"):
        load_file(PLAIN, label=label)


@pytest.mark.parametrize("header", [[0, 1, 2, 3], [2019, 2020, 2021, "target"]])
def test_a_header_of_numbers_is_not_a_row(load_file, header):
    assert load_file(create_csv(header=header), label=3).digest == load_file(PLAIN).digest


NUMBERS = np.random.default_rng(0).normal(size=(60, 4)).round(3)


def get_shape(data):
    return len(data.y) + len(data.y_test), data.X.shape[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"fmt": "%9.3f"}, {"header": "a b c y"}, {"header": "made today\nby hand", "footer": "end"}],
)
def test_savetxt_output_is_read(load_file, options):
    saved = io.StringIO()
    np.savetxt(saved, NUMBERS, **options)
    data = load_file(saved.getvalue(), "t.data")
    assert get_shape(data) == (60, 3)
    assert data.digest == load_file(create_csv(NUMBERS.tolist(), None)).digest


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ([2020, 2021, 2022, 2023], NUMBERS),
        ([2023, 2022, 2021, 2020], (2020 + 9 * NUMBERS).astype(int)),
        ([400.5, 412.25, 431.0, 450.75], NUMBERS),
        ([1, 2, 3, 4], NUMBERS),
        ([1, 2, 5, 10], 5 * NUMBERS),
    ],
)
def test_ambiguous_numeric_header_raises_input_error(load_file, header, rows):
    text = create_csv(rows.tolist(), header)
    with pytest.raises(InputError, match="--header or --no-header"):
        load_file(text)
    assert get_shape(load_file(text, header=True, loss="squared")) == (60, 3)
    assert get_shape(load_file(text, header=False, loss="squared")) == (61, 3)


def test_years_are_a_header_with_a_text_cell_or_as_the_label(load_file):
    years = [2020, 2021, 2022, 2023]
    assert load_file(create_csv(NUMBERS.tolist(), years), label="2021").feature_names == (
        "2020",
        "2022",
        "2023",
    )
    rows = [["ab"[i % 2], *row] for i, row in enumerate(NUMBERS.tolist())]
    assert get_shape(load_file(create_csv(rows, ["land", *years]), label=-1)) == (60, 5)
    assert get_shape(load_file(",sales,,,costs\n" + create_csv(rows, ["land", *years]), label=-1)) == (60, 5)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_must_be_specified(load_file, encoding):
    content = PLAIN.replace("length", "°C").encode(encoding)
    with pytest.raises(InputError, match=f"--encoding {encoding}"):
        load_file(content)
    assert load_file(content, test=content, encoding=encoding).feature_names[0] == "°C"


@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("header", [True, False])
def test_a_time_of_day_is_no_libsvm_pair(load_file, separator, header):
    rows = [
        f"{i % 2}{separator}{x}{separator}2020-01-{1 + i % 5:02} 12:30\n" for i, x in enumerate(NUMBERS[:, 0])
    ]
    names = [separator.join(["label", "x", "when\n"])] if header else []
    data = load_file("".join(names + rows), "t.txt", label=0)
    assert (get_shape(data), data.classes) == ((60, 1), ("0", "1"))


@pytest.mark.parametrize(
    ("row", "cell"), [(0, "a" * 200_000), (90, "a, b\n" * 40_000), (90, "a" * 5_000_000)], ids=range(3)
)
def test_very_long_cell_is_read(load_file, row, cell):
    assert get_shape(load_file(create_csv(modify_column(2, lambda _: cell, row_index=row))))[0] == 100


def test_a_value_called_total_is_data(load_file):
    assert get_shape(load_file(PLAIN.replace("north", "Total"))) == (100, 5)


def test_subtotals_are_detected_by_their_sums(load_file):
    rows = []
    for group, block in zip("abc", np.split(NUMBERS[:, :2], 3), strict=True):
        rows += [[group, *row] for row in block.tolist()] + [[f"{group} total", *block.sum(0).round(2)]]
    data = load_file(create_csv([*rows, ["All", *NUMBERS[:, :2].sum(0)]], ["group", "x", "target"]))
    assert get_shape(data) == (60, 4)
    assert "Skipped 4 rows" in data.notes[0]


def test_drop_accepts_names_and_indices_and_skips_validation(load_file):
    invalid_text = create_csv(modify_column(1, lambda _: "heavy", row_index=89))
    for drop in (["MASS", "site"], [1, -2], ["1", "site"]):
        assert load_file(invalid_text, drop=drop, test=invalid_text).feature_names == ("length",)
    for drop, message in (("colour", "no column 'colour' to drop"), ("label", "without its label")):
        with pytest.raises(InputError, match=message):
            load_file(PLAIN, label="label", drop=drop)


@pytest.mark.parametrize("header", [None, ["a", "b", "class"]])
def test_text_only_table_is_read(load_file, header):
    data = load_file(create_csv([["yn"[i % 2], "yn"[i % 3 % 2], "+-"[i % 5 % 2]] for i in range(40)], header))
    assert (len(data.y) + len(data.y_test), data.classes) == (40, ("+", "-"))


@pytest.mark.parametrize("late", ["70000", "0.5"])
def test_values_after_the_sample_may_exceed_uint8(load_file, late):
    text = create_csv([[i % 5, i % 2] for i in range(99)] + [[late, 1]], ["x", "y"])
    x = np.array([i % 5 for i in range(99)] + [float(late)])
    np.testing.assert_allclose(load_file(text, test=text).X[:, 0], (x - x.mean()) / x.std())


def test_a_first_row_with_gaps_is_not_a_title(load_file):
    data = load_file(create_csv(header=["", "", "", "no"]))
    assert len(data.y) + len(data.y_test) == 101


def test_a_quoted_line_break_stays_in_its_value(load_file):
    data = load_file(create_csv(modify_column(2, lambda cell: cell.replace("east", "far,\neast"))))
    assert "site=far,\neast" in data.feature_names
    assert len(data.y) + len(data.y_test) == 100


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 300), st.integers(0, 12), st.text(',;"\n\r \t1.-e?x\0é', max_size=4))
def test_corruption_gives_finite_arrays_or_input_error(load_file, start, length, insert):
    text = create_csv(ROWS[:14])
    try:
        data, error_info = load_file(text[:start] + insert + text[start + length :]), ""
    except InputError as error:
        data, error_info = None, str(error)
    assert np.isfinite(data.X).all() if data else "table.csv" in error_info
