"""Koch, Zemel and Salakhutdinov 2015, "Siamese Neural Networks for One-shot Image Recognition".

The Omniglot columns are against the Siamese network that Vinyals et al. 2016 trained on that split. Lake's 20
runs, the verification of pairs and MNIST are scored with a model that saw only the background alphabets.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

import metajax as mj
from metajax.experiments import Recipe, Row, main


def modified_hausdorff(a, b):
    """Dubuisson and Jain's distance between two clouds of points, given as trees."""
    return max(b.query(a.data)[0].mean(), a.query(b.data)[0].mean())


def hausdorff(trial):
    def centred_ink(image):
        ink = np.argwhere(image[..., 0] > 0.5)
        return KDTree(ink - ink.mean(0))

    runs, accuracies = mj.data.lake_runs(size=105), []
    for run in range(min(len(runs), trial.episodes or len(runs))):
        support, query, _ = runs.episode(run)
        examples, queries = ([centred_ink(image) for image in np.asarray(batch.x)] for batch in (support, query))
        nearest = np.argmin([[modified_hausdorff(a, b) for b in examples] for a in queries], axis=1)
        accuracies.append(np.mean(support.y[nearest] == query.y))
    return mj.Score("accuracy", np.array(accuracies))


def verification(trial):
    """As many pairs of one character as of two from one alphabet. Validation alphabets choose the threshold."""
    trained, data = trial.recipe("siamese", "omniglot-lake"), mj.data.load("omniglot-lake")
    validation, test = (mj.data.episodes(split, 2, within=split.families()) for split in (data.val, data.test))
    verifier = mj.verifier(trained.learner, trained.params, validation, trial.episodes or 1_000, state=trained.state)

    def four_pairs(params, episode, key, state):
        support, query, _ = episode
        rows, columns = np.indices((2, 2)).reshape(2, -1)
        right = verifier.same(support.x[rows], query.x[columns]) == (support.y[rows] == query.y[columns])
        return {"accuracy": right.mean()}

    return trial.test(trained.learner._replace(test=four_pairs), trained, test, 2_500)


def digits():
    return mj.data.episodes(mj.data.load("mnist").all, 10, 1, 5)


KOCH = ["Conv4 on 28 pixels", "25 training alphabets", "no affine distortions"]
ROWS = {
    "lake-runs-hausdorff": Row(hausdorff, 61.2),
    "lake-runs": Row(Recipe("siamese", "omniglot-lake", test=mj.data.lake_runs), 92.0, None, KOCH),
    "verification": Row(verification, 91.63, None, KOCH),
    "mnist-10w1s": Row(Recipe("siamese", "omniglot-lake", test=digits), 70.3, None, KOCH),
}
for (ways, shots), published in {(5, 1): 96.7, (5, 5): 98.4, (20, 1): 88.0, (20, 5): 96.5}.items():
    measure = Recipe("siamese", "omniglot", ways, shots)
    deviations = ["anti-aliased images", "1,028 training characters for 1,200"]
    ROWS[f"omniglot-{ways}w{shots}s"] = Row(measure, published, None, deviations)
    for loss in ("contrastive", "triplet") if shots == 1 else ():
        ROWS[f"omniglot-{ways}w{shots}s-{loss}"] = Row(replace(measure, choices={"loss": loss}))
MISSES = {
    "lake-runs": "the paper has 105 pixels, affine copies and ten more alphabets; 400 trials are also few",
    "mnist-10w1s": "another network, which never saw strokes as thick as the digits'",
}

if __name__ == "__main__":
    main(__file__, ROWS)
