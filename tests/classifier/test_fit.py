import csv
import json
import pickle
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import metajax as mj
from tests.helpers import assert_close, assert_identical, metajax, python

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def paint(path, colour, seed=0, **options):
    noise = np.random.default_rng(seed).integers(-25, 25, (20, 24, 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(noise + COLOURS.get(colour, colour))).save(path, **options)
    return Path(path)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """One, two and three examples."""
    monkeypatch.chdir(tmp_path)
    for count, colour in enumerate(COLOURS, 1):
        for i in range(count):
            paint(f"photos/{colour}/{i}.png", colour, i)
    return tmp_path / "photos"


def test_from_a_folder_to_a_prediction_in_a_fresh_process(photos, tiny_backbone):
    report = metajax(f"fit photos --out birds --backbone {tiny_backbone}").stdout
    assert (
        report
        == "birds: 3 classes, 6 examples\nleave-one-out accuracy 100.0% (95% interval 56.6% to 100.0%, 5 examples)\n"
    )
    queries = [paint(f"new/{colour}.jpg", colour, 9) for colour in sorted(COLOURS)]
    expected = mj.fit(photos, backbone=tiny_backbone).predict(queries)

    shutil.rmtree(photos)
    lines = python("-m", "metajax", "predict", "birds", "new", "--json", "--picture", "sheet.png").stdout.splitlines()
    for line, query, row in zip(map(json.loads, lines), queries, expected, strict=True):
        assert (line["input"], line["label"]) == (str(query), query.stem)
        assert_close(line["probabilities"], row.probabilities, 1e-3)
    assert Image.open("sheet.png").height > 300
    classifier = mj.load_classifier("birds")
    nearest = classifier.nearest(classifier.encode(queries), 1)[:, 0]
    assert [classifier.names[y] for y in classifier.examples_at_hand().y[nearest]] == sorted(COLOURS)


def test_a_file_has_no_pictures_so_another_machine_draws_a_sheet_only_if_they_are_kept(
    photos, tiny_backbone, monkeypatch
):
    metajax(f"fit photos --out plain --backbone {tiny_backbone}")
    metajax(f"fit photos --out kept --backbone {tiny_backbone} --keep-examples")
    assert Path("plain").stat().st_size < 64 * 64 * 3 < Path("kept").stat().st_size / 6
    monkeypatch.setenv("METAJAX_CACHE", "elsewhere")
    assert "--keep-examples" in metajax("predict plain photos --picture sheet.png").stderr
    assert metajax("predict kept photos --picture sheet.png").exit_code == 0
    paint("more/grey/0.png", (128, 128, 128))
    assert "4 classes, 7 examples" in metajax("fit more --add-to kept --out kept").stdout
    shutil.move("more/grey", photos)
    assert_close(mj.load_classifier("kept").head.weights, mj.fit(photos, backbone=tiny_backbone).head.weights)


def test_a_backbone_can_move_or_travel_in_the_file(photos, tiny_backbone):
    shutil.copytree(tiny_backbone, "project/backbone")
    classifier = mj.fit(photos, backbone="project/backbone")
    expected = classifier.predict(photos)
    assert pickle.loads(pickle.dumps(classifier)).predict(photos) == expected
    classifier.save("project/file"), classifier.save("whole", with_backbone=True)
    Path("project").rename("moved")
    assert mj.load_classifier("moved/file").predict(photos) == expected
    Path("moved/backbone").rename("apart")
    assert "has moved, say where to with --backbone" in metajax("predict moved/file photos").stderr
    assert mj.load_classifier("moved/file", backbone="apart").predict(photos) == expected
    shutil.rmtree("apart")
    assert mj.load_classifier("whole").predict(photos) == expected


def test_pictures_in_memory_fit_as_their_files_do(photos, tiny_backbone):
    files = sorted(photos.glob("*/*"))
    expected, names = mj.fit(photos, backbone=tiny_backbone), [file.parent.name for file in files]
    for pictures in (files, list(map(Image.open, files)), np.stack(list(map(Image.open, files)))):
        assert_identical(mj.fit(pictures, names, backbone=tiny_backbone).head.weights, expected.head.weights)


def test_neither_file_names_nor_leftovers_nor_zipping_change_a_bit(photos, tiny_backbone):
    mj.fit(photos, backbone=tiny_backbone).save("first")
    (photos / "blue/0.png").rename(photos / "blue/z.JPG")
    (photos / ".DS_Store").write_bytes(b"x")
    mj.fit(shutil.make_archive("packed", "zip", ".", "photos"), backbone=tiny_backbone).save("second")
    assert Path("first").read_bytes() == Path("second").read_bytes()


def test_a_picture_is_the_same_as_a_file_an_image_or_an_array_however_it_is_turned(photos, tiny_backbone):
    upright, exif = np.asarray(Image.open(paint("upright.png", (120, 110, 30)))), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    inputs = ["upright.png", "turned.png", Image.open("turned.png"), upright]
    x = mj.fit(photos, backbone=tiny_backbone).encode(inputs).x
    assert_identical(x, x[[0] * 4])


def test_a_test_folder_is_scored_and_copies_do_not_vouch_for_each_other(photos, tiny_backbone):
    shutil.copy(photos / "red/0.png", photos / "red/copy.png")
    shutil.move(photos, "split/train")
    paint("split/test/red/right.png", "red", 5), paint("split/test/red/wrong.png", "blue", 6)
    classifier = mj.fit("split", backbone=tiny_backbone)
    assert len(classifier.examples.y) == 7
    scores = {name: (score["accuracy"], score["examples"]) for name, score in classifier.scores.items()}
    assert scores == {"leave-one-out": (1, 5), "test": (0.5, 2)}
    assert classifier.score("split/test") == {"red": 0.5}  # the classes before it are absent


def test_none_of_these_takes_a_second_example_or_else_validation_classes(photos, tiny_backbone):
    queries = [paint("known.png", "blue", 7), paint("grey.png", (128, 128, 128))]
    for i in range(12):
        paint(f"others/{i % 3}/{i}.png", [(220, 220, 30), (30, 220, 220), (220, 30, 220)][i % 3], i)
    plain, validated = (mj.fit(photos, backbone=tiny_backbone, validation=other) for other in (None, "others"))
    assert [each.label for each in plain.predict(queries, reject=True)] == ["blue", None]
    assert plain.predict(queries) == validated.predict(queries)  # its own examples know better than other classes
    for file in photos.glob("*/[12].png"):
        file.unlink()
    with pytest.raises(mj.InputError, match="no threshold"):
        mj.fit(photos, backbone=tiny_backbone).predict(queries, reject=True)
    classifier = mj.fit(photos, backbone=tiny_backbone, validation="others")
    assert [each.label for each in classifier.predict(queries, reject=True)] == ["blue", None]
    assert None not in [each.label for each in classifier.predict(queries)]


def test_calibration_keeps_its_share_of_known_classes_and_is_what_ships():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 1, 16)) + random.normal(size=(600, 12, 16))
    threshold = mj.classifier.calibrate(mj.data.from_arrays(x[:300].reshape(-1, 16), np.arange(300).repeat(12)).all)[1]
    kept = [
        mj.classifier.familiarity(mj.Batch(z[:, :3].reshape(-1, 16), np.arange(5).repeat(3)), np.vstack(z[:, 3:]), 5)
        for z in np.split(x[300:], 60)
    ]
    assert 0.9 < np.mean(np.array(kept) >= threshold) < 0.99
    results = Path(__file__).parents[2] / "experiments/results"
    recorded = [json.loads(file.read_text())["also"] for file in sorted(results.glob("*/*calibration.json"))]
    assert recorded == [calibration._asdict() for calibration in mj.classifier.CALIBRATED.values()]


