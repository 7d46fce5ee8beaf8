"""A picture is read as a suitable viewer shows it, and a layout as its maker meant it."""

import io
import shutil
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import metajax as mj
from metajax.data.inputs import folders, images
from tests.helpers import assert_close, assert_identical, metajax

RAMP = np.tile(np.linspace(0, 1, 84), (84, 1))
SAMPLES = {
    "fractions": lambda x: x.astype("f4"),
    "kelvin": lambda x: 290 + 25 * x,
    "12 bits in 16": lambda x: (4095 * x).astype("u2"),
    "16 bits": lambda x: (65535 * x).astype("u2"),
    "signed": lambda x: (3000 * x - 1000).astype("i2"),
    "32 bits": lambda x: (4e9 * x).astype("u4"),
}


def save(path, samples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    else:
        tifffile.imwrite(path, samples, compression="lzw", **options)
    return path


def shown(content):
    return images.decode(io.BytesIO(content), "file", display=images.Display()).astype(float)


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(("kind", "suffix"), [*((kind, "tif") for kind in SAMPLES), ("12 bits in 16", "png")])
def test_deep_pictures_keep_their_contrast_on_one_scale(kind, suffix, colour, tmp_path):
    ramp = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if colour else RAMP
    for name, picture in {"bright": ramp, "dim": ramp / 4}.items():
        save(tmp_path / name / f"a.{suffix}", SAMPLES[kind](picture), photometric="rgb" if colour else "minisblack")
    expected = np.broadcast_to(255 * np.atleast_3d(ramp), (84, 84, 3))
    assert_close(mj.data.load(tmp_path).all.x.astype(float), np.stack([expected, expected / 4]), atol=1)


def test_a_classifier_keeps_the_scale_of_its_examples(tmp_path, tiny_backbone):
    for name, kelvin in {"cool": 290, "warm": 310}.items():
        save(tmp_path / "set" / name / "a.tif", kelvin + 5 * RAMP)
    mj.fit(tmp_path / "set", backbone=tiny_backbone).save(tmp_path / "file")
    classifier = mj.load_classifier(tmp_path / "file")
    for name, kelvin in {"cool": 291, "warm": 309}.items():
        assert classifier.predict(save(tmp_path / "new.tif", kelvin + 5 * RAMP))[0].label == name
    with pytest.raises(mj.InputError, match=r"new.tif.*from 20 to 25.*from 290 to 315"):
        classifier.predict(save(tmp_path / "new.tif", 20 + 5 * RAMP))


def test_what_one_scale_or_one_picture_cannot_show_is_refused(tmp_path):
    save(tmp_path / "a/fraction.tif", RAMP), save(tmp_path / "b/other.tif", 290 + RAMP)
    with pytest.raises(mj.InputError, match=r"fraction.tif has samples from 0 to 1, and .*other.tif"):
        mj.data.load(tmp_path)
    for dtype in ("u1", "f4"):
        save(tmp_path / "b/other.tif", np.zeros((5, 8, 8), dtype))
        with pytest.raises(mj.InputError, match=r"other.tif.*a stack of 5"):
            mj.data.load(tmp_path)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "HEIF"])
def test_a_colour_profile_is_converted(form):
    """Adobe RGB, by its published primaries and gamma."""
    adobe = np.array([[0.57667, 0.18556, 0.18823], [0.29734, 0.62736, 0.07529], [0.02703, 0.07069, 0.99134]])
    to_srgb = np.array([[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]])
    stored = np.array([110, 170, 80])
    expected = 255 * (1.055 * (to_srgb @ adobe @ (stored / 255) ** 2.2) ** (1 / 2.4) - 0.055)
    picture = Image.new("RGB", (16, 16), tuple(stored))
    picture.save(file := io.BytesIO(), form, icc_profile=imagecodecs.cms_profile("adobergb"))
    assert np.abs(expected - stored).max() > 20
    assert_close(shown(file.getvalue())[8, 8], expected, atol=4)


def test_heic_is_upright_and_a_mistyped_tag_or_profile_does_no_harm():
    upright = np.uint8(255 * RAMP[:32, ::2, None].repeat(3, -1))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(file := io.BytesIO(), "HEIF", exif=exif.tobytes(), quality=95)
    assert_close(shown(file.getvalue()), upright, atol=6)
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(upright)).save(file := io.BytesIO(), "PNG", exif=mistyped, icc_profile=b"damaged")
    assert_identical(shown(file.getvalue()), upright.astype(float))


