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
    "narrow-stock": Workload("maml", 8, 5, 5, 5, 3, 32, 3, 16, True, stock=True),
    "wide-pooled": Workload("maml", 6, 10, 2, 3, 3, 44, 3, 48, True),
    "odd-strided": Workload("maml", 10, 8, 3, 5, 2, 40, 1, 40, False),
}


class Network(NamedTuple):
    """One second-order meta-gradient of another model, as a user would write it. ResNet-12 is metajax's own."""

    kind: str
    tasks: int
    steps: int
    examples: int  # in the support set, and as many queries
    width: int
    layers: int = 0
    length: int = 0  # of a sequence, or of a picture's side


WORDS, WAYS, HEADS, RANK = 256, 5, 4, 8
NETWORKS = {
    "transformer": Network("transformer", 4, 3, 4, 128, 4, 128),
    "lora": Network("lora", 4, 3, 4, 128, 4, 128),  # adapters on every dense layer of a frozen transformer
    "sine": Network("sine", 8, 3, 1_024, 128, 4),
    "lstm": Network("lstm", 8, 3, 20, 128, length=32),
    "resnet12": Network("resnet12", 2, 2, 10, 32, length=32),
    "group-norm": Network("group-norm", 4, 3, 25, 16, 3, 32),  # 5x5 kernels of 16, 32 and 48 channels
    # Chosen after all tuning.
    "untuned-transformer": Network("transformer", 6, 2, 10, 96, 3, 48),
    "untuned-sine": Network("sine", 4, 2, 2_304, 192, 3),
}

# Whole outer steps, with sampling and Adam.
SINUSOID_TASKS, SINUSOID_POINTS = 25, 10
# The paper's 784-20-10 network on batches of 128, one truncation of each problem.
LSTM_PROBLEMS, LSTM_UNROLL = 2, 20
NAMES = [*CONVOLUTIONAL, *NETWORKS, "sinusoid", "lstm-optimizer"]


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


def peer_of(name):
    """A stock module on our side has the same peer as Conv4."""
    return name.removesuffix("-stock") if name.removesuffix("-stock") in NAMES else name


def peer_variants(name, gpu=False):
    second_order = name not in CONVOLUTIONAL or CONVOLUTIONAL[name].method == "maml"
    if name == "lstm-optimizer":
        variants = ["nn.LSTM", "nn.LSTMCell"]
    elif name in NETWORKS:
        kind = NETWORKS[name].kind
        variants = ["loop", *["vmap"] * (kind != "lstm"), *["channels-last"] * (kind in ("resnet12", "group-norm"))]
        variants += ["compiled"] * (gpu and kind != "lstm")
    else:
        variants = ["loop", "vmap", *["channels-last"] * (name != "sinusoid")]
        variants += ["compiled"] * (gpu and second_order and name != "sinusoid")
        variants += ["higher", "torchopt"] * (second_order and not gpu)  # a CUDA graph removes their overhead
    return [f"{variant}, CUDA graph" for variant in variants] if gpu else variants


def variants_for_each_core(name, cores):
    """Those that are also run as one single-threaded process on each core, with an equal share of the tasks."""
    w = CONVOLUTIONAL.get(name) or NETWORKS.get(name)
    if not w or w.tasks % cores:
        return []
    return [variant for variant in peer_variants(name) if variant not in ("higher", "torchopt")]
