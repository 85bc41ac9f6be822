"""The Ray Serve application. One replica has a whole pipeline of each model."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig
from ray.serve.exceptions import RayServeException
from ray.util.client import ray as ray_client

import omni
from deployments.http.callers import Callers, Keyring
from deployments.replica import Replica, surges
from deployments.settings import model_configs, with_key, with_models_read
from omni.config import MAX_CONNECTIONS, load_config
from omni.graph import families
from omni.models import hub
from omni.models.loading import make_graph, settle

# Never reached, since `user_config` may raise our own limits. Those refuse a request before its body is read.
_MAX_ONGOING = 4 * MAX_CONNECTIONS
_TARGET_REQUESTS = 8  # for each pipeline, when they scale


class DeployError(omni.ConfigError, RayServeException):
    """Serve's status shows its own kind of error with no traceback."""


def build(args: Mapping[str, Any] | None = None) -> serve.Application:
    """`args` holds the keys of a pipeline YAML file, or `--set` keys such as `thinker.model`.

    Its `model` may also be an omni.Graph.
    """
    args = dict(args or {})
    graph = args.pop("model") if isinstance(args.get("model"), omni.Graph) else None
    try:
        _refuse_logged_key(args)
        config = load_config("graph" if graph else "lite", args)
        for each in model_configs(config):
            if checked := (graph if each is config else None) or _graph_as_seen_here(each):
                families.check_config(checked, settle(each, checked))
        return bind(settle(config, graph) if graph else config, wait=True, graph=graph)
    except omni.ConfigError as error:
        raise DeployError(str(error)) from None


def _graph_as_seen_here(config: omni.Config) -> omni.Graph | None:
    """Making it finds typos before any replica is touched, and resolves each model's revision for all of them."""
    try:
        return make_graph(config)
    except omni.ConfigError:
        if ray.is_initialized() and not ray_client.is_connected() and sum(n["Alive"] for n in ray.nodes()) == 1:
            raise
        return None  # the replica's node may have a folder or a module that this one lacks


def _refuse_logged_key(args: Mapping[str, Any]) -> None:
    """Serve builds a file's application in a task of its own, and writes the file's args to its logs and status."""
    server = args.get("server")
    has_key = "server.api_key" in args or (isinstance(server, Mapping) and "api_key" in server)
    if has_key and ray.is_initialized() and ray.get_runtime_context().get_task_id():
        raise omni.ConfigError(
            "Serve writes a file's args to its logs, so server.api_key may not be among them. Take a new key, put it "
            "in an environment variable on the cluster, and give that variable's name as server.api_key_env"
        )


def check_server(config: omni.Config, keyring: Keyring) -> None:
    """Here, a mistake is told at once. A replica would fail on it out of sight."""
    Callers(config.server, keyring)
    if config.server.webrtc and not importlib.util.find_spec("aiortc"):
        raise omni.ConfigError("server.webrtc needs aiortc; install ray-omni with the extra [webrtc]")


def bind(config: omni.Config, wait: bool, graph: omni.Graph | None = None) -> serve.Application:
    """With `wait`, Serve sees a replica only once it is warm, as updates and autoscaling need.

    Without, the routes answer while the stages load, and the caller awaits the handle's `started`.
    """
    config = with_key(with_models_read(config))
    keyring = Keyring.of(config.server)
    check_server(config, keyring)
    least = config.server.pipelines
    most = max(config.server.pipelines, config.server.max_pipelines)
    scaling = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": _TARGET_REQUESTS}
    size: dict[str, Any] = {"autoscaling_config": scaling} if most > least else {"num_replicas": least}
    deployment = serve.deployment(
        **size,
        name="Omni",
        max_ongoing_requests=_MAX_ONGOING,
        max_queued_requests=config.limits.max_requests,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        graceful_shutdown_timeout_s=config.limits.request_timeout + 10,  # running replies finish
        max_constructor_retry_count=1,  # a second try would meet the same config
        max_surge_percent=1 if surges(config) else 0,  # Serve rounds it up to one replica
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0},
    )(serve.ingress()(Replica))
    return deployment.bind(config, wait or most > 1, graph, families.user_folders, dict(hub.commits), keyring)
