"""Checks for the mistakes that make few-shot scores look better than they are."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from metajax.core import adapters, batches
from metajax.core.learner import Learner, as_learner, given
from metajax.core.sources import Source, Tasks, as_source, example, stacked
from metajax.core.types import Episode, Tree
from metajax.data.classes import Classes, Dataset

EPISODES, FEWEST_EPISODES = 300, 20
SIGNIFICANT = 5.0  # standard errors, beyond which chance is no explanation
TOLERATED_COPIES = 0.002  # the share of examples that may be copies; CIFAR-100 and Omniglot have a few


class Finding(NamedTuple):
    check: str
    passed: bool | None  # None where the check does not apply
    detail: str

    def __str__(self) -> str:
        return f"{ {True: 'ok  ', False: 'FAIL', None: 'n/a '}[self.passed] } {self.check}: {self.detail}"


class Audit(NamedTuple):
    findings: list[Finding]

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return [finding.check for finding in self.findings if finding.passed is False]

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def audit(
    learner: Learner,
    tasks: Tasks,
    params: Tree = None,
    *,
    state: Tree = None,
    splits: Dataset | Mapping[str, Classes] | None = None,
) -> Audit:
    """Run every check. Without `params`, the learner is checked as it starts."""
    learner, source = as_learner(learner), as_source(tasks)
    keys = jax.random.split(jax.random.key(0), EPISODES)
    episode = example(source, keys[0])
    params = jax.jit(learner.init)(keys[1], episode) if params is None else params
    if state is None and learner.init_state:
        state = jax.jit(learner.init_state)(params, episode)
    summary = _summaries(source, keys) if isinstance(episode, Episode) else None

    def of_episodes(name: str, check: Callable[[Episode], Finding]) -> Finding:
        return Finding(name, None, "the tasks are not episodes") if summary is None else check(summary)

    def of_predictions(name: str, check: Callable[..., Finding]) -> Finding:
        if learner.adapt is None or learner.predict is None:
            return Finding(name, None, "the learner has no adapt and predict")
        return of_episodes(name, lambda _: check(learner, params, episode, state))

    return Audit(
        [
            of_predictions("queries", independent_queries),
            of_episodes("position", hidden_positions),
            of_episodes("label order", shuffled_labels),
            of_episodes("support and query", disjoint_sides),
            disjoint_splits(splits),
            exact_gradient(learner, params, episode, state),
            of_predictions("evaluation", stateless_evaluation),
        ]
    )


def independent_queries(learner: Learner, params: Tree, episode: Episode, state: Tree = None) -> Finding:
    support, query = batches.checked_episode(episode)[:2]
    predict, count = _predictor(learner), batches.size(query)

    def outputs(rows: np.ndarray) -> np.ndarray:
        return _by_row(predict(params, state, support, jax.tree.map(lambda a: a[rows], query.x))[0], count)

    # The same shape throughout, so that rounding is the same.
    rows = np.arange(count)
    together = outputs(rows)
    changes = [
        outputs(rows[::-1])[::-1] - together,
        *(outputs(np.full(count, i)) - together[i] for i in (0, count - 1)),
    ]
    change = max(np.abs(change).max() for change in changes) / (np.abs(together[together > -1e8]).max() + 1e-12)
    if learner.transductive:
        return Finding("queries", None, f"transductive as declared; other queries move an output by {change:.1%}")
    return Finding("queries", bool(change < 1e-3), f"other queries, or their order, move an output by {change:.1%}")


def hidden_positions(summary: Episode) -> Finding:
    """A guess that knows only a query's place, learned on half of the episodes and scored on the rest."""
    if (labels := _labels(summary.query)) is None:
        return Finding("position", None, "the queries have no classes, or the episodes are too few")
    seen, unseen = np.array_split(labels, 2)
    guess = np.array([np.bincount(column[column >= 0], minlength=1).argmax() for column in seen.T])
    right, significant = _against_chance(np.broadcast_to(guess, unseen.shape), unseen)
    return Finding("position", not significant, f"a query's place alone gives {right}")


