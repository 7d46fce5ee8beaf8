"""Lee, Maji, Ravichandran and Soatto 2019, "Meta-Learning with Differentiable Convex Optimization" (MetaOptNet).

The paper's figures are for a wide ResNet-12, which needs a GPU. On FC100 it gives the SVM 41.1 and 55.5 at one and five
shots, which is 0.6 and 0.2 above ridge regression. These rows make the same comparison with Conv4, and both heads train
on the same episodes.
"""

from functools import partial

from metajax.experiments import Recipe, Row, main

SHORT = {"train_ways": 20, "train_shots": 3, "queries": 3, "tasks_per_step": 1, "steps": 600, "decay_steps": 600}
DEVIATIONS = ["Conv4", "one short 20-way 3-shot training, with Adam and without augmentation"]


def paired(trial, shots):
    score = Recipe("svm", "fc100", 5, shots, SHORT)(trial)
    trial.compare(score, Recipe("ridge", "fc100", 5, shots, SHORT)(trial._replace(trained=[])), "ridge")
    return score


ROWS = {f"fc100-5w{shots}s-short": Row(partial(paired, shots=shots), deviations=DEVIATIONS) for shots in (1, 5)}

if __name__ == "__main__":
    main(__file__, ROWS)
