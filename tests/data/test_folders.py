"""Pictures as people really save them give the same data as clean ones, or an error that names the cause."""

import io
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import metajax as mj
from metajax.data.inputs import images, trees
from tests.helpers import assert_close, assert_identical

PICTURE = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)


def decoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return images.decode(file, "file", display=images.Display()).astype(int)


@pytest.mark.parametrize("tag", range(1, 9))
def test_every_exif_orientation_is_upright(tag):
    p = PICTURE
    stored = [
        p,
        p[:, ::-1],
        p[::-1, ::-1],
        p[::-1],
        p.swapaxes(0, 1),
        np.rot90(p),
        np.rot90(p, 2).swapaxes(0, 1),
        np.rot90(p, -1),
    ]
    exif = Image.Exif()
    exif[0x0112] = tag
    assert_identical(decoded(Image.fromarray(stored[tag - 1]), exif=exif), PICTURE)


def test_transparency_is_flattened_on_white():
    alpha = np.uint8(255 * (PICTURE[..., :1] > 128))
    assert_identical(decoded(Image.fromarray(np.dstack([PICTURE, alpha]))), np.where(alpha, PICTURE, 255))
    grey = PICTURE[..., 1:2]
    assert_identical(decoded(Image.fromarray(np.dstack([grey, alpha]))), np.where(alpha, grey, 255).repeat(3, -1))
    assert (decoded(Image.new("P", (2, 2)), transparency=0) == 255).all()


@pytest.mark.parametrize(("format", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_16_bits_are_scaled(format, order):
    ramp = np.arange(256).reshape(16, 16)
    assert_identical(decoded(Image.fromarray((257 * ramp).astype(f"{order}u2")), format), np.dstack([ramp] * 3))


def test_palette_and_cmyk():
    assert_identical(decoded(Image.fromarray(PICTURE).quantize(256)), PICTURE)
    assert_close(decoded(Image.fromarray(PICTURE).convert("CMYK"), "JPEG", quality=100), PICTURE, atol=4)


def write(root, *paths, first_shade=0):
    for shade, path in enumerate(paths, first_shade):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 7), (shade,) * 3).save(root / path, "WEBP", lossless=True)  # whatever the suffix
    return root


def test_an_untidy_folder_or_zip_equals_a_clean_one(tmp_path):
    clean = write(tmp_path / "clean", "café/a.png", "café/b.png", "dog/a.png", "dog/b.png")
    cafe = unicodedata.normalize("NFD", "café")
    leftovers = [
        ".ipynb_checkpoints/a.png",
        "__MACOSX/dog/a.png",
        "dog/._a.png",
        "dog/Thumbs.db",
        ".DS_Store",
        "desktop.ini",
        "README.md",
    ]
    untidy = write(
        tmp_path / ".hidden" / "untidy", f"{cafe}/z.JPG", f"{cafe}/2023/y.Jpeg", "dog/b.PNG", "dog/a", *leftovers
    )
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", untidy.parent)
    assert len({mj.data.load(path).all.fingerprint for path in (clean, untidy, zipped)}) == 1
    assert mj.data.load(zipped).all.names == ("café", "dog")
    write(clean, "dog/c.png", first_shade=9)
    assert mj.data.load(clean).all.counts.tolist() == [2, 3]
    assert mj.data.load(clean, per_class=1).all.counts.tolist() == [1, 1]


def test_split_folders_hold_out_classes_and_never_share_one(tmp_path):
    data = mj.data.load(write(tmp_path / "by class", "train/a/1.png", "train/b/1.png", "valid/c/1.png", "Test/d/1.png"))
    assert (data.train.names, data.val.names, data.test.names) == (("a", "b"), ("c",), ("d",))
    with pytest.raises(mj.InputError, match="'b' is in both the train and the test folder"):
        mj.data.load(write(tmp_path / "by class", "Test/b/1.png", first_shade=9))
    by_example = write(
        tmp_path / "by example", *(f"{part}/{name}/1.png" for part in ("train", "test") for name in "ab")
    )
    with pytest.warns(UserWarning, match="merged and split by class"):
        data = mj.data.load(by_example)
    assert (sorted(data.train.names + data.test.names), data.test.counts.tolist()) == (["a", "b"], [2])


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["cat/a.png", "dog/a.png", "loose.png"], "loose.png is in no class"),
        (["cat/a.png", "dog/.DS_Store"], "dog has no pictures"),
        (["train/cat/a.png", "extra/a.png"], "mixes split folders"),
        ([".DS_Store"], "no folders of pictures"),
    ],
)
def test_an_unclear_layout_is_named(tmp_path, paths, message):
    with pytest.raises(mj.InputError, match=message):
        mj.data.load(write(tmp_path, *paths))


def test_every_unreadable_picture_is_named_at_once(tmp_path):
    write(tmp_path, "cat/a.png", "cat/cut.jpg", "dog/a.png")
    (tmp_path / "cat/cut.jpg").write_bytes((tmp_path / "cat/a.png").read_bytes()[:20])
    (tmp_path / "dog/phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(mj.InputError, match=r"(?s)cut\.jpg.*phone\.heic.*JPEG or PNG"):
        mj.data.load(tmp_path)


def test_a_zip_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "LARGEST_ZIP", 10)
    with pytest.raises(mj.InputError, match="limits"):
        mj.data.load(shutil.make_archive(tmp_path / "big", "zip", write(tmp_path / "in", "cat/a.png")))
