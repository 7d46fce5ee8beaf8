"""Tables as people really save them give the same data as clean ones, or an error that names the cause."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import metajax as mj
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
    classes = load("a,label\n" + "".join(f"{i}.5,{name}\n" for i, name in enumerate([*names, "cafe\u0301"])))
    assert dict(zip(classes.names, classes.counts, strict=True)) == {**dict.fromkeys(names, 1), "caf\u00e9": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.25", "2.2S"), "line 3, column 'b' is '2.2S', not a number"),
        ("a,label\n1 kg,x\n2 kg,y\n", "line 2, column 'a' is '1 kg', not a number"),
        ("a,label\n2024-01-31,x\n1 Feb 2024,y\n", "dates in more than one form"),
        ("a,label\n1,x\n1,y\n", "no column of features.*'a' never varies"),
        (CLEAN.replace("2.25", "1e999"), "line 3, column 'b' is too large"),
        ('a,label\n"1,234",x\n', "line 2, column 'a'.*thousands"),
        (CLEAN.replace("2.25", '"2,25"'), "line 3, column 'b'.*thousands"),
        ("a,label\n1,cat\n2,Cat.\n", "line 3, column 'label' is 'Cat.'.* 'cat'"),
        ("a;label\n1.234;x\n12;y\n", "line 2, column 'a'.*thousands"),
        (CLEAN.replace("2.25", "2,25"), "line 3 has 4 cells"),
        (CLEAN.replace("b,", "a,"), "two columns named 'a'"),
        (CLEAN.replace("b,", "y,"), "Say which is the label"),
        (CLEAN.partition("\n")[2], "first line .* numbers"),
        (CLEAN.replace("y", '"y'), "quote"),
        (CLEAN.replace(",x", ',"x'), "line 2.*quote"),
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


def test_all_the_problems_of_a_file_come_in_one_message(load):
    rows = [f"{i}.5,0{i % 9 + 1}/02/2024,{i * 7 % 12}.25,{'cat' if i else 'Cat'}" for i in range(12)]
    rows[3], rows[7] = rows[3].replace("3.5", "3.x"), "1,2"
    with pytest.raises(mj.InputError) as raised:
        load("a,day,b,label\n" + "\n".join(rows).replace("11.25", "1e999"))
    for problem in ("line 9 has 2 cells", "'Cat'", "line 5, column 'a' is '3.x'", "day or the month", "too large"):
        assert problem in str(raised.value)


@pytest.mark.parametrize("name", ["rownames", "PassengerId", "sample_id", "n"])
def test_a_running_number_is_no_feature_whatever_its_name_and_order(name, load, caplog):
    noise = np.random.default_rng(0).normal(size=12)
    rows = [f"{i + 101},{noise[i]},{'xy'[i // 6]}\n" for i in np.argsort(noise)]
    text = f"{name},a,label\n" + "".join(rows)
    assert sorted(load(text).x[:, 0]) == sorted(noise) and load(text).x.shape[1] == 1
    assert f"left out: '{name}', which numbers the rows" in caplog.text
    assert load(text, numbers=[name]).x.shape[1] == 2


def test_numbers_in_order_with_gaps_are_asked_about_unless_they_are_called_an_id(load):
    rows = "".join(f"{i * i},{i % 3}.5,{'xy'[i // 5]}\n" for i in range(10))
    with pytest.raises(mj.InputError, match=r"'case' has whole numbers in order.*--ignore.*--numbers"):
        load("case,a,label\n" + rows)
    assert load("caseId,a,label\n" + rows).x.shape[1] == 1


@pytest.mark.parametrize(
    ("header", "cells", "label"),
    [
        ("x,y,cluster", lambda i: f"{i * 7 % 5},{i % 4},{i % 2}", "cluster"),
        ("rooms,target", lambda i: f"{i % 4},{1000 + i * 37 % 61}", "target"),
        ("sex,age,survived", lambda i: f"{'mf'[i % 2]},{i * 7 % 31}.5,{i % 3 // 2}", "survived"),
    ],
)
def test_a_label_that_is_a_guess_is_asked_for(header, cells, label, load):
    text = "\n".join([header, *map(cells, range(60))])
    with pytest.raises(mj.InputError, match="--label"):
        load(text)
    column = [row.split(",")[header.split(",").index(label)] for row in text.splitlines()[1:]]
    assert set(load(text, label=label).names) == set(column)


def test_only_the_columns_that_are_read_settle_the_decimal_mark(load):
    with pytest.raises(mj.InputError, match=r"column 'weight' is '1.250'.*thousands"):
        load("id;weight;label\n1.1;1.250;x\n1.2;980;y\n")
    assert load("id;weight;size;label\n1.1;1.250;2,5;x\n1.2;980;3;y\n").x.tolist() == [[2.5, 1250], [3, 980]]


def test_a_blank_is_the_mean_with_a_flag_and_is_counted_aloud(tmp_path, caplog):
    (path := tmp_path / "t.csv").write_text("a,kind,label\n10,u,x\n,u,x\n30,v,y\nNA,,y\n5,v,\n")
    with caplog.at_level("INFO", "metajax"):
        reader = mj.fit(path).reader
    expected = [[10, 1, 0, 0, 0], [20, 1, 0, 1, 0], [30, 0, 1, 0, 0], [20, 0, 0, 1, 1], [5, 0, 1, 0, 0]]
    assert caplog.messages == [
        "left out: 1 row with no label",
        "label: label",
        "numbers: a",
        "categories: kind",
        "missing: 3 cells (a 2, kind 1)",
    ]
    assert reader.columns.unscaled(reader.encode(path).x).tolist() == expected


def test_train_reads_the_same_tables_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, kind = np.random.default_rng(0), np.arange(240) // 8
    frame = pd.DataFrame({"n": range(240), "a": kind // 3 + random.normal(0, 0.02, 240), "species": kind})
    frame = frame.assign(colour=np.array(["red", "green", "blue"])[kind % 3], b=np.where(kind % 2, np.nan, 1.5))
    frame.to_parquet("t.parquet")
    small = "--steps 50 --set width=16 --set validation_episodes=9"
    said = metajax(f"train --method protonet --data t.parquet --label species --out run {small}").stderr
    for line in ("label: species", "numbers: a, b", "categories: colour", "left out: 'n'", "missing: 120 cells"):
        assert said.count(line) == 1
    assert json.loads(metajax("eval run --episodes 50 --json").stdout)["accuracy"] > 0.9
    mj.fit(frame[:16].drop(columns="n"), run="run").save("file")
    assert [each.label for each in mj.load_classifier("file").predict(frame[4:12:4])] == ["0", "1"]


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
