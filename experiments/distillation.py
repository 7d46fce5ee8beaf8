"""Wang, Zhu, Torralba and Efros 2018, "Dataset Distillation"; with soft labels, Sucholutsky and Schonlau 2019.

A few pictures x̃ and rates η are learned, so that the steps θ ← θ − η∇L(x̃, ỹ; θ) from one fixed θ₀ leave LeNet with a
low loss on MNIST. Soft labels ỹ are learned too, and then there may be fewer pictures than digits. The score is that of
the same θ₀, trained on the pictures alone, on the 10,000 test digits. The settings were chosen on training digits that
were held out.

The rows take LeNet in its smooth form, with tanh and mean pools. The last has the ReLUs and max-pools of the papers,
whose inner gradients jump as the pictures change, and it learns far more slowly.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metajax as mj
from metajax.experiments import Row, main

STEPS, BATCH, OUTER_RATE = 3_000, 64, 0.1
MEAN, DEVIATION = 0.1307, 0.3081  # of MNIST's training pixels
SMOOTH = mj.models.LeNet(activation=jnp.tanh, pool="mean", kernel_init=jax.nn.initializers.lecun_normal())
FIGURES = {}


def distillation(model, start_key, classes, pictures, *, soft, rate, steps=3):
    """A learner whose parameters are a data set, and whose task is a batch of real examples.

    Returns it, and `trained(params, x)`: the logits of a network that has learned from that data set alone.
    """
    network, period = mj.as_network(model), min(pictures, classes)
    members = np.arange(pictures)[:, None] % period == np.arange(classes) % period  # too few pictures share the classes
    labels = jnp.asarray(members / members.sum(1, keepdims=True))

    def init(key, batch):
        x = 0.3 * jax.random.normal(key, (pictures, *batch.x.shape[1:]))
        return {"x": x, "log_rates": jnp.full(steps, np.log(rate))} | ({"y": labels} if soft else {})

    def objective(weights, batch, key):
        return mj.losses.cross_entropy(network.apply(weights, batch.x)[0], batch.y)

    def descend(log_rates, step, weights, grads, loss):
        return optax.tree.add_scale(weights, -jnp.exp(log_rates[step]), grads), step + 1

    loop = mj.InnerLoop(objective, mj.Rule(lambda *_: jnp.int32(0), descend), steps)

    def trained(params, x):
        data = mj.Batch(params["x"], params.get("y", labels))
        start = optax.tree.cast(network.init(start_key, data.x), data.x.dtype)
        return network.apply(loop.run(start, data, start_key, rule_params=params["log_rates"]).weights, x)[0]

    def loss(params, batch, key):
        logits = trained(params, batch.x)
        return mj.losses.cross_entropy(logits, batch.y), mj.Aux({"accuracy": mj.losses.accuracy(logits, batch.y)})

    return mj.Learner(init=init, loss=loss), trained


def digits(split):
    batch = mj.data.examples("mnist", split)
    return batch._replace(x=(batch.x - np.float32(MEAN)) / np.float32(DEVIATION))


def distilled(trial, name, pictures, soft, model=SMOOTH, rate=0.5):
    learner, trained = distillation(model, jax.random.key(trial.seed), 10, pictures, soft=soft, rate=rate)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adam(optax.cosine_decay_schedule(OUTER_RATE, trial.steps or STEPS), b2=0.99),
        optax.masked(optax.scale(0.1), lambda params: {part: part != "x" for part in params}),
    )
    run = trial.train(name, mj.Setup(learner, mj.data.minibatches(digits("train"), BATCH), optimizer, STEPS, 1))
    x, test = run.params["x"], digits("test")
    if name == "10-hard":
        FIGURES["pictures"] = mj.plots.contact_sheet({"the digits 0 to 9, distilled": (0.5 + x / (5 * x.std()))[None]})
    return mj.Score("accuracy", np.asarray(jax.jit(trained)(run.params, test.x).argmax(-1) == test.y))


SCHEDULE = [f"real batches of {BATCH}, not 1,024", f"Adam at {OUTER_RATE}, with a cosine decay and clipping"]
DEVIATIONS = ["tanh, mean pools and LeCun's initialisation", *SCHEDULE]
RELU = {"model": mj.models.LeNet(), "rate": 0.1}
ROWS = {
    f"mnist-{name}": Row(partial(distilled, name=name, **settings), published, deviations=deviations)
    for name, settings, published, deviations in [
        ("10-hard", {"pictures": 10, "soft": False}, 94, DEVIATIONS),
        ("10-soft", {"pictures": 10, "soft": True}, 96, DEVIATIONS),
        ("5-soft", {"pictures": 5, "soft": True}, 92, DEVIATIONS),
        ("10-hard-relu", {"pictures": 10, "soft": False, **RELU}, 94, SCHEDULE),
    ]
}

if __name__ == "__main__":
    main(__file__, ROWS, lambda results: FIGURES)
