"""A pipeline's Prometheus metrics, through Ray's exporter. The front records them all, so no stage pays for it."""

import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.metrics import Counter, Gauge, Histogram

from omni.errors import OmniError, outcome_of
from omni.runtime.front.active import ActiveRequest, RoutedRequest

SAMPLE_SECONDS = 1
_SECONDS = [0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 60]
_FACTORS = [0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 4]
_GAUGES = {  # by the key in a stage's statistics
    "queued": ("omni_queue_depth", "Requests waiting for room in the stage."),
    "active": ("omni_active_requests", "Requests that the stage is working on."),
    "batch": ("omni_batch_size", "Requests in the stage's last step."),
    "kv_blocks_used": ("omni_kv_blocks_used", "KV blocks that requests hold."),
    "kv_blocks_total": ("omni_kv_blocks", "KV blocks in the cache."),
    "ready": ("omni_stage_ready", "1 while the replica is ready."),
}
_COUNTERS = {
    "handoff_bytes": ("omni_handoff_bytes", "Bytes received from other stages."),
    "handoff_seconds": ("omni_handoff_seconds", "Time from their sending to their arrival."),
    "restarts": ("omni_restarts", "Times that the replica was replaced."),
}
_USAGE = {  # by the key in a reply's record
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Those of them that came from the prefix cache.",
    "completion_tokens": "Tokens of replies.",
    "heard_seconds": "Seconds of sound that came in.",
    "spoken_seconds": "Seconds of speech that went out.",
}


class Metrics:
    def __init__(self, model: str, pipeline: str, stats: Callable[[], dict[str, Any]]) -> None:
        def make(kind: Any, name: str, text: str, *tags: str, **options: Any) -> Any:
            metric = kind(name, text, tag_keys=("model", "pipeline", *tags), **options)
            return metric.set_default_tags({"model": model, "pipeline": pipeline})

        self._requests = make(Counter, "omni_requests", "Requests that have ended.", "outcome")
        self._resumes = make(Counter, "omni_resumes", "Times that a request was resumed after a stage's death.")
        self._underruns = make(
            Counter, "omni_playback_underruns", "Times that a player with 200 ms would have run dry."
        )
        self._first = {
            "text": make(Histogram, "omni_first_token_seconds", "Time to the first text.", boundaries=_SECONDS),
            "audio": make(Histogram, "omni_first_audio_seconds", "Time to the first audio.", boundaries=_SECONDS),
        }
        self._factor = make(
            Histogram, "omni_real_time_factor", "A reply's time over its speech's.", boundaries=_FACTORS
        )
        by_caller = ("caller", "route")
        self._replies = make(Counter, "omni_replies", "Replies that have ended.", *by_caller, "outcome")
        self._usage = {key: make(Counter, f"omni_{key}", text, *by_caller) for key, text in _USAGE.items()}
        self._first_heard = make(
            Histogram, "omni_reply_first_audio_seconds", "Time to a reply's sound.", *by_caller, boundaries=_SECONDS
        )
        self._sockets = make(Gauge, "omni_open_sockets", "WebSockets and WebRTC calls.", "caller")
        self._open_sockets: dict[str, int] = {}
        self._gauges = {key: make(Gauge, *about, "stage", "replica") for key, about in _GAUGES.items()}
        self._counters = {key: make(Counter, *about, "stage", "replica") for key, about in _COUNTERS.items()}
        self._counted: dict[tuple[str, int, str], float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(stats,), name="omni-metrics", daemon=True)
        self._thread.start()

    def ended(self, active: ActiveRequest, error: OmniError | None) -> None:
        if not active.nested:
            self._requests.inc(tags={"outcome": outcome_of(error)})
        if not isinstance(active, RoutedRequest):
            return
        events = active.events
        for name in self._first.keys() & events.first_seconds.keys():
            self._first[name].observe(events.first_seconds[name])
        if events.audio_seconds and not error:
            self._factor.observe((time.monotonic() - active.started) / events.audio_seconds)
        if active.resumes:  # Ray refuses to add 0
            self._resumes.inc(active.resumes)
        if active.live and events.underruns:
            self._underruns.inc(events.underruns)

    def used(self, record: dict[str, Any]) -> None:
        tags = {"caller": record["caller"] or "", "route": record["route"]}
        self._replies.inc(tags=tags | {"outcome": record["outcome"]})
        for key, counter in self._usage.items():
            if record[key]:
                counter.inc(record[key], tags)
        if record["first_audio_seconds"] is not None:
            self._first_heard.observe(record["first_audio_seconds"], tags)

    def add_open_sockets(self, caller: str | None, change: int) -> None:
        self._open_sockets[caller or ""] = self._open_sockets.get(caller or "", 0) + change

    def _watch(self, stats: Callable[[], dict[str, Any]]) -> None:
        while not self._closed.wait(SAMPLE_SECONDS) and ray.is_initialized():
            for caller, count in self._open_sockets.copy().items():  # Ray forgets a gauge that is not set again
                self._sockets.set(count, {"caller": caller})
            for stage in stats()["stages"]:
                self._sample(stage | {"ready": int(stage["state"] == "ready")})

    def _sample(self, stage: dict[str, Any]) -> None:
        tags = {"stage": stage["name"], "replica": str(stage["replica"])}
        for key in self._gauges.keys() & stage.keys():
            self._gauges[key].set(stage[key], tags)
        for key in self._counters.keys() & stage.keys():
            series = (stage["name"], stage["replica"], key)
            before = self._counted.get(series, 0)
            self._counted[series] = stage[key]
            added = stage[key] - before if stage[key] >= before else stage[key]  # a new process counts from 0
            if added:
                self._counters[key].inc(added, tags)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(SAMPLE_SECONDS)
