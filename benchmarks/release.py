"""This code against an earlier commit, in turns and with the same packages: python -m benchmarks.release [COMMIT]"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import qwen
from benchmarks.lite import server

RELEASE, ROUNDS = "93d8c14", 3
HERE = Path(__file__).parent.parent
_REPLIES = """
import sys, omni
from benchmarks import qwen
with omni.Pipeline(sys.argv[1], overrides={"thinker.prefix_cache": False, "talker.prefix_cache": False}) as pipeline:
    print([qwen.listen(pipeline, qwen.STEPS[qwen.Q3])[1] / qwen.SECONDS for _ in range(4)][1:])
"""


def inside(tree: Path, **variables: str) -> dict:
    return {"cwd": tree, "env": os.environ | {"PYTHONPATH": str(tree)} | variables}


def start(tree: Path, **variables: str) -> float:
    with server(**inside(tree, **variables), stderr=subprocess.DEVNULL) as (_, _, seconds):
        return seconds


def real_time_factor(tree: Path, checkpoint: str) -> float:
    printed = subprocess.check_output([sys.executable, "-c", _REPLIES, checkpoint], **inside(tree), timeout=600)
    return median(json.loads(printed.splitlines()[-1]))


def main(commit: str = RELEASE) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (old := Path(folder, "old")).mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        cache = {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))}
        first = start(HERE, **cache)
        theirs, ours = map(median, zip(*[(start(old), start(HERE, **cache)) for _ in range(ROUNDS)], strict=True))
        print(f"start to healthy      {ours:.1f} s against {theirs:.1f}: {ours / theirs:.2f}x the time (target 0.7x)")
        print(f"the very first start  {first - ours:.1f} s more (target 20 s)", flush=True)
        qwen.apart(qwen.make, qwen.Q3, checkpoint := str(Path(folder, "qwen3")), "mid")
        turns = [(real_time_factor(old, checkpoint), real_time_factor(HERE, checkpoint)) for _ in range(ROUNDS)]
        theirs, ours = map(median, zip(*turns, strict=True))
        print(f"Qwen3-Omni real time  {ours:.2f} against {theirs:.2f}: {theirs / ours:.2f}x better (target 2x)")


if __name__ == "__main__":
    main(*sys.argv[1:])
