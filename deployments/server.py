"""Run the application on Serve for as long as a block lasts."""

import contextlib
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ray import serve
from ray.exceptions import RayError

import omni
from deployments.app import bind, check_server
from deployments.http.callers import Keyring
from deployments.kserve import grpc
from deployments.replica import check_guarded
from deployments.settings import with_key
from omni.errors import quote
from omni.runtime.ray import cluster, internals

_WATCH_SECONDS = 5


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    name: str = "omni"  # of the Serve application
    route_prefix: str = "/"
    metrics_port: int | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None


@contextlib.contextmanager
def serving(
    config: omni.Config, options: ServeOptions, ray_address: str | None, warn: Callable[[str], None]
) -> Iterator[str]:
    """Yields the server's URL once every stage is ready."""
    config = with_key(config)
    check_server(config, Keyring.of(config.server))
    host = options.host
    port = options.port
    if not re.fullmatch(r"/|(/[\w.-]+)+", options.route_prefix):
        raise omni.ConfigError(f"--route-prefix is a path such as /echo, not {quote(options.route_prefix)}")
    grpc_options = _grpc_options(config, options.grpc_port)
    tls = _tls_options(options)
    scheme = "https" if tls else "http"
    own_cluster = (ray_address or os.environ.get("RAY_ADDRESS") or "local") == "local"
    if own_cluster:
        check_guarded(host, port, config)
        # Serve takes in a whole gRPC message, by default of up to 2 GiB, before we can look at its key.
        most = min(int((config.limits.max_input_mb + 1) * 2**20), 2**31 - 1)
        os.environ.setdefault("RAY_SERVE_GRPC_MAX_MESSAGE_SIZE", str(most))
        _check_free(host, port)
        if options.grpc_port:
            _check_free("127.0.0.1", options.grpc_port, "--grpc-port")
        if options.metrics_port:
            _check_free("127.0.0.1", options.metrics_port, "--metrics-port")
    elif options.metrics_port:
        raise omni.ConfigError("a running cluster has its own metrics port; drop --metrics-port")
    metrics = {internals.METRICS_PORT_OPTION: options.metrics_port}
    with cluster.connection(ray_address, **metrics), contextlib.ExitStack() as undo:
        if running := internals.running_serve():
            details = running.get_serve_details()
            _check_vacant(options, details["applications"])
            if details.get("grpc_options", {}).get("grpc_servicer_functions"):
                warn("With several applications, gRPC clients must name theirs in the metadata `application`.")
            if grpc_options:
                raise omni.ConfigError("this cluster's Serve has its own gRPC port or none; drop --grpc-port")
            if tls:
                raise omni.ConfigError("this cluster's Serve has its own certificate or none; drop the --ssl options")
            scheme = "https" if running.http_config.ssl_certfile else "http"
            if (running.http_config.host, running.http_config.port) != (host, port):
                host = str(running.http_config.host)
                port = running.http_config.port
                warn(f"Serve already runs on this cluster, so its address {host}:{port} is kept.")
        else:
            check_guarded(host, port, config)
            serve.start(http_options={"host": host, "port": port, **tls}, grpc_options=grpc_options)
        if not own_cluster or running:
            undo.callback(_delete, options.name)
        try:
            handle = serve.run(bind(config, wait=False), name=options.name, route_prefix=options.route_prefix)
            handle.started.remote().result()
        except (RuntimeError, RayError) as error:
            raise omni.ConfigError(_why_it_failed(options.name) or str(getattr(error, "cause", error))) from None
        origin = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        try:
            yield origin + options.route_prefix.rstrip("/")
        except SystemExit:  # SIGTERM. Ctrl-C, or a second signal, does not wait.
            serve.delete(options.name, **{internals.NO_WAIT_OPTION: False})
            deadline = time.monotonic() + config.limits.request_timeout
            while options.name in serve.status().applications and time.monotonic() < deadline:
                time.sleep(0.2)
            raise


def watch_proxy(warn: Callable[[str], None]) -> NoReturn:
    """Serve replaces a dead HTTP proxy by itself, and says so only in its own logs."""
    known = _proxies()
    while True:
        time.sleep(_WATCH_SECONDS)
        if known - (now := _proxies()):
            warn("Serve's HTTP proxy was lost, with the requests that it carried; a new one is taking its place.")
        known = now


def _proxies() -> set[str]:
    details = internals.running_serve().get_serve_details()["proxies"].values()
    return {proxy["actor_id"] for proxy in details if proxy.get("actor_id")}


def _delete(name: str) -> None:
    with contextlib.suppress(TimeoutError):  # Serve goes on with it, once the running replies have ended
        serve.delete(name)


def _why_it_failed(name: str) -> str:
    """The last line of a replica's traceback, which Serve keeps out of its own error."""
    application = serve.status().applications.get(name)
    messages = [status.message.strip() for status in application.deployments.values()] if application else []
    return next((message.splitlines()[-1] for message in messages if message), "")


def _grpc_options(config: omni.Config, port: int | None) -> dict[str, Any] | None:
    if port is None:
        return None
    if not config.server.has_keys:
        raise omni.ConfigError("Serve opens the gRPC port on every interface, so --grpc-port needs an --api-key")
    grpc.messages()
    return {"port": port, "grpc_servicer_functions": [grpc.SERVICER], "enable_reflection": False}


def _tls_options(options: ServeOptions) -> dict[str, str]:
    """Loaded here first, since Serve's proxy would fail on a bad file out of sight."""
    certificate = options.ssl_certfile
    key = options.ssl_keyfile
    if not (certificate or key):
        return {}
    if not (certificate and key):
        raise omni.ConfigError("TLS needs both --ssl-certfile and --ssl-keyfile; one PEM file may serve as both")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        advice = "give a PEM certificate and its own key, with no password"
        raise omni.ConfigError(f"cannot load {certificate} with {key} ({error.strerror}); {advice}") from None
    return {"ssl_certfile": str(certificate.absolute()), "ssl_keyfile": str(key.absolute())}


def _check_free(host: str, port: int, flags: str = "--host or --port") -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise omni.ConfigError(f"cannot listen on {host}:{port} ({reason}); choose another {flags}") from None


def _check_vacant(options: ServeOptions, details: dict[str, Any]) -> None:
    if options.name in details:
        raise omni.ConfigError(
            f"this cluster already serves an application named {options.name}; choose another --name"
        )
    for name, application in details.items():
        if application.get("route_prefix") == options.route_prefix:
            raise omni.ConfigError(
                f"the application {name} has the path {options.route_prefix}; choose another --route-prefix"
            )
