"""Time what users call, from Python and from the command line, and how it grows with ten times the work."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import click
import matplotlib.cbook
import numpy as np
from PIL import Image
from run import RESULTS, alone, fastest, together, working_megabytes

METAJAX = [sys.executable, "-m", "metajax"]
CAP_GIGABYTES = 2


def seconds_of(*command, until=None, **env):
    """Until the command ends, or the file `until` has content."""
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env={**os.environ, **env}) as process:
        while process.poll() is None and not (until and until.exists() and until.stat().st_size):
            time.sleep(0.005)
        seconds = time.perf_counter() - began
    assert process.returncode == 0, command
    return seconds


def demo_seconds(run):
    """The slowest of 50 answers, each to a changed example and query."""
    with subprocess.Popen([*METAJAX, "demo", str(run)], stdout=subprocess.PIPE, text=True) as server:
        url, times = f"{server.stdout.readline().strip()}predict", []
        loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for drawings in np.random.default_rng(0).random((50, 4, 2, 40, 2)).tolist():
            body = json.dumps({"examples": drawings[1:], "query": drawings[0]}).encode()
            began = time.perf_counter()
            loopback.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})).read()
            times.append(time.perf_counter() - began)
        server.terminate()
    return max(times)


def commands():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        photo, random = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")), np.random.default_rng()
        for name, size in {"small": (640, 480), "12-megapixel": (4_000, 3_000)}.items():
            for i in range(50):
                (folder / name / str(i % 10)).mkdir(parents=True, exist_ok=True)
                box = (*random.uniform(0, 100, 2), 512, 600)  # never seen before, so never cached
                photo.resize(size, Image.Resampling.NEAREST, box).save(folder / name / f"{i % 10}/{i}.jpg")
        for rows in (100, 100_000):
            table = np.c_[np.arange(rows) % 10, random.normal(size=(rows, 20))]
            header = ",".join(["label", *(f"x{i}" for i in range(20))])
            np.savetxt(folder / f"{rows}.csv", table, ["%d"] + ["%.5f"] * 20, ",", header=header, comments="")
        cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        times = {
            "import metajax": min(seconds_of(sys.executable, "-c", "import metajax") for _ in range(3)),
            "metajax --help": min(seconds_of(*METAJAX, "--help") for _ in range(3)),
        }
        for state in ("cold", "warm"):
            train = [*METAJAX, "train", "--method=maml", "--data=omniglot", "--steps=1", f"--out={folder / state}"]
            times[f"train maml, to its first step, {state}"] = seconds_of(
                *train, until=folder / state / "metrics.jsonl", **cache
            )
            times[f"eval, 1,000 episodes, {state}"] = seconds_of(*METAJAX, "eval", folder / state, **cache)
        prototypes = [
            *METAJAX,
            "train",
            "--method=protonet",
            "--data=omniglot",
            "--steps=1",
            f"--out={folder / 'nearest'}",
        ]
        seconds_of(*prototypes, "--set=validation_episodes=1", **cache)
        times["eval of prototypes, 10,000 episodes, cold"] = seconds_of(
            *METAJAX, "eval", folder / "nearest", "--episodes=10000", **cache
        )
        times["demo, the slowest of 50 answers"] = demo_seconds(folder / "warm")
        for label, support in {
            "50 small photos, cold": "small",
            "50 photos of 12 megapixels": "12-megapixel",
            "50 small photos again": "small",
            "100 rows": "100.csv",
            "100,000 rows": "100000.csv",
        }.items():
            out = folder / f"{support}.safetensors"
            times[f"fit, {label}"] = seconds_of(*METAJAX, "fit", folder / support, "--out", out, **cache)
        new = folder / "12-megapixel/0/0.jpg"
        times["predict, one photo"] = seconds_of(*METAJAX, "predict", folder / "small.safetensors", new, **cache)
        times["predict, 100,000 rows"] = seconds_of(*METAJAX, "predict", out, folder / "100000.csv", **cache)
    return times


def one_method(name):
    """A function that gives the milliseconds of each call, with the method's defaults for Omniglot."""
    import jax

    import metajax as mj
    from metajax.core.learner import given
    from metajax.runs.resolving import setup_from
    from metajax.training.evaluate import Evaluator
    from metajax.training.step import Stepper

    mj.use_all_cores()
    key = jax.random.key(0)
    setup = setup_from(mj.recipes.resolve(name, "omniglot"), None)  # random weights take as long as pre-trained ones
    stepper = Stepper(mj.trainer(setup.learner, setup.tasks, setup.optimizer, setup.tasks_per_step))
    progress, totals, _ = stepper.advance(*stepper.start(key), 1)
    (params, state), episode = jax.device_get((progress.params, progress.state)), setup.validation.sample(key)
    score = Evaluator(setup.learner, setup.validation, 20, key)
    adapt = jax.jit(lambda params, state: setup.learner.adapt(params, episode.support, key, **given(state=state)))
    adapted, predict = adapt(params, state), jax.jit(setup.learner.predict)
    calls = {
        "training step": (lambda: stepper.advance(progress, totals, 3), 2),
        "test episode": (lambda: score(params, state), 20),
        "adapt": (lambda: jax.block_until_ready(adapt(params, state)), 1),
        "predict": (lambda: jax.block_until_ready(predict(adapted, episode.query.x)), 1),
    }
    for call, _ in calls.values():
        call()
    return lambda: {what: 1e3 * fastest(call, 0.1) / count for what, (call, count) in calls.items()}


