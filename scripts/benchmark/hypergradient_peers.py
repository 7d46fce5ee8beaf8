"""PyTorch's side of hypergradient.py: functional code with no library in between, on one thread or on all."""

import itertools
import multiprocessing

import torch
from hypergradient import DECAYS, INNER_STEPS, RATE, SOLVER_STEPS, inputs
from torch.autograd import grad
from torch.nn import functional

LAYOUTS = {"plain": torch.contiguous_format, "channels-last": torch.channels_last}


def lenet(weights, x):
    """`weights` has each layer's bias and then its kernel."""
    (b0, k0), (b1, k1), *dense = zip(weights[::2], weights[1::2], strict=True)
    x = functional.max_pool2d(functional.conv2d(x, k0, b0, padding=2), 2).relu()
    x = functional.max_pool2d(functional.conv2d(x, k1, b1), 2).relu().permute(0, 2, 3, 1).flatten(1)
    for bias, kernel in dense[:-1]:
        x = torch.addmm(bias, x, kernel).relu()
    return torch.addmm(dense[-1][0], x, dense[-1][1])


def distillation(learned, fixed):
    (log_rates, pictures), weights, (x, y) = learned, fixed["start"], fixed["real"]
    for rate in log_rates.exp():
        slopes = grad(functional.cross_entropy(lenet(weights, pictures), torch.arange(10)), weights, create_graph=True)
        weights = [w.addcmul(rate, slope, value=-1) for w, slope in zip(weights, slopes, strict=True)]
    return grad(functional.cross_entropy(lenet(weights, x), y), learned)


def reweighting(weights, fixed):
    """The batch's forward pass is made once, for both gradients. A step at ε = 0 moves nothing, so none is taken."""
    (x, y), (trusted_x, trusted_y) = fixed["train"], fixed["trusted"]
    each = functional.cross_entropy(lenet(weights, x), y, reduction="none")
    epsilon = torch.zeros(len(y), requires_grad=True)
    slopes = grad(each, weights, epsilon, create_graph=True)
    wanted = grad(functional.cross_entropy(lenet(weights, trusted_x), trusted_y), weights)
    helps = grad(slopes, epsilon, wanted, retain_graph=True)[0].relu()
    return grad(each, weights, helps / helps.sum())


def logistic_loss(weights, x, y):
    """With the classes first, which is over three times as fast as `x @ weights` and faster than `linear`."""
    return functional.cross_entropy((weights @ x.T)[None], y[None])


def decay(learned, fixed, implicit):
    (x, y), (validation_x, validation_y), decays = fixed["train"], fixed["validation"], learned[0].exp()

    def slope(weights, keep):
        data = grad(logistic_loss(weights, x, y), weights, create_graph=keep)[0]
        with torch.set_grad_enabled(keep):
            return data.addcmul(decays, weights)

    weights = torch.zeros(10, x.shape[1], requires_grad=True)
    for _ in range(INNER_STEPS):
        weights = weights.add(slope(weights, not implicit), alpha=-RATE)
        weights = weights.detach().requires_grad_() if implicit else weights
    loss = logistic_loss(weights, validation_x, validation_y)
    if not implicit:
        return grad(loss, learned)
    at_end = slope(weights, True)
    solved = conjugate_gradients(lambda v: grad(at_end, weights, v, retain_graph=True)[0], grad(loss, weights)[0])
    return grad(at_end, learned, -solved)


def conjugate_gradients(times, target):
    solved, residual, direction, squared = torch.zeros_like(target), target, target, target.square().sum()
    for _ in range(SOLVER_STEPS):
        image = times(direction)
        size = squared / (direction * image).sum()
        solved, residual = solved + size * direction, residual - size * image
        previous, squared = squared, residual.square().sum()
        direction = residual + squared / previous * direction
    return solved


def variants(name):
    layouts = ["plain"] if name in DECAYS else LAYOUTS
    return [f"{layout}, threads={n}" for layout, n in itertools.product(layouts, {1, multiprocessing.cpu_count()})]


def prepare(name, variant):
    layout, threads = variant.split(", threads=")
    torch.set_num_threads(int(threads))
    torch.set_flush_denormal(True)  # as XLA does

    def order(is_kernel):
        return (3, 2, 0, 1) if is_kernel else (0, 3, 1, 2)

    def tensor(array, is_kernel=False):
        array = torch.tensor(array)
        return array.permute(order(is_kernel)).clone(memory_format=LAYOUTS[layout]) if array.ndim == 4 else array

    def parameters(tree):
        """In the order in which JAX lists them."""
        found = []
        for key, part in sorted(tree.items()):
            found += parameters(part) if isinstance(part, dict) else [tensor(part, key == "kernel").requires_grad_()]
        return found

    learned, fixed = inputs(name)
    learned = parameters(learned)
    fixed = {key: parameters(part) if key == "start" else [*map(tensor, part)] for key, part in fixed.items()}
    optimizer = torch.optim.Adam(learned, 1e-4, fused=True)
    gradient = {"distillation": distillation, "reweighting": reweighting}.get(
        name, lambda *arguments: decay(*arguments, implicit=DECAYS[name][2])
    )

    def step():
        grads = gradient(learned, fixed)
        for parameter, each in zip(learned, grads, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(each)  # fused Adam needs the parameter's layout
        optimizer.step()
        return grads

    def as_vector(grads):
        back = torch.tensor(order(name == "reweighting")).argsort().tolist()
        return torch.cat([(g.permute(back) if g.ndim == 4 else g).flatten() for g in grads]).numpy()

    return step, as_vector
