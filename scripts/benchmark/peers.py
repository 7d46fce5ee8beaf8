"""PyTorch's side: a plain loop, channels-last, `torch.vmap`, higher and TorchOpt."""

import math
from functools import partial

import torch
from torch import func, nn
from torch.nn import functional
from workloads import CONVOLUTIONAL, LSTM_PROBLEMS, LSTM_UNROLL, RATE, SINUSOID_POINTS, SINUSOID_TASKS


def conv4(w):
    model = nn.Sequential()
    for block in range(4):
        inputs = w.filters if block else w.channels
        model.append(nn.Conv2d(inputs, w.filters, 3, stride=1 if w.pooled else 2, padding=1, bias=False))
        model.append(nn.BatchNorm2d(w.filters, track_running_stats=False))
        model.extend([nn.MaxPool2d(2), nn.ReLU()] if w.pooled else [nn.ReLU()])  # pooling first is faster
    model.extend([nn.Flatten()] if w.pooled else [nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    features = w.filters * ((w.size // 16) ** 2 if w.pooled else 1)
    return model if w.method == "protonet" else model.append(nn.Linear(features, w.ways))


def plain(model, loss, steps, tasks, second_order=True):
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        fast = dict(model.named_parameters())
        for _ in range(steps):
            value = loss(func.functional_call(model, fast, support_x), support_y)
            slopes = torch.autograd.grad(value, tuple(fast.values()), create_graph=second_order)
            fast = {name: fast[name].add(slope, alpha=-RATE) for name, slope in zip(fast, slopes, strict=True)}
        loss(func.functional_call(model, fast, query_x), query_y).backward()


def vectorised(model, loss, steps, tasks):
    def objective(weights, x, y):
        return loss(func.functional_call(model, weights, x), y)

    def query_loss(support_x, support_y, query_x, query_y):
        fast = dict(model.named_parameters())
        for _ in range(steps):
            slopes = func.grad(objective)(fast, support_x, support_y)
            fast = {name: fast[name].add(slopes[name], alpha=-RATE) for name in fast}
        return objective(fast, query_x, query_y)

    torch.vmap(query_loss)(*tasks).mean().backward()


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


def prototypes(model, loss, ways, tasks):
    for support_x, _, query_x, query_y in zip(*tasks, strict=True):
        support, query = model(torch.cat([support_x, query_x])).split([len(support_x), len(query_x)])
        centres = support.unflatten(0, (-1, ways)).mean(0)
        loss(-torch.cdist(query, centres).square(), query_y).backward()


MAML = {"loop": plain, "channels-last": plain, "vmap": vectorised, "higher": by_higher, "torchopt": by_torchopt}


def convolutional(w, variant):
    model, tasks = conv4(w), []
    if variant == "channels-last":
        model = model.to(memory_format=torch.channels_last)
    for each in (w.shots, w.queries):
        x = torch.randn(w.tasks, w.ways * each, w.channels, w.size, w.size)
        tasks += [x, torch.arange(w.ways).repeat(w.tasks, each)]
    if w.method == "protonet":
        return partial(prototypes, model, functional.cross_entropy, w.ways, tasks), 1
    method = MAML[variant] if w.method == "maml" else partial(plain, second_order=False)
    return partial(method, model, functional.cross_entropy, w.steps, tasks), 1


def sinusoid(variant):
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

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
    optimizer = torch.optim.Adam([*lstm.parameters(), *output.parameters()], 1e-3, fused=True)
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


def prepare(name, variant):
    if name in CONVOLUTIONAL:
        return convolutional(CONVOLUTIONAL[name], variant)
    return globals()[name.replace("-", "_")](variant)
