"""Time texts beside sentence-transformers and SetFit, on the same encoder, data and cores.

FOLDER has `banking77/` and `clinc150/`, as for experiments/texts.py.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from run import RESULTS, alone

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 15  # of Banking77, for SetFit, whose time grows with the examples


def read(file, intents=None):
    with file.open(encoding="utf-8") as lines:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(lines)]
    kept = sorted({label for _, label in rows})[:intents]
    return [list(each) for each in zip(*(row for row in rows if row[1] in kept), strict=True)]


def seconds(call, repeats=2):
    """The fastest of some calls after the first."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def embedding_times(side, workloads):
    if side == "ours":
        import metajax as mj

        mj.use_all_cores()
        embed = mj.backbones.load(ENCODER).embed
    else:
        from sentence_transformers import SentenceTransformer

        embed = SentenceTransformer(ENCODER, device="cpu").encode
    return {
        name: seconds(lambda texts=texts: embed(texts), 2 + 8 * (len(texts) < 20)) for name, texts in workloads.items()
    }


def fit_and_score(side, train, test):
    """From an encoder on disk to a classifier, without the imports."""
    if side == "SetFit":
        import datasets
        import setfit

        began, model = time.perf_counter(), setfit.SetFitModel.from_pretrained(ENCODER, device="cpu")
        with tempfile.TemporaryDirectory() as folder:
            arguments = setfit.TrainingArguments(folder, num_iterations=20, save_strategy="no", report_to="none")
            examples = datasets.Dataset.from_dict({"text": train[0], "label": train[1]})
            setfit.Trainer(model, arguments, train_dataset=examples).train()
        taken, answers = time.perf_counter() - began, model.predict(test[0])
    else:
        import metajax as mj

        mj.use_all_cores()
        fit = mj.fit
        began, classifier = time.perf_counter(), fit(*train, backbone=ENCODER, fine_tune=side == "fine-tuned")
        taken, answers = time.perf_counter() - began, [each.label for each in classifier.predict(test[0])]
    return {"seconds": taken, "accuracy": 100 * float(np.mean(np.array(answers) == test[1]))}


def command_time(table):
    """Of the whole command, with nothing compiled beforehand."""
    with tempfile.TemporaryDirectory() as folder:
        began, command = time.perf_counter(), [sys.executable, "-m", "metajax", "fit", table, f"--out={folder}/file"]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"METAJAX_CACHE": folder})
        return time.perf_counter() - began


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("parts", nargs=-1, type=click.Choice(["embedding", "commands", "setfit"]))
@click.option("--save", is_flag=True)
def main(folder, parts, save):
    file, parts = RESULTS.with_name("speed-texts.json"), parts or ("embedding", "commands", "setfit")
    results = json.loads(file.read_bytes()) if file.exists() else {}
    if "embedding" in parts:
        texts = read(folder / "banking77" / "valid.csv")[0]
        workloads = {"1 question": texts[:1], "10 questions": texts[:1000:100], "770 questions": texts[::2]}
        workloads["40 paragraphs"] = [" ".join(texts[i * 20 : i * 20 + 4 + i % 12]) for i in range(40)]
        theirs, ours = (alone(embedding_times, side, workloads) for side in ("theirs", "ours"))
        results["embedding"] = {name: {"seconds": ours[name], "peer_seconds": theirs[name]} for name in workloads}
    if "commands" in parts:
        results["commands"] = {data: command_time(folder / data / "train_5.csv") for data in ("banking77", "clinc150")}
    if "setfit" in parts:
        train, test = (read(folder / "banking77" / name, INTENTS) for name in ("train_5.csv", "test.csv"))
        results["setfit"] = {
            side: alone(fit_and_score, side, train, test) for side in ("plain", "fine-tuned", "SetFit")
        }
    click.echo(json.dumps(results, indent=2))
    if save:
        file.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
