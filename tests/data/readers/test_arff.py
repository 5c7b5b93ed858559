import numpy as np
import pytest

from gdbench.errors import InputError

HEAD = """% a note, with a comma
@RELATION 'a survey'
@attribute\t'leaf length'\tinteger [0, 9]
@attribute site {north, 'south, east', Zürich}
@attribute day date "yyyy-MM-dd"
@attribute remark string
@attribute grade {1,2,3}
@data
"""
SITES = ("north", "'south, east'", "Zürich", "?")
ROWS = [f"{i % 7}.5,{SITES[i % 4]},2024-01-0{1 + i % 2},'remark {i}',{1 + i % 3}\n" for i in range(40)]
TEXT = HEAD + "".join(ROWS)


@pytest.mark.parametrize(
    ("name", "text"), [("t.arff", TEXT), ("t.txt", TEXT.replace("\n", "\r\n% note\r\n"))]
)
def test_each_type_is_read_and_the_last_attribute_is_the_label(load_file, name, text):
    data = load_file(text, name, test=text)
    sites = ("site=(missing)", "site=Zürich", "site=north", "site=south, east")
    assert (data.feature_names, data.classes) == (("leaf length", *sites), ("1", "2", "3"))
    lengths = np.arange(40) % 7
    np.testing.assert_allclose(data.X[:, 0], (lengths - lengths.mean()) / lengths.std())
    assert data.y.tolist() == [i % 3 for i in range(40)]


def test_sparse_rows_omit_zeros(load_file):
    text = "@relation r\n@attribute a real\n@attribute b real\n@attribute c {no,yes}\n@data\n"
    text += "{0 1.5}\n{1 2.5, 2 yes}\n"
    data = load_file(text, "t.arff", test=text, scale="none")
    assert (data.X.tolist(), data.y.tolist()) == ([[1.5, 0], [0, 2.5]], [0, 1])


@pytest.mark.parametrize("row", ["1,north\n", "1,west,2024-01-01,r,1\n", "1,north,2024-01-01,r,1,9\n"])
def test_malformed_row_error_reports_line_number(load_file, row):
    with pytest.raises(InputError, match=r"t\.arff.* line 49"):
        load_file(TEXT + row, "t.arff")


def test_comments_tabs_and_quoted_names_are_read_as_declared(load_file):
    head = """@relation r
@attribute 'start date' numeric % in days
@attribute day date "yyyyMMdd"
@attribute 'is real' {yes,no} % the class
@data
"""
    text = head + "1.5,20240101,yes % first\n2.5\t20240102\tno\n3.5,20240102,no,{1}\n"
    data = load_file(text, "t.arff", test=text, scale="none", label="is real")
    assert (data.feature_names, data.X.tolist()) == (("start date",), [[1.5], [2.5], [3.5]])
    with pytest.raises(InputError, match="line 8: row weights"):
        load_file(text.replace("{1}", "{2}"), "t.arff")
