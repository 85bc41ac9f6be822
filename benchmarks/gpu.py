"""Check and time the GPU path, from a checkout, with no Ray and no network: python -m benchmarks.gpu

The checks run side by side, and then the timings one after the other. Each part has a process of its own, since
CUDA does not recover from a fault, and a time limit. Results are printed and written as they come.
"""

import argparse
import json
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

Q25, Q3 = "qwen2_5_omni", "qwen3_omni_moe"
# The function in `gpu_parts` and its argument. A group's parts run together, and must end by its second of the run.
GROUPS = [
    (150, [("kernels", None), ("parity", Q3), ("parity", Q25)]),
    (370, [("timing", "auto")]),
    (465, [("timing", "torch")]),
    (555, [("tts", None)]),
    (590, [("products", None)]),
]


def run_part(part: tuple[str, str | None], options: argparse.Namespace, send: Callable[[dict], None]) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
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
        return {}

    attempt(f"end of {title(part)}", whole)


def child(part: tuple[str, str | None], options: argparse.Namespace, pipe) -> None:
    run_part(part, options, pipe.send)
    os._exit(0)  # a stage's thread may be stuck on the device


def title(part: tuple[str, str | None]) -> str:
    return " ".join(filter(None, part))


class Report:
    def __init__(self, path: Path) -> None:
        self.results: list[dict] = []
        self.start, self._path, self._lock = time.monotonic(), path, threading.Lock()

    def add(self, result: dict) -> None:
        with self._lock:
            self.results.append(result)
            figures = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in list(result.items())[2:])
            verdict = "ok    " if result["ok"] else "FAILED"
            print(
                f"{time.monotonic() - self.start:4.0f} s {verdict} {result['name']}  {', '.join(figures)}", flush=True
            )
            self._path.write_text(json.dumps({"version": 1, "results": self.results}, indent=1))


def watch(part: tuple[str, str | None], options: argparse.Namespace, report: Report, deadline: float) -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(part, options, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            report.add(ours.recv())
        report.add({"name": title(part), "ok": False, "error": "its time was up; see --patience"})
    except EOFError:
        process.join(5)
        if process.exitcode:
            report.add({"name": title(part), "ok": False, "error": f"its process ended with {process.exitcode}"})
    process.kill()
    process.join(5)


def compare(report: Report) -> None:
    steps = {(each["asked"], each["rows"]): each["ms"] for each in report.results if "ms" in each and "rows" in each}
    for (asked, rows), ms in steps.items():
        if asked == "auto" and ("torch", rows) in steps:
            report.add({"name": f"step of {rows} against torch's", "ok": True, "faster": steps["torch", rows] / ms})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=["tiny", "full"], default="full", help="of the model that is timed")
    parser.add_argument("--json", type=Path, default=Path(os.environ.get("OUT", "."), "gpu.json"))
    parser.add_argument("--only", choices=["kernels", "parity", "timing", "tts", "products"], action="append")
    parser.add_argument("--patience", type=float, help="multiplies the time limits; 6 on a CPU")
    options = parser.parse_args()
    report = Report(options.json)
    for seconds, parts in GROUPS:
        deadline = report.start + seconds * (options.patience or (1 if options.device == "cuda" else 6))
        wanted = [part for part in parts if not options.only or part[0] in options.only]
        threads = [threading.Thread(target=watch, args=(part, options, report, deadline)) for part in wanted]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    compare(report)
    sys.exit(not all(result["ok"] for result in report.results))


if __name__ == "__main__":
    main()