def test_names_stay_plain_text(photos, tiny_backbone):
    for old, new in {"red": "=SUM(A1)", "green": "$\\frac$\x1b[2J", "blue": "cafe\u0301"}.items():
        (photos / old).rename(photos / new)
    metajax(f"fit photos --out file --backbone {tiny_backbone}")
    rows = list(csv.reader(metajax("predict file photos --csv --picture sheet.png").stdout.splitlines()))
    assert {row[1] for row in rows[1:]} == {"'=SUM(A1)", "$\\frac$\\x1b[2J", "caf\u00e9"}
    assert "\x1b" not in metajax("predict file photos").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit photos --out photos/red/0.png", "is not a classifier, so it is kept"),
        ("fit nothing --out new", "no folder or file nothing"),
        ("fit photos/red --out new", "in no class's folder"),
        ("predict file photos --picture photos/red/0.png", "so it is kept"),
        ("predict file missing.jpg broken.jpg", "missing.jpg cannot be read.*\nbroken.jpg cannot be read"),
        ("predict file table.csv", "takes pictures"),
        ("predict photos/red/0.png photos", "not a file that metajax saved"),
    ],
)
def test_a_mistake_is_one_message_and_loses_nothing(command, message, photos, tiny_backbone):
    mj.fit(photos, backbone=tiny_backbone).save("file")
    before = (photos / "red/0.png").read_bytes()
    Path("broken.jpg").write_bytes(before[:60])
    result = metajax(command + f" --backbone {tiny_backbone}" * command.startswith("fit"))
    assert result.exit_code == 1
    assert re.search(message, result.stderr)
    assert (photos / "red/0.png").read_bytes() == before


