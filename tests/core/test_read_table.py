import contextlib
import gzip

import numpy as np
import openpyxl
import pandas as pd
import polars
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popest_jax import InputError
from popest_jax.tables import limits, read_table

CLEAN = "region,date,share,seen,cases\nMünchen,2020-03-13,0.5,1,1200\nNA,2020-04-01,1.25,0,34\n"
FRAME = pd.DataFrame(
    {
        "region": ["München", "NA"],
        "date": pd.to_datetime(["2020-03-13", "2020-04-01"]),
        "share": [0.5, 1.25],
        "seen": [1, 0],
        "cases": [1200, 34],
    }
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return read


def assert_is_the_clean_table(table):
    assert list(table.text("region")) == ["München", "NA"]
    assert table.dates("date").tolist() == FRAME["date"].tolist()
    assert table.numbers("share").tolist() == [0.5, 1.25]
    assert table.indicators("seen").tolist() == [True, False]
    assert table.counts("cases").tolist() == [1200, 34]


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "title": "Cases by region, 2020\n\n" + CLEAN,
    "two-line title": '"Cases by region\nin 2020"\n' + CLEAN,
    "padded title": "Cases,,,,\nExported:,2020-05-01,,,\n,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "total": CLEAN + "Total,,,,1234\n\nSource: the ministry\n",
    "headers": CLEAN.replace("region,date", " REGION ,Date"),
    "row labels": FRAME.to_csv(),
    "german": "Region;Date;Share;Seen;Cases\nMünchen;13.03.2020;0,5;x;1.200\nNA;01.04.2020;1,25;;34\n",
    "american": 'region,date,share,seen,cases\nMünchen,3/13/20,.5,TRUE,"1,200"\nNA,4/1/20,1.25,FALSE,34\n',
    "exponents": FRAME.astype({"seen": float, "cases": float}).to_csv(index=False, float_format="%.18e"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "full width": CLEAN.translate({digit: digit + 0xFEE0 for digit in b"0123456789."}),
    "east asian dates": CLEAN.replace("2020-03-13", "2020年3月13日").replace("2020-04-01", "2020년 4월 1일"),
    "words": "region,date,share,seen,cases\nMünchen,13 March 2020,5e-1,Yes,1 200\nNA,1-Apr-20,1.25,no,34.0\n",
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_text_as_people_save_it(read, content):
    assert_is_the_clean_table(read(content))


def test_other_formats(read, tmp_path):
    assert_is_the_clean_table(read_table(FRAME))
    assert_is_the_clean_table(read_table(FRAME.set_index("date")))
    assert_is_the_clean_table(read(gzip.compress(CLEAN.encode()), "data.csv.gz"))
    FRAME.to_excel(tmp_path / "data.xlsx", index=False, startrow=2, startcol=1)
    FRAME.to_parquet(tmp_path / "data.parquet")
    FRAME.to_stata(tmp_path / "data.dta", write_index=False, version=118)
    for suffix in ("xlsx", "parquet", "dta"):
        assert_is_the_clean_table(read_table(tmp_path / f"data.{suffix}"))


def test_sas(tmp_path):
    frame = FRAME.assign(date=FRAME["date"].dt.date)
    pyreadstat.write_xport(frame, tmp_path / "data.xpt", file_format_version=5)
    pyreadstat.write_sas7bdat(frame, tmp_path / "data.sas7bdat")
    for name in ("data.xpt", "data.sas7bdat"):
        assert_is_the_clean_table(read_table(tmp_path / name))


def test_stata_labels(tmp_path):
    labels = {"seen": {0: "Absent", 1: "Registered"}, "region": {1: "North", 2: "South"}}
    pd.DataFrame({"seen": [1, 0], "region": [1, 2]}).to_stata(tmp_path / "data.dta", value_labels=labels)
    table = read_table(tmp_path / "data.dta")
    assert table.indicators("seen").tolist() == [True, False]
    assert list(table.text("region")) == ["North", "South"]


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    page = book.create_sheet("birds")
    page.append(["ch", "weight"])
    page.append([11, 1.234])
    page["A2"].number_format = "0000"
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="--sheet"):
        read_table(tmp_path / "book.xlsx")
    table = read_table(tmp_path / "book.xlsx", sheet="birds")
    assert (list(table.text("ch")), table.numbers("weight").tolist()) == (["0011"], [1.234])


def test_text_stays_text(read):
    table = read("id,ch\n012,0011\n12,0100\n")
    assert list(table.text("id")) == ["012", "12"] and list(table.text("ch")) == ["0011", "0100"]
    long = read("id,ch\n" + "012,0011\n" * 600_000)
    assert list(long.text("id").categories) == ["012"]


@pytest.mark.parametrize(
    "content",
    ["onset\n0.5\n1.25\n", "onset\n0,5\n1,25\n", "Measles\n\nonset\n0.5\n1.25\n", "onset\n\n.5\n1.25"],
)
def test_one_column(read, content):
    assert read(content).numbers("onset").tolist() == [0.5, 1.25]


def test_one_column_of_dates_in_words(read):
    table = read("date of onset\n21 Nov 1861\n23 Nov 1861\n")
    assert table.dates("date_of_onset").astype("datetime64[D]").astype(str).tolist() == [
        "1861-11-21",
        "1861-11-23",
    ]


def test_a_sparse_first_row_is_not_a_title(read):
    table = read("A;B;C\nx;;\n;x;\nx;x;x\n")
    assert table.indicators("A").tolist() == [True, False, True]


def test_ambiguous_dates_need_the_option(read):
    content = "date,cases\n03/04/2020,1\n04/04/2020,2\n"
    with pytest.raises(InputError, match=r"row 2.*--date-order to dmy or mdy"):
        read(content).dates("date")
    assert read(content, date_order="mdy").dates("date")[0] == np.datetime64("2020-03-04")
    assert read(content + "13/04/2020,3\n").dates("date")[0] == np.datetime64("2020-04-03")


def test_ambiguous_numbers_need_the_option(read):
    content = "day;cases\n1;1.000\n2;2.000\n"
    with pytest.raises(InputError, match="--decimal"):
        read(content).counts("cases")
    assert read(content, decimal=",").counts("cases").tolist() == [1000, 2000]
    assert read("day;cases\n1;1.234\n2;56\n").counts("cases").tolist() == [1234, 56]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,n\n", "no rows"),
        ("a,a,n\n1,0,2\n", "more than one column named 'a'"),
        ("a,m\n1,2\n", "Unknown column 'n'"),
        ("a,n\n1,2\n\n0,two\n", r"not a number in row 4 \('two'\)"),
        ("a,n\n1,2.5\n", "not a whole number"),
        ("a,n\n1,-2\n", "negative"),
        ("a,n\n1,2\n0,3\n,4\n", "neither yes nor no in row 4"),
        ("a,n\n1,2\n1,2\n0,1,200\n1,3\n", "row 4"),
        ("a,n\n" + "1,2\n" * 500 + "0,1,200\n", "502"),
        ("a,n\n1,1,200\n1,2\n0,2\n", "row 2"),
        ('a,n\n1,"2\n0,3\n', "quotation mark"),
        (b"\0\1\2", "not text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        table = read(content)
        table.counts("n"), table.indicators("a")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.dta", "a.sas7bdat", "a.csv.gz", "a.xls"])
def test_damaged_files(read, name):
    with pytest.raises(InputError, match=name):
        read(CLEAN, name)


def test_size_limit_holds_for_archives_too(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    for content, name in [(b"1,2\n" * 500, "a.csv"), (gzip.compress(b"1,2\n" * 500), "a.csv.gz")]:
        with pytest.raises(InputError, match="limit"):
            read(content, name)


@pytest.mark.parametrize("slip", ["north", "North.", "\uff2eorth"])
def test_a_misspelt_group_is_not_a_group_of_its_own(read, slip):
    with pytest.raises(InputError, match="look like one category"):
        read(f"region,n\nNorth,1\nSouth,2\n{slip},3\n").group_rows(["region"])


def test_groups_keep_their_order(read):
    groups = read("site,sex,n\nb,f,1\nNA,m,2\nb,f,3\n").group_rows(["Site", "sex"])
    assert {name: rows.tolist() for name, rows in groups.items()} == {"b/f": [0, 2], "NA/m": [1]}
    assert list(groups) == ["b/f", "NA/m"]


PIECES = st.sampled_from(
    [*',;\t"\n\n\r -/.:#', "a", "n", "1", "0", "1,234", "1e999", "2020-01-02", "Total", "é"]
)


@given(st.one_of(st.binary(max_size=60), st.lists(PIECES, max_size=40).map("".join).map(str.encode)))
def test_any_file_gives_a_table_or_our_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        table = read_table(path)
        for column in table.columns:
            assert table.kind(column) in ("indicator", "number", "date", "text")
            for parse in (table.text, table.counts, table.numbers, table.dates, table.indicators):
                with contextlib.suppress(InputError):
                    assert len(parse(column)) == len(table)


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=8), st.sampled_from([",", ".", " ", "'"]))
def test_grouped_counts_are_right_or_refused(tmp_path_factory, counts, mark):
    path = tmp_path_factory.getbasetemp() / "counts.csv"
    path.write_text("a;n\n" + "".join(f"1;{count:_}\n".replace("_", mark) for count in counts))
    try:
        assert read_table(path).counts("n").tolist() == counts
    except InputError as error:
        assert "--decimal" in str(error)


def test_decoding_never_merges_names(read):
    content = "pref,n\n東京,1\n山口,2\n富山,3\n愛媛,4\n滋賀,5\n青森,6\n"
    with pytest.raises(InputError, match="--encoding"):
        read(content.encode("shift_jis"))
    assert read(content.encode("shift_jis"), encoding="SJIS").frame.equals(read(content).frame)
    for encoding in ("utf-8", "klingon"):
        with pytest.raises(InputError, match="--encoding"):
            read(content.encode("shift_jis"), encoding=encoding)


@pytest.mark.parametrize("cell", ["b", '"over\ntwo, lines"'])
def test_blocks_of_a_large_file_join_up(read, monkeypatch, cell):
    content = "id,name,A\n" + "".join(
        f"{row:03},{cell},{row % 2}\n" + "\n" * (row == 7) for row in range(300)
    )
    whole = read(content).frame.astype(str)
    monkeypatch.setattr("popest_jax.tables.text._BLOCK_BYTES", 100)
    assert read(content).frame.astype(str).equals(whole)
    monkeypatch.setattr("popest_jax.tables.text._BLOCK_BYTES", len(content) - 1)
    with pytest.raises(InputError, match="line 303"):
        read(content + "1,b,1,1\n")


@pytest.mark.parametrize("rows", ['1,"Al,0\n2,b,1\n3,"Doc,1\n', '1,",0\n2,",1\n3,c,1\n'])
def test_stray_quotes_swallow_no_rows(read, rows):
    with pytest.raises(InputError, match="quotation mark in row 2"):
        read("id,name,A\n" + rows)
    assert len(read('id,name,A\n1,"Leeds, York,\nand Hull",0\n2,b,1\n')) == 2


@pytest.mark.parametrize(
    ("content", "columns", "rows"),
    [
        ("id,A\n#1,1\n#2,0\n#3,1\n", ("id", "A"), 3),
        ("id,A\n1,1\n2,0\n*3,1\n# exported, by me\n", ("id", "A"), 3),
        ("A,n,\n1,5,checked\n0,4,revised\n", ("A", "n", "column 3"), 2),
        ("Date:,Cases:\n2020-03-01,3\n2020-03-02,8\n", ("Date", "Cases"), 2),
        ("Region:,North\ndate,cases\n2020-03-01,3\n2020-03-02,8\n", ("date", "cases"), 2),
        (",cases\n2020-03-01,3\n2020-03-02,8\n", ("date", "cases"), 2),
        ("100\n010\n110\n", ("column 1",), 3),
        ("0A0B 5 F\nAB00 3 F\n00BB 1 M\n", ("column 1", "column 2", "column 3"), 3),
        ("2020-03-01,3\n2020-03-02,8\n", ("column 1", "column 2"), 2),
        ("1,2,3\n1,0,1\n0,1,1\n", ("1", "2", "3"), 2),
        ("2010,2011\n1,0\n0,1\n", ("2010", "2011"), 2),
        ("3/1/20,3/2/20\n5,7\n", ("3/1/20", "3/2/20"), 1),
    ],
)
def test_every_row_and_column_of_data_is_kept(read, content, columns, rows):
    table = read(content)
    assert (table.columns, len(table)) == (columns, rows)


def test_a_last_row_named_total_must_add_up(read):
    assert len(read("firm,n\nShell,3\nBP,4\nTotal,7\n")) == 2
    with pytest.raises(InputError, match="not the sum"):
        read("firm,n\nShell,3\nBP,4\nTotal,2\n")


def test_suppressed_counts(read):
    low, high = read("day,n\n1,<5\n2,7\n3,1-4\n4,\n5,<= 9\n").count_ranges("n")
    np.testing.assert_array_equal([low, high], [[0, 7, 1, np.nan, 0], [4, 7, 4, np.nan, 9]])


def test_mark_and_esurge_files(read):
    table = read("/* two\ngroups */\n/* a7 */ 0110 1 0 2.5;\n/* b2 */ 0011 0 -1 3.5 ;\n", "birds.inp")
    assert table.frame.loc[4].tolist() == ["0011", "0", "-1", "3.5", "b2"]
    with pytest.raises(InputError, match="line 2"):
        read("0110 1 0;\n0011 1;\n", "birds.inp")
    assert read("H:A H: H: S:\n/* sites */\n0 1 2 15\n", "birds.txt").columns == ("H:A", "H:2", "H:3", "S:")


def workbook(path, rows, merge=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if merge:
        book.active.merge_cells(merge)
    book.save(path / "book.xlsx")
    return path / "book.xlsx"


def test_the_decimal_option_leaves_a_workbooks_numbers_alone(tmp_path):
    path = workbook(tmp_path, [["x", "y"], [1.234, 1], ["0,5", 2]])
    assert read_table(path, decimal=",").numbers("x").tolist() == [1.234, 0.5]


def test_merged_cells_and_formulas_without_values(tmp_path):
    rows = [["site", "n"], ["north", 5], [None, 6], ["south", 7]]
    assert list(read_table(workbook(tmp_path, rows, "A2:A3")).text("site")) == ["north", "north", "south"]
    with pytest.raises(InputError, match="merged cells B2:B3"):
        read_table(workbook(tmp_path, rows, "B2:B3"))
    path = workbook(tmp_path, [["id", "died"], [1, "=0"], [2, "=1"]])
    with pytest.raises(InputError, match="'died' has a formula with no stored value in B2"):
        read_table(path)
    assert read_table(path, unused="died").columns == ("id",)


def test_frames_of_polars_and_arrow(tmp_path):
    frame = polars.from_pandas(FRAME).cast({"date": polars.Date, "region": polars.Categorical})
    assert_is_the_clean_table(read_table(frame))
    assert_is_the_clean_table(read_table(frame.to_pandas(use_pyarrow_extension_array=True)))
    frame.cast({"share": polars.Decimal(5, 3)}).write_parquet(tmp_path / "data.parquet")
    assert_is_the_clean_table(read_table(tmp_path / "data.parquet", decimal=","))


def test_parquet_folders_indexes_and_lists(tmp_path):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None]), "town": ["0180", "1280"], "tags": [["a"], []]})
    frame.to_parquet(tmp_path / "folder", partition_cols=["town"], index=False)
    (tmp_path / "folder" / "_SUCCESS").touch()
    table = read_table(tmp_path / "folder")
    assert (list(table.text("town")), table.text("id")[0]) == (["0180", "1280"], str(2**60 + 1))
    pd.DataFrame({"n": [5, 6]}, pd.RangeIndex(1, 3, name="day")).to_parquet(tmp_path / "days.parquet")
    assert read_table(tmp_path / "days.parquet").numbers("day").tolist() == [1, 2]


