"""Tables as people really save them give the same data as clean ones, or an error that names the cause."""

import csv
import io
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.data.inputs import tables
from tests.helpers import KEY, assert_close, assert_identical, metajax

CLEAN = "b,a,label\n1.5,-2,x\n2.25,1e3,y\n0.125,4,x\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **columns):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return mj.data.load(tmp_path / "t.csv", columns=mj.data.Columns(**columns)).all

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("1e3", '"1,000"').replace("-", "\u2212"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1e3", "1.000,0"),
        CLEAN.replace(",", " , "),
        "Survey of 2026,,\n\n" + CLEAN + ",,\n\n",
        "Survey\n" + CLEAN.replace("\n", ",,\n"),
        '"Label","a","b"\n"x","4","0,125"\n"y","1000","2,25"\n"x","-2","1,5"',
        ",species,a,b\n0,x,4,.125\n1,y,1000,2.25\n2,x,-2,+1.5\n",
    ],
)
def test_spreadsheet_exports_equal_the_plain_file(text, load):
    classes = load(text)
    assert classes.names == ("x", "y")
    assert_identical(classes.x, np.array([[4, 0.125], [-2, 1.5], [1000, 2.25]]))


def test_labels_stay_as_written(load):
    names = ["NA", "None", "nan", "007", "7", "caf\u00e9"]
    classes = load("a,label\n" + "".join(f"1,{name}\n" for name in [*names, "cafe\u0301"]))
    assert dict(zip(classes.names, classes.counts, strict=True)) == {**dict.fromkeys(names, 1), "caf\u00e9": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.25", ""), "line 3, column 'b' is blank"),
        (CLEAN.replace("y", " "), "line 3, column 'label' is blank"),
        (CLEAN.replace("2.25", "NaN"), "line 3, column 'b' is 'NaN'"),
        (CLEAN.replace("2.25", "1e999"), "line 3, column 'b' is too large"),
        ('a,label\n"1,234",x\n', "line 2, column 'a'.*thousands"),
        (CLEAN.replace("2.25", '"2,25"'), "line 3, column 'b'.*thousands"),
        ("a,label\n1,cat\n2,Cat.\n", "line 3, column 'label' is 'Cat.'.* 'cat'"),
        ("a;label\n1.234;x\n12;y\n", "line 2, column 'a'.*thousands"),
        (CLEAN.replace("2.25", "2,25"), "line 3 has 4 cells"),
        (CLEAN.replace("b,", "a,"), "two columns named 'a'"),
        (CLEAN.replace("b,", "y,"), "Say which is the label"),
        (CLEAN.partition("\n")[2], "Line 1 .* numbers"),
        (CLEAN.replace("y", '"y'), "quote"),
        ("a,b\n1,2\n", "no column named label"),
        ("a,target\n" + "".join(f"{i},{i / 7}\n" for i in range(20)), "looks like a measurement"),
        ("a,label\n", "rows below it"),
        (CLEAN.replace("x", "é").encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_or_missing_is_named(text, message, load):
    with pytest.raises(mj.InputError, match=message):
        load(text)


def test_a_huge_file_is_refused_unread(load, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST", 10)
    with pytest.raises(mj.InputError, match="over the limit"):
        load(CLEAN)


@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), st.text('ab ,;"\t|', min_size=1).map("<{}>".format)), min_size=1),
    st.sampled_from(tables.DELIMITERS.replace(";", "")),
)
def test_what_a_csv_library_writes_comes_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("a", "label"), *rows])
    (path := tmp_path_factory.mktemp("table") / "t.csv").write_bytes(text.getvalue().encode())
    table = tables.read(path)
    assert list(zip(table.numbers(["a"])[:, 0], table.text("label"), strict=True)) == rows


def test_a_group_is_never_on_both_sides(load):
    rows = [f"{patient},{label},p{patient}\n" for label in "xyz" for patient in range(4) for _ in range(3)]
    tasks = mj.data.episodes(load("a,label,patient\n" + "".join(rows), group="patient"), 3, 2, 2)
    support, query, _ = jax.device_get(jax.vmap(tasks.sample)(jax.random.split(KEY, 50)))
    for i in range(50):
        assert query.mask[i].any()
        assert not {*support.x[i][support.mask[i], 0]} & {*query.x[i][query.mask[i], 0]}


def test_a_table_of_tasks_trains_a_regression_that_predicts_in_the_targets_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    rows = [
        f"town{town},{area:.1f},{base + 2_000 * area:.0f}\n"
        for town, base in enumerate(random.uniform(1e5, 5e5, 40))
        for area in random.uniform(30, 200, 12)
    ]
    (tmp_path / "homes.csv").write_text("town,area,price\n" + "".join(rows))
    small = "--set inner_rate=0.05 --set inner_steps=3 --set test_steps=3 --set width=16 --set tasks_per_step=8"
    metajax(f"train --method maml --data homes.csv --task town --label price --steps 500 --out run {small}")
    assert 1e3**2 < json.loads(metajax("eval run --episodes 50 --json").stdout)["mse"] < 3e4**2
    (tmp_path / "new.csv").write_text("price,area\n" + "".join(f"{2e5 + 2_000 * a},{a}\n" for a in (50, 80, 120, 170)))
    (tmp_path / "ask.csv").write_text("area\n100\n")
    metajax("fit new.csv --run run --out model")
    assert_close(json.loads(metajax("predict model ask.csv --json").stdout)["value"], 4e5, rtol=0.1)


def test_a_table_of_classes_trains_whatever_its_units(tmp_path):
    random = np.random.default_rng(0)
    x = (random.normal(size=(30, 1, 2)) + 0.05 * random.normal(size=(30, 6, 2))) * [1e-4, 1e6] + [0, 1e9]
    rows = (f"{a},{b},c{i}\n" for i, examples in enumerate(x) for a, b in examples)
    (tmp_path / "t.csv").write_text("a,b,class\n" + "".join(rows))
    mj.recipes.train(tmp_path / "run", "protonet", str(tmp_path / "t.csv"), steps=50, width=16, validation_episodes=9)
    assert mj.recipes.open_run(tmp_path / "run").evaluate(50).mean > 0.9