def shuffled_labels(summary: Episode) -> Finding:
    """Labels must mean nothing outside their episode: by the order of the classes' ids, or by the examples."""
    support, query, classes = summary
    taught, asked = _labels(support), _labels(query)
    if taught is None or asked is None or not support.ways:
        return Finding("label order", None, "the labels are not declared to belong to the episode")
    distances = np.abs(query.x[1:, :, None] - support.x[:-1, None]).sum(-1) + np.where(taught[:-1, None] < 0, np.inf, 0)
    guesses = {
        "the nearest example of another episode": (np.take_along_axis(taught[:-1], distances.argmin(2), 1), asked[1:])
    }
    if classes is not None:
        ranks = np.where(classes < 0, np.inf, classes).argsort(1, stable=True).argsort(1)
        guesses["the rank of its class's id"] = np.take_along_axis(ranks, asked.clip(0), 1), asked
    results = {name: _against_chance(*pair) for name, pair in guesses.items()}
    detail = "; ".join(f"{name} gives {right}" for name, (right, _) in results.items())
    return Finding("label order", not any(significant for _, significant in results.values()), detail)


def disjoint_sides(summary: Episode) -> Finding:
    support, query, _ = summary
    examples = support.x[support.mask]
    recurring = 1 < len(np.unique(examples, axis=0)) < len(examples) * (1 - TOLERATED_COPIES)
    if recurring and np.linalg.matrix_rank(examples, rtol=1e-4) < 2:
        return Finding("support and query", None, "an example is a single number, of few enough values to recur")
    same = np.isclose(query.x[:, :, None], support.x[:, None], 1e-5, 1e-5).all(-1) & support.mask[:, None]
    share = same.any(2)[query.mask].mean()
    return Finding(
        "support and query", bool(share <= TOLERATED_COPIES), f"{share:.2%} of queries are in the support set"
    )


def disjoint_splits(splits: Dataset | Mapping[str, Classes] | None) -> Finding:
    if splits is None:
        return Finding("splits", None, "none were given")
    if isinstance(splits, Dataset):
        splits = {name: getattr(splits, name) for name in ("train", "val", "test")}
    digests = {name: part.digests.tolist() for name, part in splits.items()}
    passed, details = True, []
    for a, b in itertools.combinations([name for name in splits if len(splits[name])], 2):
        shared, copies = set(splits[a].names) & set(splits[b].names), set(digests[a]) & set(digests[b])
        passed &= not shared and len(copies) <= TOLERATED_COPIES * min(len(digests[a]), len(digests[b]))
        details.append(f"{a} and {b} share {len(shared)} classes and {len(copies)} examples")
    return Finding("splits", passed, "; ".join(details))


def exact_gradient(
    learner: Learner, params: Tree, episode: Episode, state: Tree = None, tolerance: float = 1e-4
) -> Finding:
    """In float64, along five directions. Some may cross a ReLU's kink, but a wrong gradient matches along none."""
    if not learner.exact or learner.loss is None:
        return Finding("meta-gradient", None, "the method does not claim the exact derivative of its loss")
    with jax.enable_x64():
        params, state, episode = jax.tree.map(_widened, (params, state, episode))
        frozen = learner.frozen(params, episode) if learner.frozen else jax.tree.map(lambda _: False, params)

        @jax.jit
        def direction(key: Array) -> Tree:
            way = jax.tree.map(lambda flag, a: 0 * a if flag else a, frozen, optax.tree.random_like(key, params))
            return optax.tree.scale(1 / optax.tree.norm(way), way)

        def loss(params: Tree, way: Tree, step: float) -> Array:
            moved = optax.tree.add_scale(params, step, way)
            return learner.loss(moved, episode, jax.random.key(0), **given(state=state))[0]

        away, *ways = map(direction, jax.random.split(jax.random.key(0), 6))
        params = optax.tree.add_scale(params, 0.1, away)  # a fresh network sits exactly on kinks and zeros
        value, gradient = jax.jit(loss), jax.jit(jax.grad(loss))(params, away, 0.0)
        slopes = [(value(params, way, 1e-6) - value(params, way, -1e-6)) / 2e-6 for way in ways]
        errors = [
            abs(optax.tree.vdot(gradient, way) - slope) / (abs(slope) + 1e-6)
            for way, slope in zip(ways, slopes, strict=True)
        ]
        error = float(np.min(errors))
    return Finding("meta-gradient", error < tolerance, f"it differs from finite differences by {error:.1e}")