def test_periods_and_partial_labels(tmp_path):
    dates = pd.to_datetime(["2014-03-01", "2014-12-29"])
    frame = pd.DataFrame(dict.fromkeys(("tw", "tm", "tq", "ty"), dates) | {"n": [0, 7], "town": [1, 2]})
    labels = {"n": {0: "None"}, "town": {1: "Newport", 2: "Newport"}}
    units = {name: name for name in frame.columns[:4]}
    frame.to_stata(tmp_path / "data.dta", convert_dates=units, value_labels=labels, write_index=False)
    table = read_table(tmp_path / "data.dta")
    assert [table.text(name)[0] for name in table.columns] == [
        *("2014-03-04", "2014-03", "2014-Q1", "2014", "0", "Newport (1)")
    ]
    assert list(read_table(pd.DataFrame({"n": [1, 2]}, dates.to_period("M"))).text("date")) == [
        "2014-03",
        "2014-12",
    ]


def test_too_little_memory_gets_a_message(read, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(gzip.GzipFile, "read", exhausted)
    with pytest.raises(InputError, match="too little memory"):
        read(gzip.compress(CLEAN.encode()), "data.csv.gz")


def test_an_empty_cell_among_nullable_integers_is_named():
    table = read_table(pd.DataFrame({"a": pd.array([1, None, 0], "Int64"), "b": [1, 1, 1]}))
    with pytest.raises(InputError, match="neither yes nor no in row 2"):
        table.indicators("a")
