"""Augmentation by rule, by a Delta-encoder (Schwartz et al. 2018) and by a conditional GAN (after DAGAN).

A "plain" row is a learner's accuracy; "pixels" is the nearest class mean of the raw images. A "gain" row is what
the same weights add to that on the same episodes when each support example gets variants, in points, with the
paired interval. "gain-in-training" instead trains a second model, on flipped, cropped and recoloured episodes.

"gan-recognised" is the share of the GAN's drawings of test characters that the Prototypical Network, given five
other real drawings of each of five classes, puts in the right one. "gan-change" is their distance in pixels from
the image that they were drawn from, where other people's drawings of that character are at 1.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax

import metajax as mj
from metajax import augment
from metajax.experiments import Row, main

CHOICES = {
    "omniglot": {},
    "cifar-fs": {"width": 32, "queries": 2, "steps": 2_000, "decay_steps": 2_000, "tempered": False},
}
RULES = {"affine": augment.affine(), "flip": augment.flip(), "crop": augment.crop(1), "colour": augment.colour_jitter()}
COPIES = {1: 8, 5: 2}  # of each support image, by shots
GAN_STEPS, DELTA_STEPS = 8_000, 3_000
FIGURES = {}


class Case(NamedTuple):
    data: str
    method: str
    ways: int
    shots: int

    def episodes(self, classes=None):
        return mj.data.episodes(classes or mj.data.load(self.data).test, self.ways, self.shots, 50 // self.ways)

    def test(self, trial, learner, run, classes=None):
        count = (1_000 if self.ways == 5 else 400) // (1 if self.shots == 1 else 2)
        return trial.test(learner, run, self.episodes(classes), count)


def trained(trial, case, transform=None):
    """The learner and its run, with the command line's defaults. The pixels need no training."""
    if case.method == "pixels":
        return mj.protonet(mj.PIXELS, ways=case.ways), None
    spec = mj.recipes.resolve(case.method, case.data, seed=trial.seed, **CHOICES[case.data])
    setup, name = mj.recipes.setup(spec), f"{case.method}-{case.data}"
    if transform:
        setup, name = setup._replace(tasks=augment.tasks(setup.tasks, transform)), f"{name}-augmented"
    return setup.learner, trial.train(name, setup, settings=mj.recipes.lasting(spec))


def gan(trial):
    generator, steps = augment.conditional_gan(), trial.steps or GAN_STEPS
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, steps, alpha=0.05), b1=0.0, b2=0.99)
    pairs = mj.data.episodes(mj.data.load("omniglot").train, ways=32)
    return generator.transform(trial.train("gan", mj.Setup(generator, pairs, optimizer, steps, 1)).params)


def delta(trial, case, features):
    donors = mj.data.episodes(features, ways=32)
    generator, optimizer = augment.delta_encoder(donors), optax.adam(optax.cosine_decay_schedule(2e-3, DELTA_STEPS))
    run = trial.train(f"delta-{case.data}", mj.Setup(generator, donors, optimizer, DELTA_STEPS, 4))
    return generator.transform(run.params)


def embedded(learner, run, classes):
    """The same classes, without their rotations, as the frozen network's features."""
    embed = jax.jit(partial(learner.embed, run.params, state=run.state))
    z = np.concatenate([embed(x) for x in np.split(classes.x, len(classes.x) // 20)])
    return replace(classes, x=z, rotations=1)


def gain(trial, plain, augmented):
    trial.notes.update(plain=round(100 * plain.mean, 4), augmented=round(100 * augmented.mean, 4))
    return augmented.minus(plain)


def plain(trial, case):
    return case.test(trial, *trained(trial, case))


def in_training(trial, case):
    transform = augment.chain(RULES["flip"], augment.crop(4), RULES["colour"])
    return gain(trial, plain(trial, case), case.test(trial, *trained(trial, case, transform)))


def enlarging(trial, case, kind):
    (learner, run), classes, copies = trained(trial, case), None, COPIES[case.shots]
    if kind == "delta":
        splits, features = mj.data.load(case.data), partial(embedded, learner, run)
        transform, classes, copies = delta(trial, case, features(splits.train)), features(splits.test), 32
        learner, run = mj.protonet(mj.PIXELS, ways=case.ways), None
    else:
        transform = gan(trial) if kind == "gan" else RULES[kind]
    trial.notes["copies"] = copies
    enlarged = augment.enlarged(learner, transform, copies)
    return gain(trial, case.test(trial, learner, run, classes), case.test(trial, enlarged, run, classes))


def gan_recognised(trial):
    """Only the queries are redrawn, so the judge has seen neither the drawing nor the image that it came from."""
    transform, (judge, run) = gan(trial), trained(trial, Case("omniglot", "protonet", 5, 5))

    def test(params, episode, key, state):
        adapted = judge.adapt(params, episode.support, key, state=state)
        drawn = augment.variants(transform, key, episode.query.x, 1)[0]
        return mj.losses.score(judge.predict(adapted, drawn), episode.query)

    episodes = mj.data.episodes(mj.data.load("omniglot").test, ways=5, shots=5, queries=1)
    trial.notes["real_drawings"] = round(100 * trial.test(judge, run, episodes).mean, 4)
    return trial.test(judge._replace(test=test), run, episodes)


def gan_change(trial):
    test = mj.data.load("omniglot").test
    people = test.x.reshape(len(test.names), -1, *test.x.shape[1:]) / np.float32(255)
    given = people[:, 0]
    drawn = jax.jit(partial(augment.variants, gan(trial), jax.random.key(0), copies=8))(given).swapaxes(0, 1)
    blocks = {"given": people[:, :1], "drawn by the GAN": drawn, "by other people": people[:, 1:5]}
    FIGURES["gan"] = mj.plots.contact_sheet({title: block[::43] for title, block in blocks.items()})

    def distance(images, origin):
        return np.sqrt(np.square(images - origin[:, None]).sum((2, 3, 4))).mean(1)

    between_people = distance(people[:, 1:], given)
    trial.notes["between_draws"] = round(float((distance(drawn[:, 1:], drawn[:, 0]) / between_people).mean()), 4)
    return mj.Score("distance", distance(drawn, given) / between_people)


ROWS = {"gan-recognised": Row(gan_recognised), "gan-change": Row(gan_change)}
for data, method, ways, kinds in (
    ("omniglot", "pixels", 20, ("affine", "gan")),
    ("omniglot", "maml", 5, ("affine", "gan")),
    ("omniglot", "protonet", 20, ("crop", "affine", "gan", "delta")),
    ("cifar-fs", "protonet", 5, ("flip", "crop", "colour", "delta", "in-training")),
):
    for shots in COPIES:
        case, name = Case(data, method, ways, shots), f"{data}-{method}-{ways}w{shots}s"
        ROWS[f"{name}-plain"] = Row(partial(plain, case=case))
        for kind in kinds:
            measure = in_training if kind == "in-training" else partial(enlarging, kind=kind)
            deviations = ["test classes without their rotations"] if (data, kind) == ("omniglot", "delta") else []
            ROWS[f"{name}-gain-{kind}"] = Row(partial(measure, case=case), deviations=deviations)

if __name__ == "__main__":
    main(__file__, ROWS, lambda results: FIGURES)
