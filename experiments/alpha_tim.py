"""Veilleux, Boudiaf, Piantanida and Ben Ayed 2021, "Realistic Evaluation of Transductive Few-Shot Learning" (α-TIM).

The authors' figures are for a ResNet-18 that they trained on miniImageNet, which needs a GPU. With shares from
Dirichlet(2), α-TIM is 4.4 and 2.4 points above SimpleShot at one and five shots, and 0.1 and 2.7 above TIM. These rows
make the same comparisons on CIFAR-FS's test classes, with ImageNet's ResNet-18 and 100 pictures of each class.

An episode has 75 queries. They are shared equally, by Dirichlet(2), or by that among three of the five classes. The
settings are the authors', and none was tuned here. The nearest mean is the head before any step, and TIM is α = 1.
"""

import math
from functools import partial

import optax

import metajax as mj
from metajax.experiments import Row, main

ALPHA = {1: 2, 5: 7}  # by shots
SHARES = {"equal": {"concentration": math.inf}, "unequal": {}, "absent": {"absent": 2}}
SEEN = ["pre-training may have seen the test classes"]


def paired(trial, shots, shares):
    classes = mj.backbones.load("timm/resnet18.a1_in1k").embedded(mj.data.load("cifar-fs").test.first(100))
    tasks = mj.data.unequal_episodes(classes, ways=5, shots=shots, queries=15, **shares)

    def score(**settings):
        learner = mj.alpha_tim(mj.PIXELS, inner=optax.adam(1e-4), temperature=15, **settings)
        return trial.test(learner, None, tasks, episodes=300)

    own = score(alpha=ALPHA[shots], steps=1_000)
    trial.compare(own, score(steps=0), "the nearest mean")
    trial.compare(own, score(alpha=1, steps=1_000), "TIM")
    return own


ROWS = {
    f"cifar-fs-5w{shots}s-{name}": Row(partial(paired, shots=shots, shares=shares), deviations=SEEN)
    for shots in ALPHA
    for name, shares in SHARES.items()
}

if __name__ == "__main__":
    main(__file__, ROWS)
