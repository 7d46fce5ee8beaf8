"""A step of MAML with TRPO on 2D navigation, in PyTorch. It computes what `mj.maml_rl` and `mj.trpo` do.

All tasks are rolled out together. Each task's graph is built once, and kept for all the products with the curvature.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd import grad

FOLDS, RIDGE = 4, 1e-4
VARIANTS = [(product, threads) for product in ("double backward", "Gauss-Newton") for threads in (False, True)]


def means(weights, x, affine=torch.addmm):
    w0, b0, w1, b1, w2, b2, _ = weights
    return affine(b2, affine(b1, affine(b0, x, w0).relu_(), w1).relu_(), w2)


def log_probability(mean, log_deviation, choices):
    return -(((choices - mean) / log_deviation.exp()) ** 2 / 2 + log_deviation).sum(-1)


@torch.no_grad()
def explore(each_tasks_weights, goals, noise):
    """For each task: observations, choices, their log probabilities, advantages and which steps were taken."""
    weights = [torch.stack([torch.atleast_2d(w) for w in same]) for same in zip(*each_tasks_weights, strict=True)]
    tasks, steps, episodes, _ = noise.shape
    position, running, records = torch.zeros(tasks, episodes, 2), torch.ones(tasks, episodes, dtype=torch.bool), []
    for shift in (noise * weights[-1].exp()[:, None]).unbind(1):
        choice = means(weights, position, torch.baddbmm) + shift
        reached = position + 0.1 * choice.clamp(-1, 1)
        away = reached - goals[:, None]
        records.append((position, choice, -away.norm(dim=-1) * running, running))
        running = running & (away.abs().amax(-1) >= 0.01)
        position = torch.where(running[..., None], reached, position)
    x, choices, rewards, running = (torch.stack(column, 1) for column in zip(*records, strict=True))
    to_go = rewards.flip(1).cumsum(1).flip(1)
    time = torch.linspace(-1, 1, steps)[:, None, None] ** torch.arange(4)
    features = torch.cat([time.expand(tasks, steps, episodes, 4), x, x**2], -1) * running[..., None]
    fold = torch.nn.functional.one_hot(torch.arange(episodes) % FOLDS, FOLDS).float()
    gram = torch.einsum("ef,keij->kfij", 1 - fold, torch.einsum("ktei,ktej->keij", features, features))
    target = torch.einsum("ef,kei->kfi", 1 - fold, torch.einsum("ktei,kte->kei", features, to_go))
    fitted = torch.linalg.solve(gram + torch.eye(8) * RIDGE * (gram + 1), target)
    advantages = to_go - (features * (fold @ fitted)[:, None]).sum(-1)
    old = -(noise**2 / 2 + weights[-1][:, None]).sum(-1)
    return list(zip(x.flatten(1, 2), choices, old, advantages, running, strict=True))


def loss(weights, experience, earlier_actions):
    x, choices, old, advantages, running = experience
    mean = means(weights, x).view_as(choices)
    log_ratios = (log_probability(mean, weights[-1], choices) - old) * running
    gains = log_ratios.expm1() * advantages
    if earlier_actions:
        gains = gains * (log_ratios.cumsum(0) - log_ratios).exp()
    return -gains.sum(0).mean(), mean


def divergence(mean, log_deviation, old_mean, old_log_deviation, running):
    wider, shift = old_log_deviation - log_deviation, (old_mean - mean) / log_deviation.exp()
    return (((shift**2 + (2 * wider).expm1()) / 2 - wider).sum(-1) * running).sum() / running.sum()


def flat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def prepare(variant, problem, *, rate, bound, damping, solver_steps):
    """A function that returns the step's update as one vector, and how many lengths it tried."""
    product, thread_a_core = variant
    start, goals, noises = ([torch.tensor(a) for a in problem[name]] for name in ("weights", "goals", "noise"))
    goals, tasks = torch.stack(goals), range(len(goals))
    pool = ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=[1])
    each = pool.map if thread_a_core else map

    def unflat(vector):
        return [part.view_as(w) for part, w in zip(vector.split([w.numel() for w in start]), start, strict=True)]

    def adapted(weights, experience, differentiable):
        grads = grad(loss(weights, experience, True)[0], weights, create_graph=differentiable)
        return [w - rate * g for w, g in zip(weights, grads, strict=True)]

    def linearised(theta, phi, experience):
        """The task's meta-gradient, its policy, and the product with its curvature."""
        value, mean = loss(phi, experience, False)
        outputs, running = (mean, phi[-1]), experience[-1]
        old = [output.detach() for output in outputs]
        if product == "double backward":
            slope = grad(divergence(*outputs, *old, running), theta, create_graph=True)
            times = lambda v: grad(slope, theta, v, retain_graph=True)  # noqa: E731
        else:
            dummies = [torch.zeros_like(output, requires_grad=True) for output in outputs]
            pulled = grad(outputs, theta, dummies, create_graph=True)
            precision = running[..., None] / running.sum() / (2 * old[1]).exp()

            def times(v):
                moved, widened = grad(pulled, dummies, v, retain_graph=True)
                return grad(outputs, theta, (precision * moved, 2 * widened), retain_graph=True)

        return flat(grad(value, theta, retain_graph=True)), old, times

    def step():
        theta = [w.clone().requires_grad_() for w in start]
        inner = explore([theta] * len(tasks), goals, noises[0])
        phis = list(each(lambda i: adapted(theta, inner[i], True), tasks))
        outer = explore(phis, goals, noises[1])
        grads, olds, products = zip(*each(lambda i: linearised(theta, phis[i], outer[i]), tasks), strict=True)
        gradient = sum(grads) / len(tasks)
        x, residual, direction = torch.zeros_like(gradient), gradient, gradient
        for _ in range(solver_steps):
            v = unflat(direction)
            image = sum(each(lambda times, v=v: flat(times(v)), products)) / len(tasks) + damping * direction
            squared = residual @ residual
            size = squared / (direction @ image)
            x, residual = x + size * direction, residual - size * image
            direction = residual + residual @ residual / squared * direction
        update = -(2 * bound / (x @ gradient)).sqrt() * x

        def measured(i):
            phi = adapted(moved, inner[i], False)
            with torch.no_grad():
                value, mean = loss(phi, outer[i], False)
                return torch.stack([value, divergence(mean, phi[-1], *olds[i], outer[i][-1])])

        for tried in range(1, 16):
            moved = [w.requires_grad_() for w in unflat(flat(start) + update)]
            value, distance = sum(each(measured, tasks)) / len(tasks)
            if value < 0 and distance <= bound:
                return update.numpy(), tried
            update = 0.8 * update
        return 0 * update.numpy(), tried

    return step
