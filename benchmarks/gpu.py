"""Check and time the GPU path, from a checkout and with no network: python -m benchmarks.gpu

The checks run side by side, and then the timings one after the other. Each part has a process of its own, since
CUDA does not recover from a fault, and a time limit. At the end it prints a report to paste into a bug.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil

Part = tuple[str, str | None]  # the function in `gpu_parts`, and its argument
Q25 = "qwen2_5_omni"
Q3 = "qwen3_omni_moe"
# The seconds that a group may take, and its parts, which run together.
GROUPS: list[tuple[int, list[Part]]] = [
    (240, [("kernels", None), ("parity", Q3), ("parity", Q25)]),
    (300, [("tests", None)]),
    (240, [("timing", "ray")]),
    (240, [("timing", "local")]),
    (120, [("timing", "torch")]),
    (180, [("tts", "ray")]),
    (180, [("tts", "local")]),
    (60, [("matmuls", None)]),
]
PACKAGES = ("torch", "triton", "transformers", "ray")


def run_part(part: Part, options: argparse.Namespace, send: Callable[[dict], None]) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ.pop("RAY_ADDRESS", None)
    if options.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": ""} | ({} if part[0] in ("timing", "tts") else {"TRITON_INTERPRET": "1"})

    def attempt(name: str, work: Callable[[], dict]) -> None:
        try:
            send({"name": name, "ok": True} | work())
        except Exception as error:
            traceback.print_exc()
            send({"name": name, "ok": False, "error": f"{type(error).__name__}: {error}"[:1000]})

    def whole() -> dict:
        from benchmarks import gpu_parts

        gpu_parts.require(options.device)
        getattr(gpu_parts, part[0])(part[1], options, attempt)
        return {"brief": True}

    attempt(f"end of {title(part)}", whole)


def child(part: Part, options: argparse.Namespace, pipe) -> None:
    run_part(part, options, pipe.send)
    os._exit(0)  # a stage's thread may be stuck on the device


def title(part: Part) -> str:
    return " ".join(filter(None, part))


def line(result: dict) -> str:
    figures = {key: value for key, value in result.items() if key not in ("name", "ok", "brief") and value != []}
    shown = (f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items())
    return f"{'ok    ' if result['ok'] else 'FAILED'} {result['name']}  {', '.join(shown)}".rstrip()


def machine() -> list[str]:
    """What a bug's reader needs to know, with nothing that names the machine or its user."""

    def output(*command: str) -> str:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
        return "unknown"

    def version(package: str) -> str:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return f"{package} {importlib.metadata.version(package)}"
        return f"no {package}"

    cards = output("nvidia-smi", "--query-gpu=name,memory.total,memory.used,driver_version", "--format=csv,noheader")
    mps = any(each.info["name"].startswith("nvidia-cuda-mps") for each in psutil.process_iter(["name"], ""))
    return [
        f"commit {output('git', 'describe', '--always', '--dirty')}",
        *(f"GPU, memory, in use, driver: {card}" for card in cards.splitlines()),
        f"MPS {'on' if mps else 'off'}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}, {', '.join(map(version, PACKAGES))}",
    ]


class Report:
    """Results are printed and written as they come. Those marked `brief` are only counted at the end, if they pass."""

    def __init__(self, path: Path) -> None:
        self.results: list[dict] = []
        self._machine = machine()
        self._start = time.monotonic()
        self._path = path
        self._lock = threading.Lock()

    def add(self, result: dict) -> None:
        with self._lock:
            self.results.append(result)
            print(f"{time.monotonic() - self._start:4.0f} s {line(result)}", file=sys.stderr, flush=True)
            whole = {"version": 2, "machine": self._machine, "results": self.results}
            self._path.write_text(json.dumps(whole, indent=1))

    def text(self) -> str:
        shown = [line(each) for each in self.results if not (each["ok"] and each.get("brief"))]
        failed = sum(not each["ok"] for each in self.results)
        total = f"{len(self.results) - failed} passed, {failed} failed"
        return "\n".join(["```", *self._machine, "", *shown, "", total, "```"])


def watch(part: Part, options: argparse.Namespace, report: Report, deadline: float) -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(part, options, theirs))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            report.add(ours.recv())
        report.add({"name": title(part), "ok": False, "error": "its time was up; see --patience"})
        for each in psutil.Process(process.pid).children(recursive=True):  # its Ray cluster, which holds the GPU
            with contextlib.suppress(psutil.Error):
                each.kill()
    except EOFError:
        process.join(5)
        if process.exitcode:
            report.add({"name": title(part), "ok": False, "error": f"its process ended with {process.exitcode}"})
    process.kill()
    process.join(5)


def compare(report: Report) -> None:
    times = {each["name"]: each["ms"] for each in report.results if "ms" in each}
    for name, ms in times.items():
        if name.startswith("local") and (theirs := times.get(name.replace("local", "torch"))):
            report.add({"name": f"{name} against torch's", "ok": True, "faster": theirs / ms})


def main() -> None:
    names = sorted({word for _, parts in GROUPS for part in parts for word in (part[0], title(part))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["tiny", "full"], default="full", help="of the model that is timed")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    parser.add_argument("--only", choices=names, action="append")
    parser.add_argument("--patience", type=float, help="multiplies the time limits; 6 on a CPU")
    options = parser.parse_args()
    report = Report(options.json)
    for seconds, parts in GROUPS:
        deadline = time.monotonic() + seconds * (options.patience or (1 if options.device == "cuda" else 6))
        wanted = [part for part in parts if not options.only or {part[0], title(part)} & set(options.only)]
        if any("ray" in part for part in wanted) and not importlib.util.find_spec("ray"):
            report.add({"name": title(wanted[0]), "ok": True, "skipped": "since Ray is not installed"})
            continue
        threads = [threading.Thread(target=watch, args=(part, options, report, deadline)) for part in wanted]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    compare(report)
    print(report.text())
    sys.exit(not all(result["ok"] for result in report.results))


if __name__ == "__main__":
    main()
