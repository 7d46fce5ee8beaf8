"""Texts: `metajax fit`, a meta-trained encoder, and a language model that is prompted.

The data is Banking77 (Casanueva et al. 2020) and CLINC150 (Larson et al. 2019), in the few-shot splits of Zhang et al.
(2021). TEXTS names a folder that has one for each, with `train.csv`, `train_5.csv`, `valid.csv`, `test.csv` and CLINC's
`out_of_scope_test.csv`, in the columns `text` and `label`. Settings were chosen on `valid.csv`. The encoders may have
seen similar text. With 5 examples a class, fine-tuned RoBERTa has 74.0 and 88.0, and ICDA (Lin et al. 2023) 84.0 and
92.6.

A `fit` row is one fit, and its interval is over the test texts. `rejected` is the share of each kind of question that
gets "none of these", in percent. The `calibration` row chooses the temperature and threshold for one example a class.

`meta-trained` is ProtoNet under LoRA on CLINC150 without its 30 banking and credit-card intents, scored on 20-way
episodes of Banking77. The `prompted` rows are SmolLM2-135M-Instruct on 5-way episodes of held-out CLINC150 intents, all
with the same queries.
"""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import optax
import pyarrow.parquet

import metajax as mj
from metajax.core import storage
from metajax.data.inputs import table_files
from metajax.experiments import Row, main

FOLDER = Path(os.environ.get("TEXTS", "texts"))
MPNET, LANGUAGE_MODEL = "sentence-transformers/all-mpnet-base-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MONEY = """account_blocked balance bill_balance bill_due freeze_account interest_rate min_payment order_checks pay_bill
pin_change report_fraud routing spending_history transactions transfer application_status apr card_declined credit_limit
credit_limit_change credit_score damaged_card expiration_date improve_credit_score international_fees new_card
redeem_rewards replacement_card_duration report_lost_card rewards_balance"""
# Faster training, at the default rate, loses half a point on Banking77's validation texts.
GENTLY = {"steps": 50, "decay_steps": 50, "outer_rate": 3e-4, "train_ways": 40, "queries": 1}
GENTLY |= {"validate_every": 50, "validation_episodes": 5}
PROMPTS, PROMPTED_TOKENS = 40, 16


def fitted(trial, data, shots=5, **options):
    examples = FOLDER / data / "train_5.csv"
    given = {"support": examples} if shots else {"classes": mj.data.load(examples).all.names}
    classifier = mj.fit(**given, **options)
    report = classifier.report(FOLDER / data / "test.csv")
    if data == "clinc150" and shots:
        familiarities = {"known": report.predictions.familiarity}
        familiarities["out of scope"] = classifier.predict(FOLDER / data / "out_of_scope_test.csv").familiarity
        trial.notes["also"] = {
            f"rejected {kind} at {rate}": round(
                100 * float(np.mean(each < classifier.held_out.least_familiarity(rate))), 1
            )
            for rate in (0.05, 0.1)
            for kind, each in familiarities.items()
        }
    return mj.Score("accuracy", report.right.astype(float))


def calibration(trial):
    classes = mj.data.load(FOLDER / "clinc150" / "valid.csv").all.first(10)
    classes = mj.backbones.load(mj.backbones.DEFAULT_FOR_TEXT).embedded(classes)
    chosen = mj.classifier.calibrate(classes, shots=(1,))
    trial.notes["also"] = chosen._asdict()
    return trial.test(mj.classifier.cosine_head(chosen.temperature), None, mj.data.episodes(classes, 5, 1, 5))


def meta_trained(trial, shots, scored_on="test.csv", **choices):
    table, file = table_files.read(FOLDER / "clinc150" / "train.csv"), trial.runs / "clinc150-without-money.parquet"
    table = table.only(~np.isin(table.names("label"), MONEY.split()))
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(table.cells), file)
    spec = mj.recipes.resolve("protonet", str(file), seed=trial.seed, **choices)
    setup, backbone = mj.recipes.setup(spec), spec.backbone
    run = trial.train(
        "-".join(["protonet-clinc150", *map(str, choices.values())]), setup, settings=mj.recipes.lasting(spec)
    )
    banking = mj.data.load(FOLDER / "banking77" / scored_on).all

    def scored(encoder):
        embedded = encoder.embedded(banking)
        directions = replace(embedded, x=embedded.x / np.linalg.norm(embedded.x, axis=1, keepdims=True))
        return trial.test(mj.protonet(mj.PIXELS), None, mj.data.episodes(directions, 20, shots, 5))

    score = scored(backbone.with_factors(storage.to_arrays(run.params["embedding"]["adapters"])))
    trial.compare(score, scored(backbone), "the frozen encoder")
    return score


@cache
def prompting():
    model = mj.backbones.load(LANGUAGE_MODEL)
    return model, mj.prompted(model), mj.data.load(FOLDER / "clinc150" / "train.csv")


SCORED = {}  # so that a row and its baseline are computed once


def prompted_score(trial, shots, run=None):
    model, learner, data = prompting()
    if (key := (shots, bool(run), trial.episodes)) not in SCORED:
        tasks = mj.named_episodes(model, data.test, 5, 5, 1, shown=shots, size=PROMPTED_TOKENS)
        SCORED[key] = trial.test(learner, run, tasks, PROMPTS)
    return SCORED[key]


def prompted(trial, shots):
    score = prompted_score(trial, shots)
    if shots:
        # The support sets differ in size, but the queries are the same.
        trial.compare(score, prompted_score(trial, 0)._replace(episodes=None), "no examples")
    return score


def prompted_after_training(trial):
    model, learner, data = prompting()
    tasks = mj.named_episodes(model, data.train, 5, 1, 1, size=PROMPTED_TOKENS)
    run = trial.train("prompted-clinc150", mj.Setup(learner, tasks, optax.adam(1e-3), steps=20, tasks_per_step=2))
    score = prompted_score(trial, 1, run)
    trial.compare(score, prompted_score(trial, 1), "the model as it came")
    return score


ROWS = {"calibration": Row(calibration, deviations=["validation texts"])}
for data in ("banking77", "clinc150"):
    ROWS[f"fit-{data}-names"] = Row(partial(fitted, data=data, shots=0))
    ROWS[f"fit-{data}-5s"] = Row(partial(fitted, data=data))
    ROWS[f"fit-{data}-5s-fine-tuned"] = Row(partial(fitted, data=data, fine_tune=True))
    ROWS[f"fit-{data}-5s-mpnet"] = Row(partial(fitted, data=data, backbone=MPNET))
    ROWS[f"fit-{data}-5s-mpnet-fine-tuned"] = Row(partial(fitted, data=data, backbone=MPNET, fine_tune=True))
for shots in (1, 5):
    ROWS[f"meta-trained-banking77-20w{shots}s"] = Row(partial(meta_trained, shots=shots, **GENTLY))
for shots in (0, 1, 5):
    ROWS[f"prompted-clinc150-5w{shots}s"] = Row(partial(prompted, shots=shots))
ROWS["prompted-clinc150-5w1s-meta-trained"] = Row(prompted_after_training)

if __name__ == "__main__":
    main(__file__, ROWS)
