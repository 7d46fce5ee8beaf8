"""`metajax fit` with its defaults, on a few rows of five tables, beside scikit-learn. No paper publishes these.

Each row is 20 draws of 5 or 20 examples for each class. In the `9to1` rows, half of the classes have nine times the
examples of the others, out of the same total. All other rows are the test, weighted to the same frequencies. The
baseline is logistic regression with its defaults, on standardised columns, with categories one-hot and blanks filled
with the mean. Wine, breast cancer and digits come with scikit-learn. `penguins.csv` and `titanic.csv` are
seaborn-data's, the second from its `raw` folder and without names. They are in the folder that TABLES names.
Neither method sees Titanic's `ticket`, since a few rows of it can pass for numbers.
"""

import logging
import os
from functools import partial
from pathlib import Path

import numpy as np

import metajax as mj
from metajax.apps.experiments import TEST_SEED
from metajax.experiments import Row, main

TABLES = Path(os.environ.get("TABLES", "tables"))
LABELS = {"penguins": "species", "titanic": "survived"}


def table(name):
    import pandas as pd
    from sklearn import datasets

    if name not in LABELS:
        x, y = getattr(datasets, f"load_{name.replace('-', '_')}")(return_X_y=True, as_frame=True)
    elif (file := TABLES / f"{name}.csv").exists():
        x = pd.read_csv(file).drop(columns="ticket", errors="ignore")
        y = x.pop(LABELS[name])
    else:
        raise mj.InputError(f"There is no file {file}. Set TABLES to its folder.")
    return x, np.unique(y, return_inverse=True)[1]


def logistic_regression(x, y, queries):
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    numbers = (impute.SimpleImputer(keep_empty_features=True), compose.make_column_selector(dtype_include="number"))
    others = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    steps = compose.make_column_transformer(numbers, remainder=others), preprocessing.StandardScaler()
    model = pipeline.make_pipeline(*steps, linear_model.LogisticRegression(max_iter=1_000))
    return model.fit(x, y).predict_proba(queries)


def ours(x, y, queries):
    return mj.fit(x, y).predict(queries).probabilities


def draw(x, y, shots, ratio, random):
    """The accuracy and the log loss of both methods."""
    sizes, shares = np.bincount(y), np.ones(y.max() + 1)
    shares[random.permutation(len(sizes))[: len(sizes) // 2]] = ratio
    counts = np.round(shots * len(sizes) * shares / shares.sum()).clip(1, sizes * 3 // 4).astype(int)
    taken = [random.choice(np.flatnonzero(y == k), count, replace=False) for k, count in enumerate(counts)]
    fitted = random.permutation(np.concatenate(taken))
    asked = np.setdiff1d(np.arange(len(y)), fitted)
    weights, truth = (counts / (sizes - counts) / counts.sum())[y[asked]], y[asked]
    answers = (method(x.iloc[fitted], y[fitted], x.iloc[asked]) for method in (ours, logistic_regression))
    return [
        (weights @ (p.argmax(1) == truth), -weights @ np.log(p[np.arange(len(truth)), truth].clip(1e-15)))
        for p in answers
    ]


def measure(trial, name, shots, ratio):
    logging.getLogger("metajax").setLevel(logging.ERROR)  # or each draw would describe its columns
    (x, y), random = table(name), np.random.default_rng(TEST_SEED)
    figures = np.array([draw(x, y, shots, ratio, random) for _ in range(trial.episodes or 20)])
    score, baseline = (mj.Score("accuracy", accuracy) for accuracy in figures[..., 0].T)
    trial.compare(score, baseline, "logistic regression")
    trial.notes["also"] = dict(
        zip(("log loss", "the baseline's"), figures[..., 1].mean(0).round(3).tolist(), strict=True)
    )
    return score


ROWS = {
    f"{name}-{shots}-{balance}": Row(partial(measure, name=name, shots=shots, ratio=ratio))
    for name in ("penguins", "titanic", "wine", "breast-cancer", "digits")
    for shots in (5, 20)
    for balance, ratio in {"balanced": 1, "9to1": 9}.items()
}

if __name__ == "__main__":
    main(__file__, ROWS)