@pytest.mark.parametrize(("side", "cause"), [(15_000, "truncated"), (30_000, "exceeds limit of 500000000")])
def test_only_more_pixels_than_any_camera_has_are_refused_unread(side, cause, photos, tiny_backbone):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    start = (photos / "red/0.png").read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header))
    (photos / "red/huge.png").write_bytes(start + b"\0\0\0\x09IDAT")
    assert re.search(f"huge.png.*{cause}", metajax(f"fit photos --out file --backbone {tiny_backbone}").stderr)


def test_a_damaged_classifier_is_refused_by_name(photos, tiny_backbone):
    mj.fit(photos, backbone=tiny_backbone).save("birds")
    whole = Path("birds").read_bytes()
    for content in (whole[:-100], whole[:-1] + bytes([whole[-1] ^ 1])):
        Path("birds").write_bytes(content)
        assert re.search("birds is.*damaged", metajax("predict birds photos").stderr)
        assert metajax(f"fit photos --out birds --backbone {tiny_backbone}").exit_code == 0
        assert Path("birds").read_bytes() == whole


def test_a_table_is_matched_by_column_names_and_class_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{k},{k + d / 10},{1e6 * (k % 2) + d}\n" for k in range(12) for d in (-1, 0, 1)]
    for name, order in {"first": rows, "second": rows[::-1]}.items():
        Path(f"{name}.csv").write_text("label,a,b\n" + "".join(order))
        mj.fit(f"{name}.csv").save(name)
    assert Path("first").read_bytes() == Path("second").read_bytes()
    classifier = mj.load_classifier("first")
    Path("plain.csv").write_text("a,b\n10.1,1\n2,0\n")
    Path("swapped.csv").write_text("b,label,a\n1,10,10.1\n0,2,2\n")
    plain, swapped = (classifier.predict(name) for name in ("plain.csv", "swapped.csv"))
    assert (
        [each.label for each in plain] == [max(p.probabilities, key=p.probabilities.get) for p in plain] == ["10", "2"]
    )
    assert [each[1:] for each in plain] == [each[1:] for each in swapped]
    assert classifier.score("swapped.csv") == {"10": 1, "2": 1}
    Path("short.csv").write_text("a,c\n1,2\n")
    with pytest.raises(mj.InputError, match="no column 'b'"):
        classifier.predict("short.csv")


def test_dark_ink_on_paper_reaches_a_run_as_its_training_had_it(tmp_path):
    settings = mj.recipes.resolve("protonet", "glyphs")
    run = mj.recipes.Trained(mj.protonet(mj.PIXELS), {"embedding": {}, "head": {}}, None, settings, 0)
    glyphs = mj.data.load("glyphs").test.first(1).x[:2]
    for i, glyph in enumerate(glyphs):
        (tmp_path / str(i)).mkdir()
        Image.fromarray(255 - glyph[..., 0]).save(tmp_path / str(i) / "drawn.png")
    assert_close(mj.fit(tmp_path, run=run).examples.x, glyphs / 255)
