"""PyTorch's side: a plain loop, channels-last, `torch.vmap`, higher and TorchOpt; on a GPU, CUDA graphs."""

import math
from functools import partial

import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch_models import conv4, network
from workloads import (
    CONVOLUTIONAL,
    LSTM_PROBLEMS,
    LSTM_UNROLL,
    METRIC,
    NETWORKS,
    RATE,
    REPTILE_BATCH,
    SINUSOID_POINTS,
    SINUSOID_TASKS,
)


def adapting(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def plain(model, loss, steps, tasks, second_order=True):
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        fast = adapting(model)
        for _ in range(steps):
            value = loss(func.functional_call(model, fast, support_x), support_y)
            slopes = torch.autograd.grad(value, tuple(fast.values()), create_graph=second_order)
            fast = {name: fast[name].add(slope, alpha=-RATE) for name, slope in zip(fast, slopes, strict=True)}
        loss(func.functional_call(model, fast, query_x), query_y).backward()


def summed_loss(model, loss, steps, weights, tasks, second_order=True):
    def objective(weights, x, y):
        return loss(func.functional_call(model, weights, x), y)

    def query_loss(support_x, support_y, query_x, query_y):
        fast = weights
        for _ in range(steps):
            with torch.set_grad_enabled(second_order):
                slopes = func.grad(objective)(fast, support_x, support_y)
            fast = {name: fast[name].add(slopes[name], alpha=-RATE) for name in fast}
        return objective(fast, query_x, query_y)

    return torch.vmap(query_loss)(*tasks).sum()


def vectorised(model, loss, steps, tasks, second_order=True):
    summed_loss(model, loss, steps, adapting(model), tasks, second_order).backward()


def compiled(model, loss, steps, tasks):
    """`torch.compile` cannot differentiate twice, so it gets a traced graph that has both derivatives."""
    weights = {name: weight.detach() for name, weight in adapting(model).items()}
    gradient = func.grad(partial(summed_loss, model, loss, steps))
    graph = make_fx(lambda weights, tasks: gradient(weights, tasks))(weights, tasks)
    return torch.no_grad()(partial(torch.compile(graph, dynamic=False), weights, tasks))


def by_higher(model, loss, steps, tasks):
    import higher

    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (fast, inner):
            for _ in range(steps):
                inner.step(loss(fast(support_x), support_y))
            loss(fast(query_x), query_y).backward()


def by_torchopt(model, loss, steps, tasks):
    import torchopt

    initial = torchopt.extract_state_dict(model, by="reference")
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        inner = torchopt.MetaSGD(model, RATE)
        for _ in range(steps):
            inner.step(loss(model(support_x), support_y))
        loss(model(query_x), query_y).backward()
        torchopt.recover_state_dict(model, initial)


def each_task(function, variant, tasks):
    """The sum of `function` over the tasks."""
    if variant == "vmap":
        return torch.vmap(function, randomness="different")(*tasks).sum(0)
    return sum(function(*task) for task in zip(*tasks, strict=True))


def metric(model, w, variant, tasks):
    def query_loss(support_x, _, query_x, query_y):
        support, query = model(torch.cat([support_x, query_x])).split([len(support_x), len(query_x)])
        if w.method == "protonet":
            centres = support.unflatten(0, (-1, w.ways)).mean(0)
            logits = 2 * query @ centres.T - centres.square().sum(1)
        else:
            cosines = functional.normalize(query) @ functional.normalize(support).T
            logits = (10 * cosines).unflatten(1, (-1, w.ways)).logsumexp(1)
        loss = functional.cross_entropy(logits, query_y)
        if variant != "vmap":
            loss.backward()  # now, while this task's activations are in cache
        return loss

    total = each_task(query_loss, variant, tasks)
    if variant == "vmap":
        total.backward()


def reptile(model, w, variant, tasks):
    def objective(weights, x, y):
        return functional.cross_entropy(func.functional_call(model, weights, x), y)

    def slopes(weights, x, y):
        if variant == "vmap":
            return func.grad(objective)(weights, x, y).values()
        weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        return torch.autograd.grad(objective(weights, x, y), tuple(weights.values()))

    def adapted(x, y, *_):
        fast = model.state_dict()
        for rows in torch.rand(len(x)).argsort().split(REPTILE_BATCH)[: w.steps]:
            moves = zip(fast.items(), slopes(fast, x[rows], y[rows]), strict=True)
            fast = {name: weight.add(slope, alpha=-RATE) for (name, weight), slope in moves}
        return torch.cat([weight.flatten() for weight in fast.values()])

    each_task(adapted, variant, tasks)


MAML = {"loop": plain, "channels-last": plain, "vmap": vectorised, "higher": by_higher, "torchopt": by_torchopt}


def second_order(model, loss, steps, tasks, variant):
    return (
        compiled(model, loss, steps, tasks)
        if variant == "compiled"
        else partial(MAML[variant], model, loss, steps, tasks)
    )


def other_network(w, variant):
    model, loss, x, y = network(w)
    model = model.to(memory_format=torch.channels_last) if variant == "channels-last" else model
    return second_order(model, loss, w.steps, [x, y, x, y], variant), 1


def convolutional(w, variant):
    model, tasks = conv4(w), []
    if variant == "channels-last":
        model = model.to(memory_format=torch.channels_last)
    for each in (w.shots, w.queries):
        x = torch.randn(w.tasks, w.ways * each, w.channels, w.size, w.size)
        tasks += [x, torch.arange(w.ways).repeat(w.tasks, each)]
    if w.method in (*METRIC, "reptile"):
        return partial(metric if w.method in METRIC else reptile, model, w, variant, tasks), 1
    if w.method == "fomaml":
        return partial(MAML[variant], model, functional.cross_entropy, w.steps, tasks, second_order=False), 1
    return second_order(model, functional.cross_entropy, w.steps, tasks, variant), 1


def sinusoid(variant):
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=on_gpu())

    def step():
        amplitude, phase = torch.rand(2, SINUSOID_TASKS, 1, 1)
        x = torch.rand(2, SINUSOID_TASKS, SINUSOID_POINTS, 1) * 10 - 5
        y = (0.1 + 4.9 * amplitude) * torch.sin(x - math.pi * phase)
        optimizer.zero_grad()
        MAML[variant](model, functional.mse_loss, 1, (x[0], y[0], x[1], y[1]))
        optimizer.step()

    return step, 1


