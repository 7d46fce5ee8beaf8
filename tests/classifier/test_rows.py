"""A classifier of a table's rows, from a file, a DataFrame or an array."""

import csv
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import metajax as mj
from tests.helpers import assert_close, assert_identical, metajax, python


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, kind = np.random.default_rng(0), np.arange(30) % 3
    frame = pd.DataFrame({"width": 10.0 * kind, "n": range(30), "height": -10.0 * kind, "day": 20_240_101})
    frame[["width", "height"]] += random.normal(size=(30, 2))
    frame = frame.assign(bark=random.choice(["rough", "smooth"], 30), label=np.array(["ash", "elm", "oak"])[kind])
    frame.to_csv("trees.csv", index=False)
    return frame


def test_a_frame_is_read_by_name_and_an_array_in_the_order_fitted(frame):
    classifier = mj.fit("trees.csv")
    expected, rows = classifier.predict("trees.csv"), frame.drop(columns="label")
    assert [each.label for each in expected] == list(frame.label)
    for same in (frame, frame[sorted(frame)], rows.to_numpy(), rows[["width", "height", "bark"]].to_numpy().tolist()):
        assert_identical(classifier.predict(same).probabilities, expected.probabilities)
    for other in (mj.fit(frame), mj.fit(rows, frame.label), mj.fit(frame.astype({"bark": "category"})[::-1])):
        assert_identical(other.predict(frame).probabilities, expected.probabilities)
    numbers = frame[["width", "height"]]
    for fitted, asked in ((numbers, numbers.to_numpy()), (numbers.to_numpy(), numbers.to_numpy().tolist())):
        assert [each.label for each in mj.fit(fitted, frame.label).predict(asked)] == list(frame.label)
    assert mj.fit(pd.get_dummies(rows), frame.label).report(pd.get_dummies(rows, dtype=int), frame.label).right.all()


def test_a_column_that_never_varied_changes_nothing(frame):
    later, columns = frame.assign(day=20_991_231), ["width", "day"]
    assert mj.fit(frame).predict(later) == mj.fit(frame).predict(frame)
    classifier = mj.fit(frame[columns].to_numpy(), frame.label)
    assert classifier.predict(later[columns].to_numpy()) == classifier.predict(frame[columns].to_numpy())


def test_an_unknown_category_favours_no_class_and_is_counted(caplog):
    classifier = mj.fit(pd.DataFrame({"bark": ["rough", "smooth"] * 5}), ["oak", "ash"] * 5)
    answers = classifier.predict(pd.DataFrame({"bark": ["Rough ", "peeling"]})).probabilities
    assert answers[0, 1] > 0.8
    assert_close(answers[1], np.array([0.5, 0.5]))
    assert "unknown category: 1 cell (bark 1)" in caplog.text


def test_a_file_or_a_pickle_has_the_examples_only_on_request(frame):
    def has_examples(content):
        return any(np.array(frame.width[0], dtype).tobytes() in content for dtype in ("f4", "f8"))

    for keep in (False, True):
        (classifier := mj.fit(frame, keep_examples=keep)).save("file")
        expected, pickled = classifier.predict(frame, reject=True, coverage=0.9), pickle.dumps(classifier)
        assert has_examples(Path("file").read_bytes()) == has_examples(pickled) == keep
        for again in (mj.load_classifier("file"), pickle.loads(pickled)):
            assert (again.examples is not None) == keep
            assert again.predict(frame, reject=True, coverage=0.9) == expected


def test_adding_examples_and_classes_equals_fitting_them_all(frame):
    frame.loc[frame.label == "oak", "bark"] = "ridged"
    frame = frame.drop(columns="n")
    frame[frame.label != "oak"].to_csv("first.csv", index=False)
    frame[frame.label == "oak"].to_csv("more.csv", index=False)
    metajax("fit first.csv --out file")
    assert "--keep-examples" in metajax("fit more.csv --add-to file --out file").stderr
    metajax("fit first.csv --out file --keep-examples")
    assert "3 classes, 30 examples" in metajax("fit more.csv --add-to file --out file").stdout
    assert_close(mj.load_classifier("file").predict(frame).probabilities, mj.fit(frame).predict(frame).probabilities)


def test_predict_prints_familiarity_and_sets_in_every_form(frame):
    assert "left out: 'day', which never varies" in metajax("fit trees.csv --out file").stderr
    Path("new.csv").write_text("bark,height,width\nrough,-10,10\nrough,90,90\n")
    command = "predict file new.csv --reject-rate 0.1 --coverage 0.9"
    known, odd = map(json.loads, metajax(f"{command} --json").stdout.splitlines())
    assert (known["label"], known["candidates"], odd["label"], odd["candidates"]) == ("elm", ["elm"], None, [])
    assert known["familiarity"] > odd["familiarity"]
    row, _ = csv.DictReader(metajax(f"{command} --csv").stdout.splitlines())
    assert (row["input"], float(row["familiarity"]), row["candidates"]) == ("new.csv:2", known["familiarity"], "elm")
    assert [line.split("\t")[-1] for line in metajax(command).stdout.splitlines()] == ["{elm}", "(none of these)"]


def test_score_finds_a_mislabelled_row_and_pairs_two_classifiers(frame):
    metajax("fit trees.csv --out good")
    mj.fit(frame.assign(label=frame.label.replace({"ash": "elm", "elm": "ash"}))).save("bad")
    frame.loc[4, "label"] = "oak"
    frame.to_excel("test.xlsx", index=False)
    lines = metajax("score good bad test.xlsx --picture matrix.png").stdout.splitlines()
    assert lines[:2] == [
        "accuracy 96.7% (95% interval 83.3% to 99.4%, 30 examples)",
        "always the commonest class 36.7%",
    ]
    assert "| oak | 0 | 1 | 10 |" in lines
    assert any(line.startswith("test.xlsx:6 is labelled oak, but looks") for line in lines)
    assert lines[-1].startswith("good minus bad: +63.3 ± ")
    assert Image.open("matrix.png").width > 300


@pytest.mark.parametrize(("name", "label", "least"), [("penguins", "species", 0.98), ("titanic", "survived", 0.77)])
def test_published_tables_fit_as_they_are(name, label, least, published_splits, tmp_path):
    file = published_splits / "tables" / f"{name}.csv"
    classifier = mj.fit(file, columns=mj.data.Columns(label))
    assert classifier.scores["leave-one-out"]["accuracy"] > least
    assert_close(classifier.predict(pd.read_csv(file)).probabilities, classifier.predict(file).probabilities)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_many_classes_are_predicted_a_block_at_a_time(tmp_path):
    random = np.random.default_rng(0)
    mj.fit(pd.DataFrame(random.normal(size=(1_000, 2)), columns=["a", "b"]), np.arange(1_000)).save(tmp_path / "file")
    pd.DataFrame(random.normal(size=(30_000, 2)), columns=["a", "b"]).to_csv(tmp_path / "t.csv")
    script = """
import pathlib, re, sys
from metajax.apps.cli import main
main(["predict", *sys.argv[1:]], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    *lines, kilobytes = python("-c", script, tmp_path / "file", tmp_path / "t.csv").stdout.splitlines()
    assert (len(lines), int(kilobytes) < 600_000) == (30_000, True)
