"""What is timed: float32, random inputs, the same shapes on both sides."""

from typing import NamedTuple

RATE = 0.01  # of the inner SGD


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
    "omniglot-5w1s-stock": SECOND_ORDER["omniglot-5w1s"]._replace(stock=True),
    "cifar-5w5s-stock": SECOND_ORDER["cifar-5w5s"]._replace(stock=True),
    "cifar-5w5s-first-order": SECOND_ORDER["cifar-5w5s"]._replace(method="fomaml"),
    "omniglot-protonet": Workload("protonet", 2, 60, 1, 5, 0, 28, 1, 64, True),
}

# Whole outer steps, with sampling and Adam.
SINUSOID_TASKS, SINUSOID_POINTS = 25, 10
# The paper's 784-20-10 network on batches of 128, one truncation of each problem.
LSTM_PROBLEMS, LSTM_UNROLL = 2, 20
NAMES = [*CONVOLUTIONAL, "sinusoid", "lstm-optimizer"]


def peer_variants(name):
    if name == "sinusoid":
        return ["loop", "vmap", "higher", "torchopt"]
    if name == "lstm-optimizer":
        return ["nn.LSTM", "nn.LSTMCell"]
    second_order = CONVOLUTIONAL[name].method == "maml"
    return ["loop", "channels-last", *(["vmap", "higher", "torchopt"] if second_order else [])]
