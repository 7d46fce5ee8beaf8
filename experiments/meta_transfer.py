"""Sun, Liu, Chua and Schiele 2019, "Meta-Transfer Learning for Few-Shot Learning".

Every row of a data set starts from one pre-trained ResNet-12 and is scored on the same test episodes. `ss`
meta-learns scales and shifts, `ft` the weights themselves, and `hard` adds hard tasks. `head` is the pre-trained
network with only a head fitted, by the same inner loop. Batch norm is transductive, as in the authors' code, but
for `simple-shot` and `fine-tune`, which use the pre-training's statistics. The `ft`, `head`, `last-block` and
`fine-tune` figures are from an ablation that could not be confirmed.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import metajax as mj
from metajax.experiments import Row, main

PRETRAINING_STEPS, META_STEPS = 10_000, 3_000
DEVIATIONS = [
    "pre-training on balanced batches, with flips",
    "the head starts at zero, and its rate is limited by the curvature",
    "15 test queries a class",
]
PUBLISHED = {  # mini 1 and 5 shots; FC100 1, 5 and 10
    "head": [50.0, 66.7, 39.3, 51.8, 61.0],
    "ss": [60.2, 74.3, 43.6, 55.4, 62.4],
    "ss-hard": [61.2, 75.5, 45.1, 57.6, 63.4],
    "ft": [58.3, 71.6, 41.6, 54.4, 61.2],
    "ft-hard": [59.1, 73.1, 41.8, 55.1, 61.9],
    "ss-last-block": [59.2, 73.1, 42.4, 55.1, 61.6],
    "ft-last-block": [57.2, 71.6, 40.9, 54.3, 61.3],
    "fine-tune": [45.3, 64.6, 38.4, 52.6, 58.6],
    "simple-shot": [None] * 5,
}


def mirrored(learner):
    """Test with each support image beside its mirror image."""

    def adapt(params, support, key, **state):
        doubled = support._replace(x=jnp.concatenate([support.x, support.x[:, :, ::-1]]), y=jnp.tile(support.y, 2))
        return learner.adapt(params, doubled, key, **state)

    return learner._replace(adapt=adapt)


def with_flips(learner):
    def loss(params, episode, key, **state):
        query = episode.query._replace(x=episode.query.x[:, :, ::-1])
        return learner.loss(params, episode._replace(query=query), key, **state)

    return learner._replace(loss=loss)


def pretrain(trial, name, data):
    learner = mj.simple_shot(mj.models.ResNet12(dropout=0.1), len(data.all))
    optimizer = optax.adam(optax.exponential_decay(1e-3, 5_000, 0.5, staircase=True))
    tasks, validation = mj.data.episodes(data.train, 32), mj.data.episodes(data.val, 5, 5, 15)
    setup = mj.Setup(with_flips(learner), tasks, optimizer, PRETRAINING_STEPS, 1, validation, 2_000)
    return learner, trial.train(f"{name}-pretrained", setup)


def measure(trial, name, shots, variant):
    data = mj.data.load(name)
    tasks, validation, test = (mj.data.episodes(split, 5, shots, 15) for split in (data.train, data.val, data.test))
    simple_shot, run = pretrain(trial, name, data)
    if variant == "simple-shot":
        return trial.test(simple_shot, run, test, 600)
    model = mj.models.starting_from(mj.models.ResNet12(), run.params["embedding"])
    if variant == "fine-tune":
        learner = mj.fine_tune(model, len(data.all), 5, optax.sgd(1e-3, momentum=0.9), 20)
        start = learner.init(jax.random.key(0), test.sample(jax.random.key(0)))
        state = {"statistics": run.state["statistics"]["model"]}
        return trial.test(mirrored(learner), run._replace(params=start, state=state), test, 600)

    blocks = "block3" if variant.endswith("last-block") else "block*"
    learn = blocks if variant.startswith("ft") else mj.adapters.scale_and_shift(f"{blocks}/conv*")
    learner = partial(mj.meta_transfer, model, 5, learn=learn, norm="transductive")
    tested = mirrored(learner(mj.rules.stable_sgd(0.01), 100))
    head_only = trial.test(tested, None, test, 600)
    if variant == "head":
        return head_only
    peak = 1e-4 if variant.startswith("ft") else 1e-3
    optimizer = optax.adam(optax.exponential_decay(peak, 1_000, 0.5, staircase=True, end_value=peak / 10))
    tasks = mj.data.hard_tasks(tasks) if variant.endswith("hard") else tasks
    setup = mj.Setup(learner(mj.rules.stable_sgd(5e-3), 20), tasks, optimizer, META_STEPS, 2, validation, 500, 200)
    score = trial.test(tested, trial.train(f"{name}-{shots}s-{variant}", setup), test, 600)
    trial.compare(score, head_only, "head")
    return score


ROWS = {}
COLUMNS = [("mini-imagenet", 1), ("mini-imagenet", 5), ("fc100", 1), ("fc100", 5), ("fc100", 10)]
for column, (name, shots) in enumerate(COLUMNS):
    for variant, figures in PUBLISHED.items():
        ROWS[f"{name.removesuffix('-imagenet')}-5w{shots}s-{variant}"] = Row(
            partial(measure, name=name, shots=shots, variant=variant),
            figures[column],
            30_000 if variant.startswith(("ss", "ft")) else 10_000,
            DEVIATIONS,
        )
MISSES = {
    "fc100-5w1s-ss-hard": "hard tasks gave no gain here, and their schedule was never released. Validation was flat "
    "after 500 steps"
}

if __name__ == "__main__":
    main(__file__, ROWS)
