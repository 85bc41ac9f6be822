"""Compile the numba kernels once, and keep them on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni.engine.scheduling.plan import BLOCK_SIZE
from omni.models.hub import cache_home

_LOCK_SECONDS = 300
_CHECKSUM = "sha256"
_ONE_THREAD = threading.Lock()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    run: Callable[[int, int, int, int, int], None]  # `ops.run`, which lets go of the GIL
    kernels: dict[str, Any]  # by their names in `ops`; each has an `address`


def cache_folder() -> Path:
    """Named for all that the code depends on, since numba itself watches only the file that holds a function."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    target = [platform.machine(), *(os.environ.get(f"NUMBA_CPU_{name}") for name in ("NAME", "FEATURES"))]
    versions = [importlib.metadata.version("numba"), sys.version, *((path, path.stat().st_mtime) for path in sources)]
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home(), "ray-omni")
    return root / f"kernels-{hashlib.sha256(repr([target, versions, BLOCK_SIZE]).encode()).hexdigest()[:16]}"


def precompile() -> None:
    """If they are not on disk yet, compile them here, where the user can be told why the start takes longer."""
    with contextlib.suppress(ImportError, OSError):  # the stage that needs them meets the same error, and reports it
        if not (cache_folder() / _CHECKSUM).exists():
            load_compiled()


def load_compiled() -> Compiled | str:
    """The kernels, or why numba cannot run here, which is logged once."""
    with _ONE_THREAD:
        return _load()


@functools.cache
def _load() -> Compiled | str:
    try:
        return _compile()
    except Exception as error:  # a missing package, a NumPy that is too new for it, no executable memory, ...
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        log.warning("numba cannot load (%s), so torch's kernels run, slower and in twice the memory", reason)
        return reason


def _compile() -> Compiled:
    import numba
    from filelock import FileLock

    if os.name != "posix" or numba.config.DISABLE_JIT:
        raise RuntimeError("the kernels need a POSIX system, and NUMBA_DISABLE_JIT unset")
    from omni.engine.kernels.cpu import maths, ops

    def jit(decorator: Any, function: Any, **options: bool) -> Any:
        signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
        return decorator(signature, **maths.OPTIONS, **options)(function)

    def build(cache: bool) -> Compiled:
        kernels = {kernel.__name__: jit(numba.cfunc, kernel, cache=cache) for kernel in ops.KERNELS}
        return Compiled(jit(numba.njit, ops.run, cache=cache, nogil=True), kernels)

    folder = cache_folder()
    checksum = folder / _CHECKSUM
    users_folder = numba.config.CACHE_DIR
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", _LOCK_SECONDS):  # of stages that start together, one compiles and the rest read
            if not checksum.is_file() or checksum.read_bytes() != _checksum(folder):  # numba would run damaged code
                log.warning("compiling the CPU kernels for this machine, which takes about 20 s and is done once")
                for file in _cached_files(folder):
                    file.unlink()
            numba.config.CACHE_DIR = str(folder)
            compiled = build(cache=True)
            # Even a sound folder gains files, when a machine with another processor shares it.
            if not all(kernel.cache_hits for kernel in compiled.kernels.values()):
                checksum.write_bytes(_checksum(folder))
            return compiled
    except OSError as error:
        advice = "delete that folder, or set NUMBA_CACHE_DIR to one that can be written"
        log.warning("compiling the CPU kernels at every start, since %s is unusable (%s); %s", folder, error, advice)
        return build(cache=False)
    finally:
        numba.config.CACHE_DIR = users_folder


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in _cached_files(folder))).digest()


def _cached_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.nb[ci]"))
