"""Vinyals et al. 2016, "Matching Networks for One Shot Learning".

The paper gives no optimizer, schedule, temperature, fine-tuning recipe or text encoder, so those are the command
line's defaults. Its miniImageNet split was not released; those rows use Ravi and Larochelle's split, and their
figures where they have them. A fine-tuned classifier is the paper's softmax one.
On Penn Treebank, sentences that lack one word often share an article's topic, which this encoder reads and which
the paper's unspecified one may not.
The ImageNet rows read the folder of classes that IMAGENET names, or else tfds:imagenet2012.
"""

import os
from functools import partial

import optax

import metajax as mj
from metajax.experiments import Recipe, Row, main

COLUMNS = [(5, 1), (5, 5), (20, 1), (20, 5)]
FINE_TUNE = {"fine_tune": optax.sgd(0.01), "fine_tune_steps": 5}
CLASSIFIER_STEPS = {"omniglot": 4_000, "mini-imagenet": 10_000}
OTHER_SPLIT = "the published figure is on the paper's own split"
DOGS = ("n02085620", "n02113978")  # the first and the last of 118
RANDOM = """
    n01498041 n01537544 n01580077 n01592084 n01632777 n01644373 n01665541 n01675722 n01688243 n01729977
    n01775062 n01818515 n01843383 n01883070 n01950731 n02002724 n02013706 n02092339 n02093256 n02095314
    n02097130 n02097298 n02098413 n02101388 n02106382 n02108089 n02110063 n02111129 n02111500 n02112350
    n02115913 n02117135 n02120505 n02123045 n02125311 n02134084 n02167151 n02190166 n02206856 n02231487
    n02256656 n02398521 n02480855 n02481823 n02490219 n02607072 n02666196 n02672831 n02704792 n02708093
    n02814533 n02817516 n02840245 n02843684 n02870880 n02877765 n02966193 n03016953 n03017168 n03026506
    n03047690 n03095699 n03134739 n03179701 n03255030 n03388183 n03394916 n03424325 n03467068 n03476684
    n03483316 n03627232 n03658185 n03710193 n03721384 n03733131 n03785016 n03786901 n03792972 n03794056
    n03832673 n03843555 n03877472 n03899768 n03930313 n03935335 n03954731 n03995372 n04004767 n04037443
    n04065272 n04069434 n04090263 n04118538 n04120489 n04141975 n04152593 n04154565 n04204347 n04208210
    n04209133 n04258138 n04311004 n04326547 n04367480 n04447861 n04483307 n04522168 n04548280 n04554684
    n04597913 n04612504 n07695742 n07697313 n07697537 n07716906 n12998815 n13133613
""".split()  # noqa: SIM905


def pixels(trial, data, ways, shots):
    test = mj.data.episodes(mj.data.load(data).test, ways, shots, 5)
    return trial.test(nearest(mj.PIXELS, "support"), None, test)


def digits():
    return mj.data.episodes(mj.data.load("mnist").all, 10, 1, 5)


def nearest(model, norm="running"):
    """At this scale, all the attention goes to the support example with the largest cosine."""
    return mj.matching(model, scale=1e4, norm=norm)


def classifier_features(trial, data, ways, shots, test=None):
    """The paper's baseline: the same network, trained as a classifier of all the training classes."""
    splits, model, steps = mj.data.load(data), mj.models.Conv4(), trial.steps or CLASSIFIER_STEPS[data]
    learner = mj.pretraining(nearest(model), model, len(splits.all))
    tasks, validation = mj.data.episodes(splits.train, 64), mj.data.episodes(splits.val, min(20, len(splits.val)), 1, 5)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    run = trial.train(f"classifier-{data}", mj.Setup(learner, tasks, optimizer, steps, 1, validation))
    return trial.test(learner, run, test() if test else mj.data.episodes(splits.test, ways, shots, 5))


def imagenet_split(classes, held_out):
    """The paper's test classes. Every 20th of the others is kept for validation."""
    test = RANDOM if held_out == "rand" else [name for name in classes.names if DOGS[0] <= name <= DOGS[1]]
    return mj.data.Dataset(classes, sorted(set(classes.names) - set(test))[::20], test)


