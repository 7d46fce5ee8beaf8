"""Work through the tests, the benchmark and papers' rows on a GPU, in that order. Running it again resumes.

The work comes in pieces of a few minutes. A job that a piece cuts off is run again in the next, where a paper's row
goes on from its checkpoint. A job that fails is named, and is not tried again until its `.failed` file is deleted.
"""

import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click
from benchmark.workloads import NAMES, SECOND_ORDER

ROOT = Path(__file__).parents[1]
TESTS = ("models", "methods", "training", "runs", "data", "classifier")
PAPERS = ("maml", "reptile", "meta_sgd", "protonet", "matching", "meta_transfer")
SECONDS_TO_SAVE = 45


def stages(out, tiny, arguments):
    """Each is a list of lanes that run side by side. A lane has its jobs' arguments to Python, by name."""
    pytest = ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=14"]
    for name in ["test_losses.py"] if tiny else TESTS:
        yield [{f"tests-{name}": [*pytest, f"tests/{name}"]}]
    others = [name for name in NAMES if name not in SECOND_ORDER]
    groups = [["sinusoid"]] if tiny else [list(SECOND_ORDER), *(others[i : i + 4] for i in range(0, len(others), 4))]
    for names in groups:
        options = ["--out", out / f"benchmark-{names[0]}.json", *["--gpu"] * (not tiny)]
        yield [{f"benchmark-{names[0]}": ["scripts/benchmark/run.py", *names, *options]}]
    for name in ["sine"] if tiny else SECOND_ORDER:
        yield [{f"lowerings-{name}": ["scripts/benchmark/lowerings.py", name]}]
    lanes = []
    for paper in ("maml", "meta_sgd") if tiny else PAPERS:  # rows may share a model, so a paper has one lane
        script = f"experiments/{paper}.py"
        rows = list(runpy.run_path(str(ROOT / script))["ROWS"])
        rows = [row for row in rows if "sinusoid" in row][:1] if tiny else rows
        options = ["--runs", out / "runs", *(["--steps=2", "--episodes=2"] if tiny else ["--record"]), *arguments]
        lanes.append({f"{paper}-{row}": [script, row, *options] for row in rows})
    yield lanes


def waiting(lane, out):
    return [name for name in lane if not any((out / f"{name}.{end}").exists() for end in ("done", "failed"))]


def run_lane(lane, out, deadline):
    for name in waiting(lane, out):
        # Many processes that tune kernels at once would starve each other, and cuBLAS alone compiles far sooner.
        flags = "--xla_gpu_enable_triton_gemm=false" + " --xla_gpu_autotune_level=0" * name.startswith("tests")
        environment = {**os.environ, "XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with (out / f"{name}.log").open("a") as log:
            command = [sys.executable, *map(str, lane[name])]
            job = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            end = "failed" if job.wait(deadline - time.monotonic()) else "done"
        except subprocess.TimeoutExpired:
            job.terminate()  # on which training saves a checkpoint
            with suppress(subprocess.TimeoutExpired):
                job.wait(SECONDS_TO_SAVE)
            job.kill()
            click.echo(f"{name}: cut off")
            return
        (out / f"{name}.{end}").touch()
        click.echo(f"{name}: {end}")


def run_piece(stages, out, seconds):
    """Whether all the work is done."""
    deadline = time.monotonic() + seconds
    for lanes in stages:
        with ThreadPoolExecutor(len(lanes)) as pool:
            list(pool.map(lambda lane: run_lane(lane, out, deadline), lanes))
        if any(waiting(lane, out) for lane in lanes):
            return False
    return True


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--out", type=Path, default=ROOT / "runs" / "accelerator", help="For logs, timings and models.")
@click.option("--minutes", default=9.0, help="Of each piece.")
@click.option("--pieces", type=int, help="Stop after this many.  [default: go on to the end]")
@click.option("--tiny", is_flag=True, help="Try each kind of job on a CPU, and record nothing.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[OPTIONS OF THE PAPERS' SCRIPTS]")
def main(out, minutes, pieces, tiny, arguments):
    out = out.resolve() / "tiny" if tiny else out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    work = list(stages(out, tiny, arguments))
    finished = any(run_piece(work, out, 60 * minutes) for _ in range(pieces or sys.maxsize))
    click.echo("All is done." if finished else "There is more to do. Run this again.")
    if failed := sorted(file.stem for file in out.glob("*.failed")):
        raise click.ClickException(f"These failed, and their logs are in {out}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
