"""A language model as a learner, against transformers on the prompt written out."""

import jax
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, assert_identical
from tests.tiny_checkpoints import WORDS, write_checkpoint

torch = pytest.importorskip("torch")
NAMES = ["lost card", "lost", "the cold weather"]


def log_likelihood(model, backbone, prompt, answer):
    before, ids = (backbone.tokenise([text])[0].tolist() for text in (prompt, prompt + answer))
    log_p = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(log_p[at - 1, ids[at]].item() for at in range(len(before), len(ids)))


@pytest.mark.parametrize("family", ["gpt2", "llama", "llama 3"])
def test_a_logit_is_the_likelihood_of_the_name_after_the_whole_prompt(family, tmp_path):
    model, backbone = write_checkpoint(family, tmp_path), mj.backbones.load(tmp_path)
    texts, queries, learner = ["my card is stolen", "", "rain"], ["sun", "pay the bank my money"], mj.prompted(backbone)
    support = mj.Batch(mj.named(backbone, texts, NAMES), np.arange(3), ways=3)
    prompt = learner.adapt(learner.init(KEY, None), support, KEY)
    logits = learner.predict(prompt, mj.named(backbone, queries))

    examples = [f"\nText: {text}\nClass: {name}\n" for text, name in zip(texts, NAMES, strict=True) if text]
    gaps = []
    for names in np.array(NAMES)[[[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]]]:
        for ordered in (examples, examples[::-1]):
            written = "Classes:\n" + "".join(f" {name}\n" for name in names) + "".join(ordered)
            asked = [f"{written}\nText: {query}\nClass:" for query in queries]
            expected = [[log_likelihood(model, backbone, each, f" {name}\n") for name in NAMES] for each in asked]
            gaps.append(np.abs(logits - np.array(expected)).max())
    best, second = sorted(gaps)[:2]
    assert best < 1e-4 < second  # exactly one order of the names and examples is the learner's


def test_episodes_name_the_support_set_alone_and_share_their_queries_however_many_are_shown(tmp_path):
    write_checkpoint("gpt2", tmp_path)
    backbone, words = mj.backbones.load(tmp_path), WORDS[4:10]
    texts = [f"{word} {other}" for word in words for other in WORDS[10:16]]
    classes = mj.data.from_arrays(texts, np.repeat(words, 6)).test
    none, one, three = (mj.named_episodes(backbone, classes, 3, 3, 2, shown=n).sample(KEY) for n in (0, 1, 3))
    assert_identical((none.query, one.query), (three.query, three.query))
    assert (three.query.x.name == -1).all() and (none.support.x.text == -1).all()
    assert [len(each.support.y) for each in (none, one, three)] == [3, 3, 9]
    assert_identical(three.support.x.name[:, 0], three.support.x.text[:, 0])

    learner = mj.prompted(backbone, rank=2)
    params, predict = (
        learner.init(KEY, three),
        jax.jit(lambda p, s: learner.predict(learner.adapt(p, s, KEY), one.query.x)),
    )
    renumbered = jax.tree.map(lambda a: a[::-1], three.support._replace(y=2 - three.support.y))
    assert_close(predict(params, renumbered)[:, ::-1], predict(params, three.support))

    run = mj.train(learner, mj.named_episodes(backbone, classes, 3), optax.adam(1e-2), 2, 1, folder=tmp_path / "run")
    assert_identical(run.params["base"].weights, backbone.weights)
    assert not np.allclose(predict(run.params, one.support), predict(params, one.support))


def test_what_cannot_be_prompted_is_refused(tmp_path):
    write_checkpoint("llama", tmp_path)
    backbone = mj.backbones.load(tmp_path)
    learner, x = mj.prompted(backbone), mj.named(backbone, ["rain " * 60] * 3, NAMES)
    params = learner.init(KEY, None)
    with pytest.raises(mj.InputError, match="no soft labels"):
        learner.adapt(params, mj.Batch(x, np.eye(3)), KEY)
    with pytest.raises(mj.InputError, match="this model takes 200"):
        learner.predict(learner.adapt(params, mj.Batch(x, np.arange(3)), KEY), x)
    write_checkpoint("bert", tmp_path)
    with pytest.raises(mj.InputError, match="causal"):
        mj.prompted(mj.backbones.load(tmp_path))