def lay_out(root, files):
    for shade, (name, text) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text) if text else Image.new("RGB", (9, 9), (20 * shade, 9, 9)).save(root / name)
    return root


FLAT = dict.fromkeys(["images/a.jpg", "images/b.png", "images/c d.jpg"])
LAYOUTS = {
    "Meta-Album": {"labels.csv": "FILE_NAME,CATEGORY,SUPER_CATEGORY\na.jpg,cat,u\nb.png,cat,u\nc d.jpg,dog,v"},
    "stems": {"labels.csv": "id,breed\na,cat\nb,cat\nc d,dog"},
    "one-hot": {"images/_classes.csv": "filename, cat, dog\na.jpg, 1, 0\nb.png, 1, 0\nc d.jpg, 0, 1"},
    "another machine": {
        "t.csv": "path;Class\nC:\\me\\images\\A.JPG;cat\n/home/me/b.png;cat\nimages/c d.jpg;dog\ne.jpg;dog"
    },
    "Label Studio": {
        "export.csv": "annotation_id,choice,id,image,lead_time\n1,cat,1,/data/upload/1/0f3a9c1d-a.jpg,2.5\n"
        "2,cat,2,/data/local-files/?d=images/b.png,1.5\n3,dog,3,/data/upload/1/c%20d.jpg,3"
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_of_labels_gives_the_classes(layout, tmp_path):
    root = lay_out(tmp_path / "set", FLAT | LAYOUTS[layout] | {"info.json": "{}"})
    for path in (root, root / next(iter(LAYOUTS[layout])), shutil.make_archive(root, "zip", tmp_path, "set")):
        items = folders.listing(tmp_path / path)
        assert [(item.file.name, item.name) for item in items] == [
            ("a.jpg", "cat"),
            ("b.png", "cat"),
            ("c d.jpg", "dog"),
        ]
        assert mj.data.load(path).all.counts.tolist() == [2, 1]


def test_a_table_for_each_split_has_its_own_pictures_and_groups(tmp_path, tiny_backbone):
    files = dict.fromkeys(f"{part}/{i}.png" for part in ("train", "test") for i in range(4))
    rows = "file_name,label,patient\n0.png,cat,p\n1.png,cat,p\n2.png,dog,q\n3.png,dog,r"
    root = lay_out(tmp_path, files | {"train/metadata.csv": rows, "test/metadata.csv": rows})
    scores = mj.fit(root, backbone=tiny_backbone, columns=mj.data.Columns(group="patient")).scores
    assert {name: score["examples"] for name, score in scores.items()} == {"leave-one-out": 2, "test": 4}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"t.csv": "file,dx,site\na.jpg,u,v\nb.png,w,x"}, "Say with --label"),
        ({"t.csv": "file,label\na.jpg,cat\na.jpg,dog"}, "a.jpg both 'cat' and 'dog'"),
        ({"t.csv": "file,cat,dog\na.jpg,1,1\nb.png,0,1"}, "line 2.*several classes"),
        ({"t.csv": "file,label\na.jpg,cat", "sample.csv": "file,label\nb.png,cat"}, "Several tables"),
        ({"more/e.jpg": None, "t.csv": "file,label\na.jpg,cat\nb.png,dog"}, "one folder different classes"),
        ({"more/a.jpg": None, "x.png": None, "t.csv": "file,label\na.jpg,cat\nb.png,dog"}, "several pictures"),
    ],
)
def test_an_unclear_table_is_asked_about(files, message, tmp_path):
    with pytest.raises(mj.InputError, match=message):
        mj.data.load(lay_out(tmp_path, FLAT | files))


def test_strays_are_skipped_and_counted_and_names_do_not_steer_the_terminal(tmp_path, tiny_backbone):
    strays = {"cat/clip.MOV": "moov", "dog/\x1b[2Jnotes.docx": "PK", "LICENSE": "terms"}
    root = lay_out(tmp_path / "set", {"cat/a.png": None, "dog/b.heic": None} | strays)
    command = ["fit", str(root), "--out", str(tmp_path / "file"), "--backbone", str(tiny_backbone)]
    result = metajax(command)
    assert "2 classes, 2 examples" in result.stdout
    assert "skipped: 3 files with no picture (LICENSE, clip.MOV, \\x1b[2Jnotes.docx)" in result.stderr
    lay_out(root, {"dog/\x1b]0;title\x07.jpg": "cut"})
    assert "\\x1b]0;title\\x07.jpg cannot be read" in metajax(command).stderr
