"""Each kind of fault is planted, and must fail its own check and no other."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metajax as mj
from tests.helpers import blobs, smooth_net

DATA = blobs(classes=100)
TASKS = mj.data.episodes(DATA.train, 3, 2, 2)
HONEST = mj.maml(smooth_net(batch_norm=True))
NEAREST = mj.protonet(smooth_net(None), ways=3)
CALLS = itertools.count()


def counting(params, support, key, state):
    state["seen"] += 1
    return NEAREST.adapt(params, support, key)


def tampered(change):
    return SimpleNamespace(sample=lambda key: change(TASKS.sample(key)))


def in_class_order(episode):
    return episode._replace(query=jax.tree.map(lambda a: a[jnp.argsort(episode.query.y)], episode.query))


def labelled_by_id(episode):
    rank = episode.classes.argsort().argsort()
    return mj.Episode(*(batch._replace(y=rank[batch.y]) for batch in episode[:2]), episode.classes.sort())


def same_labels(key):
    return TASKS.of_classes(jnp.arange(3), key)._replace(classes=None)


def one_leaked_query(episode):
    query = jax.tree.map(lambda q, s: q.at[0].set(s[0]), episode.query, episode.support)
    return episode._replace(query=query)


PLANTED = [
    ("queries", {"learner": mj.maml(smooth_net(batch_norm=True), norm="transductive")._replace(transductive=False)}),
    ("queries", {"learner": NEAREST._replace(predict=lambda a, x: NEAREST.predict(a, x) + jnp.eye(len(x), 3))}),
    ("position", {"tasks": tampered(in_class_order)}),
    ("label order", {"tasks": tampered(labelled_by_id)}),
    ("label order", {"tasks": SimpleNamespace(sample=same_labels)}),
    ("support and query", {"tasks": tampered(one_leaked_query)}),
    ("splits", {"splits": {"train": DATA.train, "test": replace(DATA.test, names=DATA.train.names[:20])}}),
    (
        "splits",
        {"splits": {"train": DATA.train, "test": replace(DATA.test, x=np.r_[DATA.train.x[:3], DATA.test.x[3:]])}},
    ),
    ("meta-gradient", {"learner": mj.fomaml(smooth_net(batch_norm=True))._replace(exact=True)}),
    ("evaluation", {"learner": NEAREST._replace(adapt=counting), "state": {"seen": jnp.zeros(())}}),
    ("evaluation", {"learner": NEAREST._replace(predict=lambda a, x: NEAREST.predict(a, x) + next(CALLS))}),
]


@pytest.mark.parametrize(("check", "fault"), PLANTED)
def test_a_planted_fault_is_caught(check, fault):
    assert mj.audit(**{"learner": NEAREST, "tasks": TASKS, **fault}).failed == [check]


def test_an_honest_learner_passes_every_check():
    assert [finding.passed for finding in mj.audit(HONEST, TASKS, splits=DATA).findings] == [True] * 7


def test_checks_of_classes_do_not_apply_to_a_regression():
    report = mj.audit(mj.maml(mj.models.MLP(), mj.losses.mse), mj.data.sinusoids())
    assert [finding.check for finding in report.findings if finding.passed] == [
        "queries",
        "support and query",
        "meta-gradient",
        "evaluation",
    ]
    assert not report.failed


def test_a_leaked_query_is_caught_in_a_regression_on_one_number():
    leaky = SimpleNamespace(sample=lambda key: one_leaked_query(mj.data.sinusoids().sample(key)))
    assert mj.audit(mj.maml(mj.models.MLP(), mj.losses.mse), leaky).failed == ["support and query"]
