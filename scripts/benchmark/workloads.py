"""What is timed: float32, random inputs, the same shapes on both sides."""

from typing import NamedTuple

RATE = 0.01  # of the inner SGD
REPTILE_BATCH = 10
METRIC = ("protonet", "matching")


class Workload(NamedTuple):
    """One meta-gradient of a Conv4 with transductive batch norm, which is what the peers compute."""

    method: str
    tasks: int
    ways: int
    shots: int
    queries: int  # of each class
    steps: int
    size: int
    channels: int
    filters: int
    pooled: bool  # or else strided, with a spatial mean at the end
    stock: bool = False  # on metajax's side, a module of plain nn.Conv, nn.BatchNorm and nn.max_pool


SECOND_ORDER = {
    "omniglot-5w1s": Workload("maml", 32, 5, 1, 1, 1, 28, 1, 64, False),
    "omniglot-20w1s": Workload("maml", 16, 20, 1, 1, 5, 28, 1, 64, False),
    "cifar-5w5s": Workload("maml", 4, 5, 5, 15, 5, 32, 3, 32, True),
    "mini-5w1s": Workload("maml", 4, 5, 1, 15, 5, 84, 3, 32, True),
}
CONVOLUTIONAL = {
    **SECOND_ORDER,
    **{f"{name}-stock": SECOND_ORDER[name]._replace(stock=True) for name in ("omniglot-5w1s", "cifar-5w5s")},
    "cifar-5w5s-first-order": SECOND_ORDER["cifar-5w5s"]._replace(method="fomaml"),
    "omniglot-protonet": Workload("protonet", 2, 60, 1, 5, 0, 28, 1, 64, True),
    "omniglot-matching": Workload("matching", 8, 20, 1, 2, 0, 28, 1, 64, True),
    "omniglot-reptile": Workload("reptile", 4, 5, 10, 1, 5, 28, 1, 64, False),
    # Chosen after all tuning.
    "untuned-pooled": Workload("maml", 6, 10, 2, 3, 3, 44, 3, 48, True),
    "untuned-strided": Workload("maml", 10, 8, 3, 5, 2, 40, 1, 40, False),
}

# Whole outer steps, with sampling and Adam.
SINUSOID_TASKS, SINUSOID_POINTS = 25, 10
# The paper's 784-20-10 network on batches of 128, one truncation of each problem.
LSTM_PROBLEMS, LSTM_UNROLL = 2, 20
NAMES = [*CONVOLUTIONAL, "sinusoid", "lstm-optimizer"]


def floor_flops(name):
    """Of the convolutions, done directly. A gradient costs three passes, and its derivative six more."""
    if (w := CONVOLUTIONAL.get(name)) is None:
        return None
    side, layers = w.size, []
    for inputs in (w.channels, *(w.filters,) * 3):
        halved = side // 2 if w.pooled else (side + 1) // 2
        layers.append(18 * inputs * w.filters * (side if w.pooled else halved) ** 2)
        side = halved
    gradient = 2 * layers[0] + 3 * sum(layers[1:])  # images need no gradient
    step = gradient + (2 * layers[0] + 6 * sum(layers[1:])) * (w.method == "maml")
    support, queries = w.ways * w.shots, w.ways * w.queries
    if w.method == "reptile":
        return w.tasks * w.steps * REPTILE_BATCH * gradient
    return w.tasks * (queries * gradient + support * (gradient if w.method in METRIC else w.steps * step))


def peer_variants(name, gpu):
    if name == "lstm-optimizer":
        variants = ["nn.LSTM", "nn.LSTMCell"]
    else:
        method = CONVOLUTIONAL[name].method if name in CONVOLUTIONAL else "maml"
        variants = ["loop", "vmap", *["channels-last"] * (name != "sinusoid")]
        variants += ["higher", "torchopt"] * (method == "maml" and not gpu)  # a CUDA graph removes their overhead
    return [f"{variant}, CUDA graph" for variant in variants] if gpu else variants
