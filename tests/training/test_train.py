import json
import os
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.training.folder import RunFolder
from metajax.training.journal import Journal
from tests.helpers import KEY, assert_close, assert_identical, blobs, smooth_net

COUNTING = optax.sgd(1.0)  # with `counter`, the parameter equals the step


def counter(loss=lambda params: -params, peak=0):
    """A learner whose predictions are best when its parameter is `peak`."""
    return mj.Learner(
        init=lambda key, episode: 0.0,
        adapt=lambda params, support, key: params,
        predict=lambda params, x: x + 100 * (params - peak),
        loss=lambda params, episode, key: (loss(params), mj.Aux({})),
    )


def count(folder, steps, learner=None, **options):
    options = {"tasks_per_step": 2, "devices": 1, "log_every": 2, **options}
    return mj.train(learner or counter(), mj.data.sinusoids(), COUNTING, steps, folder=folder, **options)


def without_times(history):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in history]


def test_a_paused_run_equals_an_unbroken_one(tmp_path, capsys):
    data = blobs()
    learner = mj.reptile(smooth_net(batch_norm=True), batch_size=4, carry_inner_state=True, norm="running")
    tasks, validation = (mj.data.episodes(split, 3, 2) for split in (data.train, data.val))
    setup = mj.Setup(learner, tasks, optax.adam(0.01), 13, 5, validation, validate_every=4, validation_episodes=8)
    unbroken = setup.train(log_every=3)
    setup.train(steps=7, log_every=3, folder=tmp_path)
    resumed = setup.train(log_every=3, folder=tmp_path)
    assert "resuming from step 7" in capsys.readouterr().err
    assert resumed.last.key == unbroken.last.key
    assert_identical(*((run.last._replace(key=None), run.params, run.state) for run in (resumed, unbroken)))
    assert without_times(RunFolder(tmp_path).history()) == without_times(unbroken.history)
    assert (tmp_path / "curves.png").stat().st_size > 1000
    assert any((tmp_path / "tensorboard").iterdir())


def test_the_step_and_the_validation_compile_once(tmp_path, caplog):
    with jax.log_compiles():
        count(tmp_path, 9, validation=mj.data.sinusoids(), validate_every=3, validation_episodes=250, devices=None)
    compiled = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert [sum(name in line for line in compiled) for name in ("_steps", "run_chunk")] == [1, 1]


@pytest.mark.parametrize(("peak", "kept"), [(4, 4), (9, 7)])
def test_keeps_the_best_step_on_validation(tmp_path, peak, kept):
    run = count(
        tmp_path, 7, counter(peak=peak), validation=mj.data.sinusoids(), validate_every=2, validation_episodes=4
    )
    assert (run.best_step, run.params, run.last.params) == (kept, kept, 7)
    assert [line["loss"] for line in run.history if "loss" in line] == [-0.5, -2.5, -4.5, -6]


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda p: jnp.where(p < 3, -p, jnp.nan), "loss is not finite"),
        (lambda p: 0 * jnp.linalg.norm(jnp.ones(2) * (p - 3)) - p, "eps_root"),
    ],
)
def test_divergence_names_its_cause_and_keeps_the_last_good_step(tmp_path, loss, cause):
    with pytest.raises(mj.DivergenceError, match=f"step 4.*{cause}"):
        count(tmp_path, 9, counter(loss))
    assert count(tmp_path, 3, counter(loss)).params == 3


def test_nan_in_the_data_is_blamed_on_the_data():
    batch = mj.Batch(jnp.full((2, 1), jnp.nan), jnp.ones((2, 1)))
    tasks = [mj.Episode(batch, batch)]
    with pytest.raises(mj.DivergenceError, match="Check the data"):
        mj.train(mj.maml(mj.models.MLP(), mj.losses.mse), tasks, COUNTING, 1, devices=1)


@pytest.mark.parametrize("change", [{"tasks_per_step": 3}, {"key": jax.random.key(1)}, {"settings": {"rate": 2}}])
def test_other_settings_are_refused_and_nothing_is_lost(tmp_path, change):
    count(tmp_path, 3, settings={"rate": 1})
    before = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    with pytest.raises(mj.InputError, match="other settings"):
        count(tmp_path, 5, **change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()} == before


def test_a_torn_write_leaves_the_last_checkpoint(tmp_path):
    count(tmp_path, 4)
    (tmp_path / "checkpoints" / ".partial-1-6.safetensors").touch()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "loss": 1}\n{"step": 8, "lo')
    assert count(tmp_path, 8).params == 8
    assert [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        -0.5,
        -2.5,
        -4.5,
        -6.5,
    ]


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(mj.InputError, match="not a run folder"):
        count(tmp_path, 1)
    with RunFolder(tmp_path / "run").training({}, 1), pytest.raises(mj.InputError, match="Another process"):
        count(tmp_path / "run", 1)


def test_ctrl_c_saves_first(tmp_path, monkeypatch):
    record = Journal.record

    def interrupted(self, progress):
        if progress.step == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return record(self, progress)

    monkeypatch.setattr(Journal, "record", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with pytest.raises(KeyboardInterrupt):
        count(tmp_path, 100)
    assert count(tmp_path, 0).step == 4


def test_max_minutes_stops_early(tmp_path):
    assert count(tmp_path, 10**6, max_minutes=0).step == 1


def test_carry_belongs_to_its_slot_and_only_init_and_loss_are_needed(tmp_path):
    def loss(params, episode, key, carry):
        return params, mj.Aux({}, carry={**carry, "age": carry["age"] + 1})

    learner = SimpleNamespace(
        init=lambda key, episode: 0.0, init_carry=lambda params, episode, key: {"age": 0, "key": key}, loss=loss
    )
    first = count(tmp_path, 2, learner, tasks_per_step=5, devices=None).last.carry
    later = count(tmp_path, 3, learner, tasks_per_step=5, devices=1).last.carry
    assert later["age"].tolist() == [3] * 5
    bits = [np.asarray(jax.random.key_data(carry["key"])) for carry in (first, later)]
    assert_identical(*bits)
    assert len(np.unique(bits[0], axis=0)) == 5


def test_a_source_learns_from_each_tasks_metrics(tmp_path):
    source = SimpleNamespace(
        init_state=lambda: 1.0,
        sample=lambda key, state: state,
        update=lambda state, episodes, metrics: metrics["loss"].sum(),
    )
    learner = SimpleNamespace(init=lambda key, episode: 0.0, loss=lambda params, task, key: (task, mj.Aux({})))
    for steps in (2, 4):
        run = mj.train(learner, source, COUNTING, steps, tasks_per_step=3, folder=tmp_path)
    assert run.last.sampler == 3**4


def test_training_is_the_five_line_loop():
    learner, episode = (mj.maml(mj.models.MLP(), mj.losses.mse, optax.sgd(0.01)), mj.data.sinusoids().sample(KEY))
    params = start = learner.init(KEY, episode)
    gradient = jax.jit(jax.grad(learner.loss, has_aux=True))
    for _ in range(3):
        params = optax.tree.add_scale(params, -0.01, gradient(params, episode, KEY)[0])
    tasks = [episode]
    assert_close(mj.train(learner, tasks, optax.sgd(0.01), 3, 5, params=start).params, params)
