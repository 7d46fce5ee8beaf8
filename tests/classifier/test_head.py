"""The head against refits, scikit-learn, and data whose true probabilities are known."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import datasets, linear_model, metrics, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

import metajax as mj
from metajax.apps.classifier.discriminant import discriminants
from metajax.apps.classifier.held_out import accuracy_with_interval
from metajax.apps.classifier.logistic import logistic
from metajax.apps.classifier.support import Support, folds_of
from tests.helpers import assert_close


def blobs(random, centres, shots):
    y = np.arange(len(centres)).repeat(shots)
    return centres[y] + random.normal(size=(len(y), centres.shape[1])), y


@given(st.integers(0, 1000), st.integers(1, 20), st.integers(3, 15))
def test_leaving_a_group_out_in_closed_form_equals_fitting_without_it(seed, width, group_count):
    random = np.random.default_rng(seed)
    x, y = blobs(random, random.normal(size=(3, width)), [7, 5, 3])
    support = Support(x, y, folds_of(y, random.permutation(15) % group_count))
    distances, sizes = [], []
    for rows, asked in support.folds:
        kept, classes = np.delete(x, rows, 0), np.delete(y, rows)
        counts = np.bincount(classes, minlength=3)
        centres = np.eye(3)[classes].T @ kept / counts.clip(1)[:, None]
        inverse = np.linalg.inv((kept - centres[classes]).T @ (kept - centres[classes]) + 0.7 * np.eye(width))
        distances += [np.einsum("ki,ij,kj->k", x[i] - centres, inverse, x[i] - centres) for i in asked]
        sizes += [counts] * len(asked)
    distances, sizes, own = np.array(distances), np.array(sizes), (range(len(sizes)), y[support.asked])
    expected = (np.mean(distances[own] / (1 + 1 / sizes[own])) / sizes.clip(1) - distances) / 2
    found = discriminants(support, np.array([0.7])).held_out[0]
    assert (support.present() == (sizes > 0)).all()
    assert_close(found[sizes > 0], expected[sizes > 0], 1e-7)


@pytest.mark.parametrize("group_size", [1, 3])
def test_logistic_regression_is_scikit_learns_and_its_newton_step_nears_a_refit(group_size):
    random = np.random.default_rng(0)
    x, y = blobs(random, 0.7 * random.normal(size=(3, 4)), 20)
    weights, support = random.uniform(0.5, 2, 60), Support(x, y, folds_of(y, random.permutation(60) // group_size))

    def refit(rows):
        model = linear_model.LogisticRegression(C=0.5, tol=1e-8)
        return model.fit(np.delete(x, rows, 0), np.delete(y, rows), np.delete(weights, rows))

    found = logistic(support, 2.0, weights)
    assert_close(softmax(x @ found.weights[0] + found.bias[0], 1), refit([]).predict_proba(x), atol=1e-3)
    exact = np.vstack([refit(rows).predict_proba(x[asked]) for rows, asked in support.folds])
    unmoved = np.abs(refit([]).predict_proba(x[support.asked]) - exact).mean()
    assert np.abs(softmax(found.held_out[0], 1) - exact).mean() < unmoved / 10


@pytest.mark.parametrize("embeddings", [False, True])
def test_probabilities_sets_rejection_and_the_estimate_mean_what_they_say(embeddings):
    random, figures = np.random.default_rng(0), []
    for _ in range(40):
        centres = 0.5 * random.normal(size=(4, 24))
        classifier = mj.fit(*blobs(random, centres, 10), embeddings=embeddings)
        x, y = blobs(random, centres, 25)
        sets, answers = classifier.predict(x, coverage=0.8), classifier.predict(x, reject=0.1)
        right = np.mean(sets.probabilities.argmax(1) == y)
        figures.append(
            [
                sets.probabilities.max(1).mean() - right,
                classifier.scores["leave-one-out"]["accuracy"] - right,
                np.mean([str(k) in each.candidates for k, each in zip(y, sets, strict=True)]) - 0.8,
                np.mean([each.label is None for each in answers]) - 0.1,
            ]
        )
    assert np.abs(np.mean(figures, 0)).max() < 0.045, np.mean(figures, 0)


def test_unknown_classes_are_rejected_though_all_the_embeddings_point_much_the_same_way():
    random = np.random.default_rng(0)
    centres = 10 + 1.5 * random.normal(size=(10, 64))
    classifier = mj.fit(*blobs(random, centres[:5], 5), embeddings=True)
    known, unknown = (classifier.predict(blobs(random, part, 20)[0], reject=True) for part in np.split(centres, 2))
    assert unknown.familiarity.min() > 0.9
    assert [each.label for each in unknown] == [None] * 100
    assert sum(each.label is None for each in known) < 20
    with pytest.raises(mj.InputError, match=r"takes 99 examples.* had 25"):
        classifier.predict(centres, coverage=0.99)


@pytest.mark.parametrize("shape", [(60, 3), (50, 4_000)])
def test_noise_is_not_learned_and_class_frequencies_are_a_choice(shape):
    random, y = np.random.default_rng(0), np.arange(shape[0]) % 10 == 0
    x, queries = random.normal(size=shape), random.normal(size=(200, shape[1]))
    observed, equal = (mj.fit(x, y, priors=priors) for priors in (None, "equal"))
    assert_close(observed.predict(queries).probabilities.mean(0), np.array([0.9, 0.1]), atol=0.05)
    if shape[1] < shape[0]:
        assert_close(equal.predict(queries).probabilities.mean(0), np.array([0.5, 0.5]), atol=0.1)
    assert mj.fit(x, np.arange(shape[0]) % 2).scores["leave-one-out"]["low"] < 0.5


def test_the_log_loss_on_a_small_table_is_no_worse_than_logistic_regressions():
    x, y = datasets.load_wine(return_X_y=True)
    baseline = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    draws = model_selection.StratifiedShuffleSplit(10, train_size=15, random_state=0)
    ours, theirs = (
        model_selection.cross_val_score(model, x, y, cv=draws, scoring="neg_log_loss").mean()
        for model in (mj.classifier.FewShotClassifier(), baseline)
    )
    assert ours > theirs


def test_the_estimator_passes_scikit_learns_checks_and_compiles_nothing(caplog):
    with jax.log_compiles():
        check_estimator(mj.classifier.FewShotClassifier())
    assert "Compiling" not in caplog.text
    y = np.arange(120) % 12
    frame = pd.DataFrame({"kind": [f"kind {k}" for k in y], "gaps": np.where(y % 2, np.nan, 1.5)})
    assert model_selection.cross_val_score(mj.classifier.FewShotClassifier(), frame, y).min() == 1


def test_a_report_agrees_with_scikit_learn_and_scipy():
    random = np.random.default_rng(0)
    centres = np.array([[0, 0], [2, 0], [0, 9.0]])
    first, second = (mj.fit(*blobs(random, centres, shots)) for shots in (30, 1))
    x, y = blobs(random, centres, [50, 30, 20])
    y[-1] = 1
    report, answers = first.report(x, y), first.predict(x).probabilities
    assert (report.confusion == metrics.confusion_matrix(y, answers.argmax(1))).all()
    assert_close((report.majority, report.log_loss), (0.5, -np.log(answers[range(100), y]).mean()))
    interval = binomtest(int(report.right.sum()), 100).proportion_ci(method="wilson")
    assert_close((report.accuracy["low"], report.accuracy["high"]), tuple(interval))
    assert report.suspects(1) == [99]
    gains = report.right.astype(int) - second.report(x, y).right
    assert_close(report.minus(second.report(x, y)), (gains.mean(), 1.96 * gains.std() / 10), atol=0.006)
    assert accuracy_with_interval(report.right, 10)["low"] < interval.low - 0.1


def test_many_rows_of_noise_give_no_confidence():
    random = np.random.default_rng(0)
    classifier = mj.fit(random.normal(size=(12_000, 60)), np.arange(12_000) % 20)
    assert classifier.report(random.normal(size=(2_000, 60)), np.arange(2_000) % 20).log_loss < np.log(20) + 0.02
