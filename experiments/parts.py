"""Learning from parts, on the 20 one-shot runs of Lake, Salakhutdinov and Tenenbaum 2015.

Both learners train on the same 20-way episodes, each within one of 25 background alphabets and its rotations.
The other five background alphabets choose the checkpoint. The published figure is that of the paper's ConvNet;
it gives 61.2 for the Hausdorff distance, 95.5 for people, and 96.7 for its own model, which has pen strokes.
"""

from functools import partial

import optax

import metajax as mj
from metajax.experiments import Row, main

STEPS = 6_000
FIGURES = {}


def lake_runs(trial, name, learner, rate):
    data = mj.data.load("omniglot-lake")
    tasks = mj.data.episodes(data.train.rotated(), 20, within=data.train.families())
    validation = mj.data.episodes(data.val, 14, within=data.val.families())  # its smallest alphabet
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, trial.steps or STEPS))
    run = trial.train(name, mj.Setup(learner, tasks, optimizer, STEPS, 1, validation, validate_every=1_000))
    if name == "parts":
        FIGURES["decomposition"] = mj.plots.parts(run.params, data.val.x[::200][:8])
    return trial.test(learner, run, mj.data.lake_runs())


PARTS = partial(lake_runs, name="parts", learner=mj.parts(), rate=0.015)
PROTONET = partial(lake_runs, name="protonet", learner=mj.protonet(mj.models.Conv4(), norm="running"), rate=3e-3)
ROWS = {
    "lake-runs": Row(PARTS, 86.5, deviations=["28 pixels", "25 training alphabets, with rotations"]),
    "lake-runs-protonet": Row(PROTONET),
}

if __name__ == "__main__":
    main(__file__, ROWS, lambda results: FIGURES)
