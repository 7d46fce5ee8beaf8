"""Each family of pretrained transformer, against the transformers library."""

import json

import jax
import jax.numpy as jnp
import matplotlib.cbook
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from PIL import Image

import metajax as mj
from metajax.models.backbones import tokens
from tests.helpers import assert_close, assert_identical
from tests.tiny_checkpoints import WORDS, write_checkpoint

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS[4:-1], length)) for length in (1, 3, 7, 7, 20, 150, 2, 40)]
PICTURES = RANDOM.integers(0, 256, (3, 16, 16, 3), np.uint8)
SENTENCES = ["Where's my card?", "Ich hätte gern 2 Kaffee ☕, bitte!", "It rained all day, and so we stayed in. " * 9]


def mean_states(model, ids):
    """Of one text at a time, so with no padding."""
    rows = (torch.tensor(np.array(row))[None].long() for row in ids)
    return np.stack([model.base_model(row).last_hidden_state[0].mean(0).numpy() for row in rows])


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "gpt2", "llama", "llama 3"]
)
def test_a_text_model_matches_transformers_whether_its_texts_are_packed_or_padded(family, tmp_path):
    model, backbone = write_checkpoint(family, tmp_path), mj.backbones.load(tmp_path)
    padded = backbone.tokenise(TEXTS)
    expected = mean_states(model, [row[row >= 0] for row in padded])
    assert_close(backbone.embed(TEXTS), expected, rtol=0, atol=1e-4)
    assert_close(backbone.model.apply(backbone.weights, padded)[0], expected, rtol=0, atol=1e-4)
    if backbone.module.causal:
        logits, _ = backbone.language_model.apply(backbone.weights, padded[2:3, :9])
        assert_close(logits[:, :7], model(torch.tensor(padded[2:3, :7]).long()).logits.numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("family", ["vit", "dinov2", "siglip"])
def test_a_picture_model_matches_transformers_at_its_own_size_and_a_smaller(family, size, tmp_path):
    model, backbone = write_checkpoint(family, tmp_path), mj.backbones.load(tmp_path, size=size)
    pictures = PICTURES[:, :size, :size]
    x = torch.tensor((pictures.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25).float()
    if family == "siglip":
        expected = model.vision_model(x, interpolate_pos_encoding=True).pooler_output
    else:
        expected = model.base_model(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert_close(backbone.embed(pictures), expected.numpy(), rtol=0, atol=1e-4)


def test_siglips_captions_match_transformers(tmp_path):
    model, captions = write_checkpoint("siglip", tmp_path), mj.backbones.load(tmp_path).captions()
    ids = captions.preprocessing(TEXTS)
    expected = model.text_model(torch.tensor(np.where(ids < 0, 1, ids)).long()).pooler_output
    assert_close(captions.embed(TEXTS), expected.numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_real_text_models_match_transformers(name, hub):
    backbone = mj.backbones.load(name)
    theirs = {"pretrained_model_name_or_path": name, "revision": backbone.revision}
    model = transformers.AutoModel.from_pretrained(**theirs, dtype=torch.float32).requires_grad_(False)
    expected = mean_states(model, transformers.AutoTokenizer.from_pretrained(**theirs)(SENTENCES).input_ids)
    assert_close(backbone.embed(SENTENCES), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "google/siglip-base-patch16-224"])
def test_real_picture_models_match_transformers(name, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path))
    backbone, photo = mj.backbones.load(name), Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    theirs = {"pretrained_model_name_or_path": name, "revision": backbone.revision}
    model = transformers.AutoModel.from_pretrained(**theirs).requires_grad_(False)
    processor = transformers.SiglipImageProcessorPil if backbone.captions else transformers.ViTImageProcessorPil
    x = processor.from_pretrained(**theirs)(photo, return_tensors="pt").pixel_values
    expected = model.vision_model(x).pooler_output if backbone.captions else model(x).last_hidden_state[:, 0]
    assert_close(backbone.embed([photo]), expected.numpy(), rtol=0, atol=1e-4)
    if backbone.captions:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(**theirs)
        ids = tokenizer(["a photo of a Naval officer."], padding="max_length", return_tensors="pt").input_ids
        assert_close(backbone.embed_names(["Naval officer"]), model.text_model(ids).pooler_output.numpy(), atol=1e-4)


@pytest.mark.parametrize("family", ["mpnet", "llama", "siglip"])
def test_second_derivatives_match_finite_differences(family, tmp_path, float64):
    write_checkpoint(family, tmp_path)
    backbone = mj.backbones.load(tmp_path)
    x = PICTURES / 255 if family == "siglip" else backbone.tokenise(TEXTS[:3])
    weights = jax.tree.map(lambda w: jnp.asarray(w, float), backbone.weights)
    slope = jax.jit(jax.grad(lambda weights: jnp.sin(backbone.model.apply(weights, x)[0]).sum()))
    check_grads(slope, (weights,), 1, ["rev"], eps=1e-7, rtol=1e-4)


def test_a_sentence_encoders_pooling_and_length_are_obeyed_or_refused(tmp_path, caplog):
    model = write_checkpoint("bert", tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (pooling := tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "models.Transformer"}, {"type": "models.Pooling"}]))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    expected = model.bert(torch.tensor([[0, 4, 5, 6, 2]])).last_hidden_state[:, 0]
    assert_close(mj.backbones.load(tmp_path).embed(["the a of my card"]), expected.numpy(), atol=1e-4)
    assert "cut: 1 text, after the first 5 tokens" in caplog.text
    pooling.write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(mj.InputError, match="max_tokens is not supported"):
        mj.backbones.load(tmp_path)


def test_the_order_of_texts_changes_no_bit_and_a_spelled_mark_stays_text(tmp_path):
    write_checkpoint("bert", tmp_path)
    backbone = mj.backbones.load(tmp_path)
    assert_identical(backbone.embed(TEXTS[::-1] + TEXTS[:2])[: len(TEXTS)], backbone.embed(TEXTS)[::-1])
    assert WORDS.index("[SEP]") not in backbone.tokenise(["my [SEP] card"])[0, :-1]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=60), st.sampled_from([16, 64]))
def test_packing_keeps_every_token_of_every_text_once(lengths, shortest):
    x = np.where(np.arange(300) < np.array(lengths)[:, None], np.arange(300 * len(lengths)).reshape(-1, 300), -1)
    found = {}
    for size, texts in tokens.packed_rows(np.array(lengths), shortest):
        ((together,), (slots,)), (owners,) = tokens.packed(x, [texts], 1, size)
        assert not found.keys() & set(texts)
        found |= {text: together[slots == slot].tolist() for slot, text in enumerate(owners) if text >= 0}
    assert found == {text: row[row >= 0].tolist() for text, row in enumerate(x)}
