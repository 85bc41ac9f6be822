"""Every private name of Ray or Starlette that we touch. A test looks each one up, to catch an upgrade that drops it."""

import asyncio
import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

NAMES = {
    "auto_init": "ray._private.auto_init_hook:auto_init_ray",
    "cluster_enabled": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "uv_hook_enabled": "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "local_clusters": "ray._private.services:find_gcs_addresses",
    "default_address": "ray._private.services:get_ray_address_from_environment",
    "reports_workers": "ray._private.worker:_worker_logs_enabled",
    "print_output": "ray._private.worker:print_to_stdstream",
    "actors": "ray._private.worker:global_worker.actors",
    "autoscaler_limits": "ray._private.state:state.get_max_resources_from_cluster_config",
    "serve_client": "ray.serve.context:_get_global_client",
    "set_serve_client": "ray.serve.context:_set_global_client",
    "serve_namespace": "ray.serve._private.constants:SERVE_NAMESPACE",
    "serve_loop": "ray.serve._private.router:SingletonThreadRouter._asyncio_loop",
    "add_replica_port": "ray.serve._private.replica:add_port_to_grpc_server",
    "route_path": "starlette._utils:get_route_path",
}
REPLICA_ATTRIBUTES = ("_replica_impl", "_shutting_down")  # from a Serve replica's actor; they exist only inside one
METRICS_PORT_OPTION = "_metrics_export_port"  # of ray.init
PREFERRED_NODE_OPTION = "_soft_target_node_id"  # of placement_group
NO_WAIT_OPTION = "_blocking"  # of serve.delete
_STOP_SECONDS = 2


def _place(name: str) -> tuple[Any, str]:
    module, path = NAMES[name].split(":")
    *holders, attribute = path.split(".")
    return functools.reduce(getattr, holders, importlib.import_module(module)), attribute


def get(name: str) -> Any:
    return getattr(*_place(name))


@contextlib.contextmanager
def replaced(name: str, value: Any) -> Iterator[None]:
    before = get(name)
    setattr(*_place(name), value)
    try:
        yield
    finally:
        setattr(*_place(name), before)


@contextlib.contextmanager
def no_stray_starts() -> Iterator[None]:
    """Serve's threads outlive a connection, and Ray would answer their next call by starting a cluster, as it comes.

    Within the block only the main thread can do that, and at its end those threads are stopped.
    """
    start = get("auto_init")
    with replaced("auto_init", lambda: start() if threading.current_thread() is threading.main_thread() else None):
        try:
            yield
        finally:
            if "ray.serve" in sys.modules:
                _stop_serve_threads()


def _stop_serve_threads() -> None:
    """Serve makes a new loop and a new client when it is next used."""
    get("set_serve_client")(None)
    if (loop := get("serve_loop")) is None:
        return
    stopped = threading.Event()

    def end() -> None:
        loop.stop()
        stopped.set()

    def stop() -> None:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.call_later(0.05, end)  # once they have unwound

    setattr(*_place("serve_loop"), None)
    loop.call_soon_threadsafe(stop)
    stopped.wait(_STOP_SECONDS)


def printing_output(show: Callable[[str, list[str], bool], None]) -> contextlib.AbstractContextManager[None]:
    """A `ray.init` within the block gives what actors print to `show(the actor's repr, lines, whether on stderr)`."""

    def handle(batch: dict[str, Any], **_: object) -> None:
        show(batch.get("actor_name") or "", batch["lines"], bool(batch.get("is_err")))  # Ray's own reports have no name

    return replaced("print_output", handle)


def running_serve() -> Any:
    """The client of the Serve that runs on this cluster, or None."""
    return get("serve_client")(raise_if_no_controller_running=False)


def autoscaler_limits() -> dict[str, float]:
    """The most of each resource that the cluster may grow to. Empty if it has no autoscaler."""
    return dict(get("autoscaler_limits")() or {})


def bind_replica_to(host: str) -> None:
    """Call it in a replica's constructor. Serve then opens the replica's own gRPC port, and would on all interfaces."""
    add_port = get("add_replica_port")
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    setattr(*_place("add_replica_port"), lambda server, _: add_port(server, address))


def replica_is_leaving() -> bool:
    (actor,) = filter(None, get("actors").values())
    return bool(functools.reduce(getattr, REPLICA_ATTRIBUTES, actor))


def route_path(scope: Any) -> str:
    """A request's path below the application's own."""
    return str(get("route_path")(scope))
