"""The accelerator's queue keeps its order, resumes a job that it cut off, and goes past one that fails."""

import runpy
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_the_queue_resumes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    run_piece, trace = runpy.run_path(str(SCRIPTS / "work_queue.py"))["run_piece"], tmp_path / "trace"

    def job(letter, then=""):
        return [
            "-c",
            f"import sys, time; print(end='{letter}', file=open(sys.argv[1], 'a'), flush=True); {then}",
            trace,
        ]

    slow_at_first = job("c", "time.sleep(60 * (open(sys.argv[1]).read().count('c') == 1))")
    stages = [[{"a": job("a"), "b": job("b", "sys.exit(1)"), "c": slow_at_first}], [{"d": job("d")}]]
    assert (run_piece(stages, tmp_path, 5), trace.read_text()) == (False, "abc")
    assert (run_piece(stages, tmp_path, 30), trace.read_text()) == (True, "abccd")
    assert [file.stem for file in tmp_path.glob("*.failed")] == ["b"]