def imagenet(trial, held_out):
    classes = mj.data.load(os.environ.get("IMAGENET", "tfds:imagenet2012"), size=84, per_class=200).all
    data, learner = (
        imagenet_split(classes, held_out),
        mj.matching(mj.models.Conv4(), full_context=True, norm="running"),
    )
    tasks, validation, test = (mj.data.episodes(split, 5, 1, 15) for split in (data.train, data.val, data.test))
    run = trial.train(f"{held_out}-imagenet", mj.Setup(learner, tasks, optax.adam(1e-3), 60_000, 2, validation))
    return trial.test(learner, run, test)


def fine_tuned(trial, data, ways, shots):
    trained, learner = trial.recipe("matching", data), mj.matching(mj.models.Conv4(), norm="running", **FINE_TUNE)
    return trial.test(learner, trained, trained.tasks(ways=ways, shots=shots))


def by(measure, **column):
    """A row's measure, from the name of a method or from a function."""
    return Recipe(measure, **column) if isinstance(measure, str) else partial(measure, **column)


MATCHING, NEW_HEAD = "matching", "fine-tune"
OMNIGLOT = ["anti-aliased images", "1,028 training characters for 1,200"]
ROWS = {}
for suffix, measure, figures in [
    ("", MATCHING, [98.1, 98.9, 93.8, 98.5]),
    ("-fine-tuned", fine_tuned, [97.9, 98.7, 93.5, 98.7]),
    ("-pixels", pixels, [41.7, 63.2, 26.7, 42.6]),
    ("-classifier", classifier_features, [80.0, 95.0, 69.5, 89.1]),
    ("-classifier-fine-tuned", NEW_HEAD, [86.0, 97.6, 72.9, 92.3]),
]:
    for (ways, shots), published in zip(COLUMNS, figures, strict=True):
        row = by(measure, data="omniglot", ways=ways, shots=shots)
        ROWS[f"omniglot-{ways}w{shots}s{suffix}"] = Row(row, published, None, OMNIGLOT)
for suffix, measure, published in [("", MATCHING, 72.0), ("-classifier", classifier_features, 63.0)]:
    row = by(measure, data="omniglot", ways=10, shots=1, test=digits)
    ROWS[f"omniglot-to-mnist-10w1s{suffix}"] = Row(row, published, None, OMNIGLOT)
for shots, published in {1: 32.4, 2: 36.1, 3: 38.2}.items():
    measure = Recipe(MATCHING, data="ptb", ways=5, shots=shots)
    deviations = ["another random split of the words", "test words have at least four sentences"]
    ROWS[f"ptb-5w{shots}s"] = Row(measure, published, None, deviations)
for suffix, figures in {"": {1: 43.40, 5: 51.09}, "-full-context": {1: 43.56, 5: 55.31}}.items():
    for shots, published in figures.items():
        choices = {"full_context": bool(suffix), "train_shots": shots}
        measure = Recipe(MATCHING, data="mini-imagenet", ways=5, shots=shots, choices=choices)
        ROWS[f"mini-5w{shots}s{suffix}"] = Row(measure, published)
for suffix, measure, figures, deviations in [
    ("-fine-tuned", fine_tuned, [42.4, 58.0], [OTHER_SPLIT]),
    ("-pixels", pixels, [23.0, 26.6], [OTHER_SPLIT]),
    ("-classifier", classifier_features, [41.08, 51.04], []),
    ("-classifier-fine-tuned", NEW_HEAD, [28.86, 49.79], []),
]:
    for shots, published in zip([1, 5], figures, strict=True):
        row = by(measure, data="mini-imagenet", ways=5, shots=shots)
        ROWS[f"mini-5w{shots}s{suffix}"] = Row(row, published, None, deviations)
for held_out, published in {"rand": 93.2, "dogs": 58.8}.items():
    deviations = ["Conv4 from scratch on 84 pixels and 200 images a class, for a pre-trained Inception"]
    ROWS[f"{held_out}-imagenet-5w1s"] = Row(partial(imagenet, held_out=held_out), published, None, deviations)
MISSES = dict.fromkeys(
    [f"omniglot-{column}-classifier" for column in ("5w5s", "20w1s", "20w5s")],
    "the classifier of 4,112 classes sees each image under twice; the paper gives no schedule",
)

if __name__ == "__main__":
    main(__file__, ROWS)