def lstm_optimizer(variant):
    fused = variant == "nn.LSTM"
    lstm = nn.LSTM(2, 20, 2) if fused else nn.ModuleList([nn.LSTMCell(2, 20), nn.LSTMCell(20, 20)])
    output = nn.Linear(20, 1, bias=False)
    optimizer = torch.optim.Adam([*lstm.parameters(), *output.parameters()], 1e-3, fused=True, capturable=on_gpu())
    images, labels, sizes = torch.rand(1_000, 784), torch.arange(1_000) % 10, [784 * 20, 20, 20 * 10, 10]

    def slope_at(theta):
        theta, chosen = theta.detach().requires_grad_(), torch.randint(1_000, (128,))
        w1, b1, w2, b2 = theta.split(sizes)
        logits = torch.addmm(b2, torch.addmm(b1, images[chosen], w1.view(784, 20)).sigmoid(), w2.view(20, 10))
        return torch.autograd.grad(functional.cross_entropy(logits, labels[chosen]), theta)[0]

    def recur(x, state):
        if fused:
            x, state = lstm(x[None], state)
            return x[0], state
        first = lstm[0](x, state and state[0])
        second = lstm[1](first[0], state and state[1])
        return second[0], (first, second)

    def step():
        optimizer.zero_grad()
        for _ in range(LSTM_PROBLEMS):
            theta, state, total = 0.01 * torch.randn(sum(sizes)), None, 0
            slope = slope_at(theta)
            for _ in range(LSTM_UNROLL):
                features = [slope.abs().clamp(min=math.exp(-10)).log() / 10, (math.exp(10) * slope).clamp(-1, 1)]
                x, state = recur(torch.stack(features, 1), state)
                theta = theta + 0.1 * output(x)[:, 0]
                slope = slope_at(theta)
                total = total + slope @ theta  # the loss's derivative, without a second backward pass
            total.backward()
        optimizer.step()

    return step, 1


def on_gpu():
    return torch.get_default_device().type == "cuda"


def replayed(call):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda keep=call: (graph.replay(), torch.cuda.synchronize())  # the graph needs the call's tensors alive


def prepare(name, variant, processes=1):
    """With several `processes`, this is one of them, on one thread and its share of the tasks."""
    if processes > 1:
        torch.set_num_threads(1)
    variant, _, graph = variant.partition(", ")
    if graph:
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
        torch.backends.cudnn.benchmark = True
    if w := CONVOLUTIONAL.get(name) or NETWORKS.get(name):
        share = w._replace(tasks=w.tasks // processes)
        call, steps = convolutional(share, variant) if name in CONVOLUTIONAL else other_network(share, variant)
    else:
        call, steps = globals()[name.replace("-", "_")](variant)
    return replayed(call) if graph else call, steps
