"""RL² (Duan et al. 2016; Wang et al. 2016).

A recurrent policy reads each observation with the last action, its reward and whether it ended an episode. Its memory
lasts for a trial of several episodes in one task, and θ ascends the whole trial's return by policy gradient. So the
memory is what adapts, and the policy must learn to explore.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Amount, Count
from metajax.core.learner import Surrogate
from metajax.core.types import Aux, Tree
from metajax.data.environments.family import Environments, require_environments
from metajax.methods.recipe import Method, Task, table
from metajax.methods.reinforcement import policy_gradient
from metajax.methods.reinforcement.actions import Distribution, actions_in, distribution
from metajax.methods.reinforcement.agent import Agent, Behaviour, scoring
from metajax.methods.reinforcement.policy_gradient import Experience
from metajax.methods.reinforcement.rollouts import Rollouts, as_vectors, roll_out
from metajax.methods.reinforcement.trials import Percept, Trial


def rl2(tasks: Environments, episodes: int, cell: Any = None, *, trials: int = 8, discount: float = 1.0) -> Agent:
    """Learn a recurrent policy that adapts within a trial of `episodes` episodes. Its score is their total return.

        tasks = mj.data.bandits(arms=5)
        run = mj.train(mj.rl2(tasks, episodes=10), tasks, optax.adam(3e-3), steps=2_000)

    Args:
        cell: any recurrent cell of Flax Linen. The default is `nn.GRUCell(64)`.
        trials: how many are run in each task. Each has the others as its baseline, so there is no critic.
    """
    import flax.linen as nn  # here, since every command imports every method

    require_environments(tasks)
    require_at_least(1, episodes=episodes, trials=trials)
    policy_gradient.require_share(discount=discount)
    cell, trial = nn.GRUCell(64) if cell is None else cell, Trial(tasks, episodes)
    if not isinstance(cell, nn.RNNCellBase):
        raise InputError(f"cell is a recurrent cell of Flax Linen, such as nn.GRUCell(64), not {cell!r}.")

    def first_memory(percepts: Percept) -> Tree:
        memory = cell.initialize_carry(jax.random.key(0), as_vectors(percepts, 1).shape)
        return jax.tree.map(lambda a: a.astype(float), memory)

    def begin(task: Tree, key: Array) -> Percept:
        return jax.vmap(trial.reset, (0, None))(jax.random.split(key, trials), task)[0]

    def init(key: Array, task: Tree) -> Tree:
        percepts, actions = begin(task, key), actions_in(trial.action_space(task))
        (_, features), weights = cell.init_with_output(key, first_memory(percepts), as_vectors(percepts, 1))
        head = {"kernel": jnp.zeros((features.shape[-1], actions.outputs)), "bias": jnp.zeros(actions.outputs)}
        return {"cell": weights, "head": head, **actions.weights()}

    def policy(params: Tree, memory: Tree, percepts: Percept) -> tuple[Tree, Distribution]:
        memory, features = cell.apply(params["cell"], memory, as_vectors(percepts, 1))
        return memory, distribution(params, features @ params["head"]["kernel"] + params["head"]["bias"])

    def explore(params: Tree, task: Tree, key: Array) -> Rollouts:
        act, memory = partial(policy, lax.stop_gradient(params)), first_memory(begin(task, key))
        return roll_out(trial, task, act, key, trials, episodes * tasks.horizon, memory)

    def replay(params: Tree, experience: Experience) -> tuple[Array, Distribution]:
        percepts = experience.rollouts.observations
        _, policies = lax.scan(partial(policy, params), first_memory(jax.tree.map(lambda a: a[0], percepts)), percepts)
        return -policy_gradient.expected_return(policies, experience), policies

    def loss(params: Tree, task: Tree, key: Array) -> tuple[Array, Aux]:
        experience = policy_gradient.with_advantages(explore(params, task, key), discount)
        return replay(params, experience)[0], Aux({"return": experience.rollouts.mean_return}, samples=experience)

    def behave(params: Tree, task: Tree, key: Array) -> Behaviour:
        percepts, _, _, rewards, running = explore(params, task, key)
        return Behaviour(percepts.observation, rewards, jnp.where(running, percepts.ended.cumsum(0), -1))

    return Agent(
        init=init,
        loss=loss,
        test=scoring(behave, episodes, jnp.sum),
        surrogate=Surrogate(replay, lambda new, experience: policy_gradient.mean_divergence(new, experience.rollouts)),
        behave=behave,
        stage="episodes",
    )


class Rl2(Method, frozen=True):
    """Reinforcement learning: a recurrent policy that adapts in its memory."""

    name = "rl2"
    title = "RL²"
    has_network = False
    defaults = table(
        ("trial_episodes", "steps", "tasks_per_step", "outer_rate", "validate_every", "validation_episodes"),
        control=(2, 1_000, 8, 3e-3, 100, 100),
        bandits=(10, 6_000, 32, 8e-3, 1_000, 10_000),
    )
    trial_episodes: Count = 2
    trials: Count = 8
    width: Count = 32
    discount: Amount = 1.0

    def learner(self, task: Task) -> Agent:
        import flax.linen as nn

        assert task.environments
        cell = nn.GRUCell(self.width)
        return rl2(task.environments, self.trial_episodes, cell, trials=self.trials, discount=self.discount)
