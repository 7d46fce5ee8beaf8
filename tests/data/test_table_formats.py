"""The same values come back from every format and dialect. pandas writes the files."""

import bz2
import datetime
import gzip
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metajax as mj
from metajax.data.inputs import features, table_files, tables
from tests.helpers import assert_close, python

WRITERS = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "quoted.csv.gz": lambda frame, path: frame.to_csv(path, quoting=1, na_rep="NA"),
    "windows.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "german.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american.tsv.bz2": lambda frame, path: frame.to_csv(path, index=False, sep="\t", date_format="%m/%d/%Y"),
    "bars.csv.xz": lambda frame, path: frame.to_csv(path, index=False, sep="|", date_format="%d %b %Y"),
    "zipped.csv.zip": lambda frame, path: frame.to_csv(path, index=False),
    "sheet.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1, index=False),
    "columns.parquet": lambda frame, path: frame.set_axis(frame.index * 3).to_parquet(path),
    "frame": None,
}
ROW = st.tuples(
    st.none() | st.floats(-1e9, 1e9, allow_subnormal=False),
    st.booleans(),
    st.sampled_from([None, "red", 'a "b", c', "two\nlines; café"]),
    st.none() | st.dates(datetime.date(1950, 1, 1), datetime.date(2050, 1, 1)),
    st.text('ab ,;"\t|\n', min_size=1).map("<{}>".format),
)
SETTLING = [(0.5, True, "red", datetime.date(2024, 1, 31), "x"), (2.0, False, "blue", datetime.date(2024, 2, 1), "y")]


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=8)
@given(rows=st.lists(ROW, max_size=8))
def test_what_is_written_comes_back(tmp_path_factory, name, rows):
    number, flag, colour, day, label = zip(*(rows := [*rows, *SETTLING, *SETTLING]), strict=True)
    frame = pd.DataFrame(rows, columns=["number", "flag", "colour", "day", "label"])
    frame["day"], path = pd.to_datetime(frame["day"]), tmp_path_factory.mktemp("table") / name
    table = (WRITERS[name](frame, path) or table_files.read(path)) if WRITERS[name] else tables.from_frame(frame)
    found = features.find(table, mj.data.Columns(features=["number", "flag", "colour", "day"]), 2)
    assert [feature.kind for feature in found.features] == ["category", "date", "boolean", "number"]
    assert [None if np.isnan(i) else found.features[0].levels[int(i)] for i in found.values[:, 0]] == list(colour)
    days = [each and (each - datetime.date(1970, 1, 1)).days for each in day]
    np.testing.assert_allclose(found.values[:, 1:], np.array([days, flag, number], float).T, 1e-14)
    assert table.names("label").tolist() == list(label)


def test_numbers_as_a_spreadsheet_shows_them(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        'a,b,c,label\n"$1,200.50",12.5%,TRUE,x\n-$3.00,#N/A,FALSE,y\n$4,7%,TRUE,y\n'
    )
    found = features.find(table_files.read(path), mj.data.Columns(features="abc"), 2)
    assert_close(np.nan_to_num(found.values, nan=9), np.array([[1200.5, 0.125, 1], [-3, 9, 0], [4, 0.07, 1]]))


def test_a_workbook_of_several_sheets_asks_which(tmp_path):
    book = openpyxl.Workbook()
    book.create_sheet("Read me").append(["A note"])
    for title, value in {"data": 1.5, "old": 7.5}.items():
        sheet = book.create_sheet(title)
        for row in (["Survey"], ["a", "label"], [value, 1], ["NA", 2], [2, 2]):
            sheet.append(row)
    book.save(path := tmp_path / "t.xlsx")
    with pytest.raises(mj.InputError, match=r"sheets Read me, data, old.*--sheet"):
        mj.fit(path)
    classifier = mj.fit(path, columns=mj.data.Columns(sheet="old"))
    assert (classifier.names, np.nanmax(classifier.examples.x)) == (("1", "2"), 7.5)
    del book["old"]
    book.save(path)
    assert np.nanmin(mj.fit(path).examples.x) == 1.5


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.xz", "t.csv.zip", "t.xlsx", "t.parquet", "t.xls"])
def test_a_damaged_or_unknown_file_is_refused_by_name(name, tmp_path):
    (tmp_path / name).write_text("a,label\n1,x\n")
    with pytest.raises(mj.InputError, match=f"{name} (is damaged|cannot be read)"):
        mj.fit(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_a_small_file_that_unpacks_past_the_limit_is_refused_in_little_memory(tmp_path):
    rows = b"1,x\n" * 2**18
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(rows) * 4096)
    (tmp_path / "t.csv.bz2").write_bytes(bz2.compress(bytes(2**20)) * 4096)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        for i in range(257):
            book.writestr(f"{i}.xml", rows)
    with pyarrow.parquet.ParquetWriter(
        tmp_path / "t.parquet", (nulls := pa.table([pa.nulls(2**20)], ["a"])).schema
    ) as out:
        for _ in range(129):
            out.write_table(nulls)
    script = """
import pathlib, re, sys, pytest
from metajax.data.inputs import table_files
for path in pathlib.Path(sys.argv[1]).iterdir():
    with pytest.raises(ValueError, match="over the limit"):
        table_files.read(path)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    assert int(python("-c", script, tmp_path).stdout) * 1024 < table_files.LARGEST
