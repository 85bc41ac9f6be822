"""The fastest things that a user could pick instead. Each runs in the environment that `make bench` builds for them."""

import contextlib
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import omni
from omni.models import hub
from omni.models.threads import thread_count

PYTHON = Path(__file__).parents[1] / ".venv/peers/bin/python"
THREADS = thread_count(omni.Config().stage("thinker"), 1)
# The converter needs our torch and transformers, and the peer's ctranslate2.
_CONVERT = """import sys; sys.path.append(sys.argv[1])
from ctranslate2.converters import TransformersConverter
converter = TransformersConverter(sys.argv[2], copy_files=["tokenizer.json", "preprocessor_config.json"])
converter.convert(sys.argv[3], quantization="int8", force=True)"""

Peer = Callable[..., Any]


@contextlib.contextmanager
def running(script: str, *arguments: object) -> Iterator[Peer]:
    """A call sends its arguments as a line of JSON, and returns the line that comes back."""
    command = list(map(str, [PYTHON, Path(__file__).with_name(script), *arguments]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes, text=True) as process:

        def call(*values: object) -> Any:
            print(json.dumps(values), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"the peer ended with status {process.wait()}: {shlex.join(command)}")
            time.sleep(0.1)  # its threads spin for a while
            return json.loads(line)

        yield call


def llama_cpp(model: str, kind: str) -> contextlib.AbstractContextManager[Peer]:
    return running("llama_peer.py", hub.fetch_checkpoint(model), THREADS, kind)


def convert_whisper(model: str, folder: Path) -> Path:
    """For faster-whisper, at int8."""
    site = next(PYTHON.parents[1].glob("lib/*/site-packages"))
    subprocess.run([sys.executable, "-c", _CONVERT, site, hub.fetch_checkpoint(model), folder / "whisper"], check=True)
    return folder / "whisper"