def stateless_evaluation(learner: Learner, params: Tree, episode: Episode, state: Tree = None) -> Finding:
    """Traced twice, since tracing freezes whatever a learner keeps in Python."""
    support, query = batches.checked_episode(episode)[:2]
    before = jax.tree.map(np.array, (params, state))
    first, second = (_predictor(learner)(params, state, support, query.x) for _ in range(2))
    kept = adapters.paths(second[1:]) == adapters.paths(before)
    kept = kept and all(jax.tree.leaves(jax.tree.map(np.array_equal, second[1:], before)))
    count = batches.size(query)
    repeats = np.allclose(_by_row(first[0], count), _by_row(second[0], count), rtol=1e-4, atol=1e-5)
    detail = f"the weights and state {'stay' if kept else 'change'}; an answer {'repeats' if repeats else 'varies'}"
    return Finding("evaluation", bool(kept and repeats), detail)


def _predictor(learner: Learner) -> Callable[..., Tree]:
    @jax.jit
    def predict(params: Tree, state: Tree, support: Any, x: Tree) -> Tree:
        adapted = learner.adapt(params, support, jax.random.key(0), **given(state=state))
        return learner.predict(adapted, x), params, state

    return predict


def _by_row(outputs: Tree, count: int) -> np.ndarray:
    """All the outputs that have a row for each query, side by side."""
    return np.hstack([np.reshape(a, (count, -1)) for a in jax.tree.leaves(outputs) if np.shape(a)[:1] == (count,)])


def _summaries(source: Source, keys: Array) -> Episode:
    if source.stream:
        summarise = jax.jit(lambda episode, key: _summary(source.finish(episode, key)))
        return stacked([summarise(episode, key) for key, episode in zip(keys, source.stream.read(), strict=False)])
    tasks = jnp.arange(len(keys))[: source.count], keys[: source.count]
    return jax.device_get(jax.jit(lambda s: jax.lax.map(lambda task: _summary(s.episode(*task)), tasks))(source))


def _summary(episode: Episode) -> Episode:
    """Each example as eight random projections, which keep equality and rough distance in little memory."""

    def project(batch: Any) -> Any:
        x = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(batch.x)], 1).astype(float)
        axes = jax.random.normal(jax.random.key(0), (x.shape[1], 8))
        return batch._replace(x=jnp.matmul(x, axes, precision="highest"), mask=batches.real_rows(batch))

    support, query, classes = batches.checked_episode(episode)
    return Episode(project(support), project(query), classes)


def _labels(batch: Any) -> np.ndarray | None:
    """`int[episodes, n]`, with -1 for padding."""
    whole = isinstance(batch.y, np.ndarray) and batch.y.ndim == 2 and batch.y.dtype.kind in "iu"
    return np.where(batch.mask, batch.y, -1) if whole and len(batch.y) >= FEWEST_EPISODES else None


def _against_chance(guesses: np.ndarray, labels: np.ndarray) -> tuple[str, bool]:
    """Chance is what the same guesses would score in a random order within each episode."""
    real = labels >= 0
    right = ((guesses == labels) & real).sum(1) / real.sum(1)
    pairs = (guesses[:, :, None] == labels[:, None]) & real[:, :, None] & real[:, None]
    chance = pairs.sum((1, 2)) / real.sum(1) ** 2
    gain = right - chance
    significant = gain.mean() > SIGNIFICANT * gain.std() / len(gain) ** 0.5 + 1e-9
    return f"{right.mean():.1%} (chance {chance.mean():.1%})", bool(significant)


def _widened(leaf: Any) -> Any:
    return jnp.asarray(leaf, jnp.float64) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf
