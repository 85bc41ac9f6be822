"""Run the application on Serve for as long as a block lasts."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client

import omni
from deployments.app import bind
from omni.runtime import cluster

APP_NAME = "omni"


@contextlib.contextmanager
def serving(
    config: omni.Config, host: str, port: int, ray_address: str | None, warn: Callable[[str], None]
) -> Iterator[str]:
    """Yields the server's URL once every stage is ready."""
    own_cluster = (ray_address or os.environ.get("RAY_ADDRESS") or "local") == "local"
    if own_cluster:
        _check_free(host, port)
    with cluster.connection(ray_address), contextlib.ExitStack() as undo:
        if running := _get_global_client(raise_if_no_controller_running=False):
            _check_vacant()
            if (running.http_config.host, running.http_config.port) != (host, port):
                host, port = str(running.http_config.host), running.http_config.port
                warn(f"Serve already runs on this cluster, so its address {host}:{port} is kept.")
            undo.callback(serve.delete, APP_NAME)
        else:
            serve.start(http_options={"host": host, "port": port})
            if not own_cluster:
                undo.callback(serve.delete, APP_NAME)
        if host not in ("127.0.0.1", "localhost", "::1"):
            warn(f"warning: anyone who can reach {host}:{port} can use this server; it asks for no key.")
        try:
            serve.run(bind(config, wait=False), name=APP_NAME).started.remote().result()
        except (RuntimeError, RayError) as error:
            raise omni.ConfigError(str(getattr(error, "cause", error))) from None
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise omni.ConfigError(f"cannot listen on {host}:{port} ({reason}); choose another --host or --port") from None


def _check_vacant() -> None:
    if APP_NAME in serve.status().applications:
        raise omni.ConfigError(f"this cluster already serves an application named {APP_NAME}; delete it first")
