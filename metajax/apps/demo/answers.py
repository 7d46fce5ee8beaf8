"""A trained run as a classifier of drawings."""

import functools
from typing import Any

import jax
import numpy as np

from metajax.apps.demo.drawings import Drawing, parsed, rendered
from metajax.core.errors import DivergenceError, InputError
from metajax.core.types import Batch, Tree
from metajax.data.inputs.preparation import Pictures
from metajax.runs.trained import Trained
from metajax.training.evaluate import predictor

MOST_CLASSES = 10


class DrawingClassifier:
    """It compiles once, for `slots` classes, and adapts again only when an example has changed."""

    def __init__(self, trained: Trained) -> None:
        learner, params, state, spec, *_ = trained.inductive()
        self.method, self.data, inputs = spec.method.name, spec.source.name, spec.contents.inputs
        if not isinstance(inputs, Pictures):
            raise InputError(f"The demo needs a run on images, but this one was trained on {self.data}.")
        if spec.backbone:
            raise InputError("The demo needs a run that was trained without a backbone.")
        self.inputs = inputs
        self.slots = int(min(MOST_CLASSES, trained.most_ways, max(spec.episodes.train_ways, spec.episodes.ways)))
        adapt, predict = predictor(learner, params, state)

        @functools.lru_cache(maxsize=4)
        def learned(examples: tuple[Drawing, ...]) -> Tree:
            examples += ((),) * (self.slots - len(examples))
            x = np.stack([rendered(example, self.inputs) for example in examples])
            return adapt(
                Batch(x, np.arange(self.slots), np.array([bool(example) for example in examples]), ways=self.slots)
            )

        self._learned, self._predict = learned, predict
        self.answer({"examples": [[[[0, 0], [1, 1]]], [[[0, 1], [1, 0]]]], "query": [[[0, 0]]]})  # compiles

    def answer(self, request: Any) -> list[float]:
        """The probability of each of the request's `examples`, which is 0 for an empty one."""
        if not isinstance(request, dict) or request.keys() != {"examples", "query"}:
            raise InputError('A request is a JSON object with "examples" and "query", and nothing else.')
        if not isinstance(request["examples"], list) or len(request["examples"]) > self.slots:
            raise InputError(f"examples must be a list of at most {self.slots} drawings, one for each class.")
        examples = tuple(parsed(strokes, f"example {i}") for i, strokes in enumerate(request["examples"], 1))
        query = parsed(request["query"], "the query")
        if sum(map(bool, examples)) < 2 or not query:
            raise InputError("Draw an example of at least two classes, and a query.")
        logits = self._predict(self._learned(examples), rendered(query, self.inputs)[None])
        probabilities = np.asarray(jax.nn.softmax(logits))[0]
        if not np.isfinite(probabilities).all():
            raise DivergenceError("The learner's answer to these drawings is not finite.")
        return probabilities[: len(examples)].tolist()
