"""metajax's side, on the public API. Each entry returns a function to time, and how many steps it takes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax_models import GroupNormed, Lstm, Sine, StockConv4, Transformer
from workloads import (
    CONVOLUTIONAL,
    LSTM_PROBLEMS,
    LSTM_UNROLL,
    METRIC,
    NETWORKS,
    RANK,
    RATE,
    REPTILE_BATCH,
    SINUSOID_POINTS,
    SINUSOID_TASKS,
    WAYS,
    WORDS,
)

import metajax as mj

mj.use_all_cores()


def learner_for(w):
    outputs = None if w.method in METRIC else w.ways
    model = StockConv4(w) if w.stock else mj.models.Conv4(outputs, w.filters, w.pooled, spatial_mean=not w.pooled)
    options = {"ways": w.ways} if w.method in METRIC else {"inner": optax.sgd(RATE), "steps": w.steps}
    options |= {"batch_size": REPTILE_BATCH} if w.method == "reptile" else {}
    return getattr(mj, w.method)(model, norm="transductive", **options)


def convolutional(w):
    def batch(seed, each):
        x = jax.random.normal(jax.random.key(seed), (w.tasks, w.ways * each, w.size, w.size, w.channels))
        return mj.Batch(x, jnp.tile(jnp.arange(w.ways), (w.tasks, each)), ways=w.ways)

    return learner_for(w), mj.Episode(batch(1, w.shots), batch(2, w.queries))


def other_network(w):
    key, rows = jax.random.key(0), (w.tasks, w.examples)
    tokens, classes = jax.random.randint(key, (*rows, w.length), 0, WORDS), jax.random.randint(key, rows, 0, WAYS)
    pictures = mj.Batch(jax.random.normal(key, (*rows, w.length, w.length, 3)), classes)
    points = mj.Batch(*(jax.random.normal(key, (*rows, width)) for width in (2, 3)))
    low_rank = {"adapt": mj.adapters.low_rank(RANK, "Dense*"), "learn": None}
    model, batch, options = {
        "transformer": (Transformer(w), mj.Batch(tokens, tokens), {}),
        "lora": (Transformer(w), mj.Batch(tokens, tokens), low_rank),
        "sine": (Sine(w), points, {"loss": mj.losses.mse}),
        "lstm": (Lstm(w), mj.Batch(tokens, classes), {}),
        "resnet12": (mj.models.ResNet12(WAYS, [w.width << i for i in range(4)]), pictures, {"norm": "transductive"}),
        "group-norm": (GroupNormed(w), pictures, {}),
    }[w.kind]
    return mj.maml(model, inner=optax.sgd(RATE), steps=w.steps, **options), mj.Episode(batch, batch)


def problem(name):
    """A learner, and a batch of episodes."""
    return convolutional(CONVOLUTIONAL[name]) if name in CONVOLUTIONAL else other_network(NETWORKS[name])


def meta_gradient(learner, episodes):
    key = jax.random.key(0)
    params = jax.jit(learner.init)(key, jax.tree.map(lambda a: a[0], episodes))
    gradient = jax.jit(mj.meta_grad(learner))
    return lambda: jax.block_until_ready(gradient(params, episodes, key)), 1


def sinusoid(steps=100):
    learner = mj.maml(mj.models.MLP(), mj.losses.mse, optax.sgd(RATE))
    tasks, optimizer = mj.data.sinusoids(SINUSOID_POINTS, SINUSOID_POINTS), optax.adam(1e-3)

    def step(carry, key):
        params, moments = carry
        grads, _ = mj.meta_grad(learner)(params, jax.vmap(tasks.sample)(jax.random.split(key, SINUSOID_TASKS)), key)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), None

    key = jax.random.key(0)
    params = learner.init(key, tasks.sample(key))
    run = jax.jit(lambda params: jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(key, steps)))
    return lambda: jax.block_until_ready(run(params)), steps


def lstm_optimizer():
    key, optimizer = jax.random.key(0), optax.adam(1e-3)
    examples = mj.Batch(jax.random.uniform(key, (1_000, 784)), jnp.arange(1_000) % 10)
    problem = mj.optimizers.problems.supervised(mj.models.MLP(10, (20,), nn.sigmoid), examples)
    learner = mj.learn_to_optimize(mj.optimizers.lstm(), problem, unroll=LSTM_UNROLL)
    keys = jax.random.split(key, LSTM_PROBLEMS)
    instances, params = jax.vmap(problem.sample)(keys), learner.init(key, problem.sample(key))
    carry = jax.vmap(learner.init_carry, (None, 0, 0))(params, instances, keys)

    @jax.jit
    def step(params, moments, instances, carry):
        grads, aux = mj.meta_grad(learner)(params, instances, key, carry=carry)
        return optimizer.update(grads, moments), aux.carry

    return lambda: jax.block_until_ready(step(params, optimizer.init(params), instances, carry)), 1


def prepare(name, variant):
    return meta_gradient(*problem(name)) if name in CONVOLUTIONAL | NETWORKS else globals()[name.replace("-", "_")]()
