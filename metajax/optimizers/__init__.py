"""Learned optimizers: their rules, the problems that they train on, and their life as optax optimizers."""

from metajax.optimizers import problems
from metajax.optimizers.lstm import gated_lstm, lstm
from metajax.optimizers.mlp import mlp
from metajax.optimizers.problems import Problem, loss_curve
from metajax.optimizers.saved import as_optimizer, load_optimizer, save_optimizer

__all__ = [
    "Problem",
    "as_optimizer",
    "gated_lstm",
    "load_optimizer",
    "loss_curve",
    "lstm",
    "mlp",
    "problems",
    "save_optimizer",
]
