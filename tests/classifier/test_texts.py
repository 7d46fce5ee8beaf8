"""Classifiers of texts, over a tiny encoder whose embeddings are bags of words."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import metajax as mj
from metajax.apps.classifier.logistic import is_affordable, logistic
from metajax.apps.classifier.support import Support, dealt, folds_of, unit
from metajax.apps.classifier.words import Words
from tests.helpers import assert_close, assert_identical, metajax
from tests.tiny_checkpoints import write_checkpoint

TOPICS = {"card": "card money pay bank", "weather": "weather rain sun cold", "music": "music song play photo"}


def sentences(count, seed=0, noise=1):
    random = np.random.default_rng(seed)
    rows = [
        (" ".join([*random.choice(words.split(), 3), *random.choice(["the", "a", "of", "my", "is"], noise)]), name)
        for name, words in TOPICS.items()
        for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["text", "label"])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_table_a_list_and_a_folder_give_one_classifier_in_any_order(tiny_encoder):
    frame, new = sentences(8), sentences(20, 1)
    frame.to_csv("a.csv", index=False)
    for i, (text, label) in enumerate(frame.to_numpy()):
        Path("folder", label).mkdir(parents=True, exist_ok=True)
        Path("folder", label, f"{i}.txt").write_text(f"{text}\r\n", encoding="utf-8-sig")
    Path("folder/README.txt").write_text("no example")
    shutil.make_archive("packed", "zip", base_dir="folder")
    first = mj.fit("a.csv", backbone=tiny_encoder)
    assert first.report(new).accuracy["accuracy"] > 0.85
    renamed = frame.rename(columns={"text": "message", "label": "intent"})
    for other in (
        mj.fit(list(frame.text[::-1]), frame.label[::-1], backbone=tiny_encoder),
        mj.fit("folder", backbone=tiny_encoder),
        mj.fit("packed.zip", backbone=tiny_encoder),
        mj.fit(renamed, backbone=tiny_encoder, columns=mj.data.Columns(text=["message"])),
    ):
        assert_identical(other.predict(list(new.text)).probabilities, first.predict(new).probabilities)
    assert first.report("folder").accuracy == first.report(frame).accuracy
    with pytest.raises(mj.InputError, match="has no text"):
        mj.fit(["", " "], ["a", "b"])
    with pytest.raises(mj.InputError, match="--text"):
        mj.fit(renamed.rename(columns={"intent": "label"}))


def test_the_commands_fit_predict_and_score_and_the_file_holds_no_text(tiny_encoder):
    sentences(8).to_csv("a.csv", index=False)
    Path("note.txt").write_text("rain sun cold")
    assert "3 classes, 24 examples" in metajax(f"fit a.csv --out c --backbone {tiny_encoder} --with-backbone").stdout
    lines = metajax(["predict", "c", "note.txt", "--string", "=pay money bank", "--json"]).stdout.splitlines()
    assert [(each["input"], each["label"]) for each in map(json.loads, lines)] == [
        ("note.txt", "weather"),
        ("=pay money bank", "card"),
    ]
    assert "'=pay" in metajax(["predict", "c", "--string", "=pay", "--csv"]).stdout
    assert "accuracy 100.0%" in metajax("score c a.csv").stdout
    assert mj.load_classifier("c").examples is None
    assert "There is no folder or file" in metajax(["predict", "c", "my card"]).stderr


def test_a_string_is_never_read_as_a_file(tiny_encoder):
    classifier = mj.fit(sentences(3), backbone=tiny_encoder)
    sentences(2).to_csv("new.csv", index=False)
    assert [each.input for each in classifier.predict(["new.csv"])] == ["new.csv"]
    assert len(classifier.predict(Path("new.csv"))) == 6
    with pytest.raises(mj.InputError, match="names a file"):
        classifier.predict("new.csv")


def test_text_and_numbers_each_settle_what_the_other_cannot(tiny_encoder):
    def with_amounts(frame, seed):
        large = np.arange(len(frame)) % 2
        amount = 100 * large + np.random.default_rng(seed).normal(0, 10, len(frame))
        return frame.assign(amount=amount, label=[str(k) for k in 2 * pd.factorize(frame.label)[0] + large])

    frame, new = with_amounts(sentences(20), 0), with_amounts(sentences(30, 1), 1)
    mj.fit(frame, backbone=tiny_encoder, keep_examples=True).save("c")
    classifier = mj.load_classifier("c")
    assert classifier.report(new).accuracy["accuracy"] > 0.85  # either alone gives a half at most
    whole = mj.fit(pd.concat([frame, new]), backbone=tiny_encoder)
    assert_close(mj.fit(new, add_to=classifier).predict(new).probabilities, whole.predict(new).probabilities)
    with pytest.raises(mj.InputError, match="with amount beside the text"):
        classifier.predict(["rain"])


def test_descriptions_classify_alone_and_help_one_example_and_wrong_ones_are_not_used(tiny_encoder):
    frame, new = sentences(1, noise=2), sentences(40, 1)
    mj.fit(classes=TOPICS, backbone=tiny_encoder).save("c")
    assert mj.load_classifier("c").report(new).accuracy["accuracy"] > 0.9
    numbers = {"card": "007", "music": "1", "weather": "2"}
    plain = mj.fit(frame.replace({"label": numbers}), backbone=tiny_encoder).predict(new).probabilities
    described = mj.fit(frame, backbone=tiny_encoder, classes=TOPICS)
    assert described.report(new).accuracy["accuracy"] > (np.array(list(numbers))[plain.argmax(1)] == new.label).mean()
    swapped = dict(zip(TOPICS, np.roll(list(TOPICS.values()), 1), strict=True))
    assert_close(mj.fit(frame, backbone=tiny_encoder, classes=swapped).predict(new).probabilities, plain, atol=1e-4)
    with pytest.raises(mj.InputError, match="'007' says nothing"):
        mj.fit(classes=["007", "rain"], backbone=tiny_encoder)
    with pytest.raises(mj.InputError, match="'crad' is described"):
        mj.fit(frame, backbone=tiny_encoder, classes={"crad": "money"})


@given(st.integers(0, 2**32 - 1))
def test_names_that_are_unrelated_to_many_classes_are_not_telling_and_related_ones_are(seed):
    random, y = np.random.default_rng(seed), np.arange(30).repeat(3)
    centres, unrelated = random.normal(size=(2, 30, 64))
    z = centres[y] + random.normal(size=(90, 64))
    assert not Words(unit(unrelated), 20, True).are_telling(z, y)
    assert Words(unit(unrelated + centres), 20, True).are_telling(z, y)


def test_a_logistic_regression_too_large_for_newtons_step_is_scikit_learns_fitted_again():
    random, y = np.random.default_rng(0), np.arange(40).repeat(5)
    x = unit(random.normal(size=(40, 30))[y] + random.normal(size=(200, 30)))
    support = Support(x, y, folds_of(y, np.arange(200)))
    assert not is_affordable(support)
    head, rows = logistic(support, 0.1, np.ones(200)), [fold.rows[0] for fold in dealt(support, 5)[2]]
    assert_close(head.weights[0].T, LogisticRegression(C=10, tol=1e-8).fit(x, y).coef_, atol=0.02)
    without = LogisticRegression(C=10, tol=1e-8).fit(np.delete(x, rows, 0), np.delete(y, rows))
    assert_close(head.held_out[0, rows], without.decision_function(x[rows]), atol=0.15)


def test_fine_tuning_is_stored_and_its_accuracy_is_of_examples_that_it_had_not_seen(tiny_encoder, monkeypatch):
    monkeypatch.setattr("metajax.runs.backbones.contrastive.RATE", 0.01)
    monkeypatch.setattr("metajax.runs.backbones.contrastive.FEWEST_STEPS", 60)  # enough to memorise random labels
    frame = sentences(40, noise=6)
    frame["label"] = np.random.default_rng(0).permutation(frame.label)
    tuned = mj.fit(frame, backbone=tiny_encoder, fine_tune=True, keep_examples=True)
    frozen = mj.fit(frame, backbone=tiny_encoder)
    memorised = tuned.report(frame).accuracy["accuracy"]
    assert memorised > frozen.report(frame).accuracy["accuracy"] + 0.15
    assert tuned.scores["held-out"]["low"] < 1 / 3 and tuned.scores["held-out"]["high"] < memorised
    tuned.save("c")
    assert_identical(mj.load_classifier("c").predict(frame).probabilities, tuned.predict(frame).probabilities)
    with pytest.raises(mj.InputError, match="takes no more examples"):
        mj.fit(frame, add_to=tuned)


def test_pictures_are_classified_by_captions_alone_and_can_be_fine_tuned(tmp_path):
    torch, model = pytest.importorskip("torch"), write_checkpoint("siglip", tmp_path)
    pictures = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    ids = mj.backbones.load(tmp_path).captions().preprocessing(["a photo of a card.", "a photo of a cold sun."])
    x = torch.tensor((pictures.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25).float()
    expected = model(torch.tensor(np.where(ids < 0, 1, ids)).long(), x).logits_per_image.softmax(1)
    found = mj.fit(classes=["card", "cold_sun"], backbone=tmp_path).predict(pictures).probabilities
    assert_close(found, expected.numpy(), atol=1e-4)

    mj.fit(list(pictures), list("aaabbb"), backbone=tmp_path, fine_tune=True).save("c")
    tuned = mj.load_classifier("c")
    assert [each.label for each in tuned.predict(pictures)] == list("aaabbb")
    assert not np.allclose(tuned.encode(pictures).x, mj.backbones.load(tmp_path).embed(pictures), atol=1e-3)


def test_five_examples_of_each_intent_reach_the_published_level(hub, published_splits):
    folder = published_splits / "text" / "banking77"
    classifier = mj.fit(folder / "train_5.csv")
    assert classifier.report(pd.read_csv(folder / "valid.csv")[::3]).accuracy["accuracy"] > 0.78
    assert classifier.predict("Who won the football last night?", reject=True)[0].label is None
