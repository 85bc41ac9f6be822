"""Join a Ray cluster as it is, or start one that listens on loopback and contacts nothing."""

import contextlib
import ipaddress
import logging
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from omni.errors import ConfigError
from omni.graph.families import shadowing_file
from omni.runtime.ray import internals

STAGE_PREFIX = "omni stage "  # of a stage actor's repr, by which Ray labels its output
_REAL_HOME = "OMNI_REAL_HOME"
_USAGE_LINE = re.compile(r" -- (usage \{.*\})$")
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on every system, makes the node's address 127.0.0.1
# Ray's housekeeping runs ten times a second by default, and each time it stalls the stages' threads.
_CALM = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",  # by default any other busy process starves the stages
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # a dead proxy is replaced after three checks, by default 10 s apart
}
# Serve's handles leave gRPC threads behind. With its fork handlers on, gRPC starts them again in each forked child,
# and aborts about one child in 400, such as the control store of the next cluster. It reads this at its first channel.
_NO_FORK_HANDLERS = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
_EXIT_SECONDS = 3
_OUTPUT_SECONDS = 0.3  # for the last lines that stages printed to arrive

_lock = threading.Lock()
_users = 0
_teardown = contextlib.ExitStack()


def private_environment(home: Path) -> dict[str, str]:
    """The variables for a silent, loopback-only head node. `home` is an empty folder that it may keep."""
    # A head asks the cloud metadata addresses who its provider is, unless this file is in its home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real = Path.home()
    cache = os.environ.get("XDG_CACHE_HOME", str(real / ".cache"))
    return (
        _LOOPBACK
        | _shared_token(real)
        | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # not a URL, so even the opt-out report opens no socket
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` has the working folder uploaded
            "HOME": str(home),
            "XDG_CACHE_HOME": cache,  # where the compiled kernels are
            "HF_HOME": os.environ.get("HF_HOME", os.path.join(cache, "huggingface")),
            _REAL_HOME: str(real),
        }
    )


def _shared_token(home: Path) -> dict[str, str]:
    """Keep Ray's token where it always is, so that the user's other processes can connect."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return {}
    token = home / ".ray" / "auth_token"
    # Made here, since Ray would announce it on the terminal. In a read-only home the cluster keeps its own.
    with contextlib.suppress(OSError):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with open(token, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if token.is_file() else {}


def restore_home() -> None:
    """Give a worker of a private cluster the user's own home folder back."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]


@contextlib.contextmanager
def connection(address: str | None = None, **head_options: Any) -> Iterator[None]:
    """Be connected to Ray: as already, else to `address` or RAY_ADDRESS, else to a new private cluster.

    What this module connected or started goes when its last user leaves.
    """
    import ray

    global _users, _teardown
    with _lock:
        if not ray.is_initialized():
            _teardown.close()  # somebody else has shut Ray down
            with contextlib.ExitStack() as undo:
                address = address or os.environ.get("RAY_ADDRESS") or "local"
                undo.enter_context(_environment(_unless_set(_NO_FORK_HANDLERS)))
                _keep_quiet(undo)
                undo.enter_context(internals.no_stray_starts())
                if address == "local":
                    _start(undo, head_options)
                else:
                    _join(undo, address)
                undo.callback(time.sleep, _OUTPUT_SECONDS)
                _teardown = undo.pop_all()
        elif address not in (None, "auto") and not _users:
            current = ray.get_runtime_context().gcs_address
            if str(address).replace("localhost", "127.0.0.1") != current:
                raise ConfigError(f"this process is connected to Ray at {current}, not {address}; drop the address")
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _teardown.close()


def ray_cluster(address: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Be on a cluster, found or started as a Pipeline would, for Serve calls of your own."""
    return connection(address)


def _start(undo: contextlib.ExitStack, head_options: Mapping[str, Any]) -> None:
    import ray

    home = undo.enter_context(tempfile.TemporaryDirectory(prefix="omni-ray-", ignore_cleanup_errors=True))
    _use_loopback(undo)
    before = set(psutil.Process().children())
    roots: set[psutil.Process] = set()
    undo.callback(_shut_down, roots)
    try:
        with (
            _environment(private_environment(Path(home)) | _unless_set(_CALM)),
            _harmless_folder(),
            _plain_sigterm(),
        ):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **head_options)
    finally:
        roots |= set(psutil.Process().children()) - before


def _join(undo: contextlib.ExitStack, address: str) -> None:
    import ray

    try:
        if address == "auto":
            found = sorted(internals.get("local_clusters")())
            if len(found) > 1 and not os.environ.get("RAY_ADDRESS"):
                raise ConfigError(f"several Ray clusters run here ({', '.join(found)}); name one as ray_address")
            address = internals.get("default_address")(address, None)
        if _listens_on_loopback_alone(address):
            _use_loopback(undo)  # or Ray would rewrite 127.0.0.1 to the outward address, where nothing listens
        undo.callback(ray.shutdown)
        with _harmless_folder(), _plain_sigterm():
            ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}; is it running? {error}") from error


def _listens_on_loopback_alone(address: str) -> bool:
    """Also refuses a local port where nothing listens, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if host not in ("127.0.0.1", "localhost", "[::1]"):
        return False
    try:
        listening = [s.laddr for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
    except psutil.AccessDenied:  # macOS, where Ray keeps to loopback anyway
        return False
    bound = [ipaddress.ip_address(laddr.ip) for laddr in listening if laddr and str(laddr.port) == port]
    if not bound:
        raise ConnectionError("nothing listens on that port")
    return not any(ip.is_unspecified for ip in bound)


def _keep_quiet(undo: contextlib.ExitStack) -> None:
    """Of all that Ray would print, show only what the stages do: not Serve's lines, nor reports of dead workers."""
    serve_log = logging.getLogger("ray.serve")
    undo.callback(setattr, serve_log, "disabled", serve_log.disabled)
    serve_log.disabled = True
    undo.enter_context(internals.replaced("reports_workers", False))
    undo.enter_context(internals.printing_output(_show_output))


def _show_output(actor: str, lines: list[str], is_error: bool) -> None:
    """All that a stage prints, and of a Serve replica's log the lines of usage."""
    if actor.startswith(STAGE_PREFIX):
        lines = [f"[{actor.removeprefix(STAGE_PREFIX)}] {line}" for line in lines]
    else:
        lines = [found[1] for line in lines if (found := _USAGE_LINE.search(line))]
    with contextlib.suppress(OSError, ValueError):  # a closed terminal must not end Ray's thread
        print(*(f"{line}\n" for line in lines), sep="", end="", file=sys.stderr if is_error else sys.stdout, flush=True)


def _use_loopback(undo: contextlib.ExitStack) -> None:
    """Ray reads these variables at import, which may be long past, so its constants are set as well."""
    undo.enter_context(_environment(_LOOPBACK))
    for name in ("cluster_enabled", "uv_hook_enabled"):
        undo.enter_context(internals.replaced(name, False))


def _unless_set(values: Mapping[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in values.items()}


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _harmless_folder() -> contextlib.AbstractContextManager[object]:
    """Ray puts the working folder first on every worker's path, where a user's stages.py would hide ours."""
    return contextlib.chdir(os.sep) if shadowing_file([os.getcwd()]) else contextlib.nullcontext()


@contextlib.contextmanager
def _plain_sigterm() -> Iterator[None]:
    """Ray's C++ handler prints a stack dump. Put back the program's own, or else Ray's Python one, which exits."""
    before = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, before if callable(before) else signal.getsignal(signal.SIGTERM))


def _shut_down(roots: set[psutil.Process]) -> None:
    """Stop the cluster, and see its processes gone: Ray's agents and workers outlive `ray.shutdown`."""
    import ray

    with _uninterrupted():
        processes = set(roots)
        for root in roots:
            with contextlib.suppress(psutil.Error):
                processes.update(root.children(recursive=True))
        ray.shutdown()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(list(roots), _EXIT_SECONDS)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut the clean-up short."""
    on_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN) if on_main else None
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGINT, previous)
