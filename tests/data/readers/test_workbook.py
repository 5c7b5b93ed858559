"""The workbook reader, on different layouts of one table."""

import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from gdbench.errors import InputError

RNG = np.random.default_rng(0)
HEADER = ["site", "length", "mass", "price"]
ROWS = [
    [("east", "north", "south")[i // 10], round(RNG.normal(5), 2), int(RNG.integers(900, 9000)), i % 7 + 0.5]
    for i in range(30)
]
TABLE = [HEADER, *ROWS]
SUMS = [sum(row[index] for row in ROWS) for index in (1, 2, 3)]
NOTES = [["About this survey"], ["Author", "the office"]]
DICTIONARY = [["column", "meaning"], *([name, "a word on it"] for name in HEADER * 2)]


def create_workbook(*sheets, merged=(), hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"part {number}")
        sheet.sheet_state = "hidden" if number in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def add_subtotals(keyword):
    for group in (ROWS[:10], ROWS[10:20], ROWS[20:]):
        yield from [*group, [keyword, *np.sum([row[1:] for row in group], axis=0)]]


EQUIVALENT_WORKBOOKS = {
    "plain": lambda: create_workbook(TABLE),
    "title": lambda: create_workbook([["Survey"], [], *TABLE], merged=["A1:D1"]),
    "offset": lambda: create_workbook([[], ["Survey"], *([None, None, *row] for row in TABLE)]),
    "group names": lambda: create_workbook(
        [["site", "size", None, "price"], *TABLE], merged=["A1:A2", "B1:C1", "D1:D2"]
    ),
    "units": lambda: create_workbook([HEADER, [None, "cm", "g", "€"], *ROWS]),
    "merged groups": lambda: create_workbook([[], *TABLE], merged=["A3:A12", "A13:A22", "A23:A32"]),
    "empty rows and columns": lambda: create_workbook(
        [item for r in TABLE for item in ([*r[:2], None, *r[2:]], [])]
    ),
    "totals": lambda: create_workbook([*TABLE, [], ["Total", *SUMS], ["Source: the office"]]),
    "totals without a keyword": lambda: create_workbook([*TABLE, [None, *SUMS]]),
    "total of the label alone": lambda: create_workbook([*TABLE, [None, None, None, SUMS[2]]]),
    "rounded means in French": lambda: create_workbook(
        [*TABLE, ["Moyenne", *(round(s / 30, 1) for s in SUMS)]]
    ),
    "maxima": lambda: create_workbook([*TABLE, [], ["Max", *np.max([row[1:] for row in ROWS], axis=0)]]),
    "subtotals": lambda: create_workbook([HEADER, *add_subtotals("Subtotal")]),
    "summary beside it": lambda: create_workbook(
        [[*r, None, "mean", 4.5] if i < 3 else r for i, r in enumerate(TABLE)]
    ),
    "numbers as text": lambda: create_workbook(
        [list(map(str, row)) if i % 2 else row for i, row in enumerate(TABLE)]
    ),
    "dates": lambda: create_workbook(
        [[*HEADER, "day"], *([*row, datetime.date(2024, 1, 1 + row[2] % 2)] for row in ROWS)]
    ),
    "other sheets": lambda: create_workbook(NOTES, DICTIONARY, TABLE, []),
    "hidden draft": lambda: create_workbook(TABLE[:9], TABLE, hidden=[0]),
}


@pytest.mark.parametrize("variant", EQUIVALENT_WORKBOOKS)
def test_a_workbook_gives_the_arrays_of_the_plain_table(load_file, variant):
    expected = load_file(pd.DataFrame(ROWS, columns=HEADER).to_csv(index=False), label="price")
    data = load_file(EQUIVALENT_WORKBOOKS[variant](), "t.xlsx", label="price")
    assert (data.feature_names, data.digest) == (expected.feature_names, expected.digest)


def test_ambiguous_sheet_raises_input_error(load_file):
    content = create_workbook(TABLE, TABLE[:21])
    with pytest.raises(InputError, match=r"which sheet .* 'part 0' and 'part 1'.* --sheet"):
        load_file(content, "t.xlsx", label="price")
    assert "Read 20 rows" in load_file(content, "t.xlsx", label="price", sheet="Part 1").notes[0]
    with pytest.raises(InputError, match="no sheet 'data', but 'part 0'"):
        load_file(content, "t.xlsx", sheet="data")


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda: create_workbook(TABLE)[:-99], "Cannot read t.xlsx"),
        (lambda: create_workbook([]), "no cell with a value"),
        (lambda: create_workbook([HEADER]), "no rows"),
        (lambda: create_workbook([*TABLE, ["east", "long", 1, 1]]), "row 31, column 'length': 'long'"),
        (lambda: create_workbook([[2020, 2021, 2022], *(row[1:] for row in ROWS)]), "--header"),
    ],
)
def test_invalid_input_raises_input_error(load_file, create_content, message):
    with pytest.raises(InputError, match=message):
        load_file(create_content(), "t.xlsx", label=-1)


@pytest.mark.parametrize("span", [1, 2])
def test_ods_file_is_read_unless_cells_are_merged_vertically(load_file, span):
    cell = '<table:table-cell office:value-type="float" office:value="{}" table:number-rows-spanned="{}"/>'
    rows = [cell.format(row[1], 1) + cell.format(row[3], span) for row in ROWS]
    rows = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="t">{rows}</table:table>')
    if span == 1:
        assert len(load_file(content.getvalue(), "t.ods").y) == 24
    else:
        with pytest.raises(InputError, match="vertically merged cells"):
            load_file(content.getvalue(), "t.ods")