def growth():
    """Seconds and megabytes, at one size and at ten times it."""
    import jax
    import optax

    import metajax as mj
    from metajax.data.benchmarks.official import Record
    from metajax.data.cache import decoded
    from metajax.training.evaluate import Evaluator
    from metajax.training.folder import RunFolder

    mj.use_all_cores()
    key, model = jax.random.key(0), mj.models.Conv4(7, 24)

    def classes(count=100, each=20):
        x = np.random.default_rng(0).integers(0, 256, (count * each, 36, 36, 3), np.uint8)
        return mj.data.from_arrays(x, np.arange(count).repeat(each)).all

    def sampling(**size):
        tasks, draw = (
            mj.data.episodes(classes(**size), 7, 2, 3),
            jax.jit(jax.vmap(lambda tasks, key: tasks.sample(key), (None, 0))),
        )
        return lambda: jax.block_until_ready(draw(tasks, jax.random.split(key, 100)))

    def meta_gradient(steps):
        episodes = jax.vmap(mj.data.episodes(classes(), 7, 2, 3).sample)(jax.random.split(key, 2))
        gradient = mj.meta_grad(learner := mj.maml(model, steps=steps))
        params = jax.jit(learner.init)(key, jax.tree.map(lambda a: a[0], episodes))
        return lambda: jax.block_until_ready(gradient(params, episodes, key))

    def evaluation(learner, episodes):
        tasks = mj.data.episodes(classes(), 7, 2, 3)
        params = jax.jit(learner.init)(key, episode := tasks.sample(key))
        state = learner.init_state and jax.jit(learner.init_state)(params, episode)
        score = Evaluator(learner, tasks, episodes, key)
        return lambda: score(params, state)

    def preparing(count):
        x = classes(count).x
        return lambda: decoded(
            os.urandom(8).hex(), 28, lambda: (Record("train", str(i % count), image) for i, image in enumerate(x))
        )

    def checkpoint(millions):
        weights = {"w": np.random.default_rng(0).random(millions * 10**6, np.float32)}
        return lambda: RunFolder(tempfile.mkdtemp(dir=scratch)).save_checkpoint(
            1, (weights, optax.adam(1).init(weights))
        )

    cases = {
        "100 episodes drawn from 200 classes": lambda n: sampling(count=200 * n),
        "100 episodes drawn from 40 images a class": lambda n: sampling(each=40 * n),
        "meta-gradient through 2 inner steps": lambda n: meta_gradient(2 * n),
        "evaluating MAML on 20 episodes": lambda n: evaluation(mj.maml(model), 20 * n),
        "evaluating prototypes on 1,000 episodes": lambda n: evaluation(
            mj.protonet(model, ways=7, norm="running"), 1_000 * n
        ),
        "preparing 1,000 images": lambda n: preparing(50 * n),
        "checkpoint of 1M weights and Adam": checkpoint,
    }
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["METAJAX_CACHE"] = scratch
        for name, case in cases.items():
            calls = (case(n) for n in (1, 10))
            results[name] = [[fastest(call, 0.1), working_megabytes(call)] for call in calls]
    return results


def under_a_cap():
    """Train on a file four times as large as the limit on the process's own memory."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (CAP_GIGABYTES * 2**30,) * 2)
    import optax

    import metajax as mj

    count = 4 * CAP_GIGABYTES * 2**30 // (64 * 64 * 3) // 100 + 1
    with tempfile.NamedTemporaryFile() as file:
        random = np.random.default_rng(0)
        noise = random.integers(0, 128, (count, 64, 64, 3), np.uint8)
        file.writelines((noise + random.integers(0, 128, 3, np.uint8)).data for _ in range(100))
        file.flush()
        del noise
        data = mj.data.from_arrays(
            np.memmap(file.name, np.uint8, "r").reshape(-1, 64, 64, 3), np.arange(100).repeat(count)
        )
        learner = mj.protonet(mj.models.Conv4(filters=16))
        run = mj.train(learner, mj.data.episodes(data.all, 5, 1, 3), optax.adam(1e-3), 100, 2)
    return {"cap_gigabytes": CAP_GIGABYTES, "data_gigabytes": 4 * CAP_GIGABYTES, "steps": run.step}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["commands", "methods", "growth", "cap"]))
@click.option("--save", is_flag=True, help="Record these parts in experiments/results/interfaces.json.")
def main(parts, save):
    import metajax as mj

    methods = [name for name, method in mj.recipes.METHODS.items() if "characters" in method.defaults]
    measures = {
        "commands": commands,
        "methods": lambda: dict(sorted(together(one_method, [methods[::2], methods[1::2]]).items())),
        "growth": lambda: alone(growth),
        "cap": lambda: alone(under_a_cap),
    }
    file = RESULTS.with_stem("interfaces")
    for part in parts or measures:
        result = {part: measures[part]()}
        click.echo(json.dumps(result))
        if save:
            earlier = json.loads(file.read_bytes()) if file.exists() else {}
            file.write_text(json.dumps(earlier | result, indent=2) + "\n")


if __name__ == "__main__":
    main()
