"""Learned optimizers: their rules, the problems that they train on, and their life as optax optimizers."""

from metajax.methods.optimizers import problems
from metajax.methods.optimizers.lstm_rules import gated_lstm, lstm
from metajax.methods.optimizers.mlp_rule import mlp
from metajax.methods.optimizers.problems import Problem, loss_curve
from metajax.methods.optimizers.saved import as_optimizer, load_optimizer, save_optimizer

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
