"""The soak's second part: the stock `openai` client, with its retries, through redeploys, poison and double kills."""

import base64
import dataclasses
import io
import itertools
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import psutil
import ray
from PIL import Image
from ray import serve
from ray.util.placement_group import placement_group_table

import omni
from deployments.app import build
from omni.runtime.ray import cluster
from tests.support import by_name, eventually, free_port, is_idle

AT_ONCE = 16
POOL = 24
SLOTS = 3
POISON = 666  # the seed of a request that kills the talker


def poisonable(graph: omni.Graph) -> omni.Graph:
    talker = graph["talker"]

    def load(context: omni.StageContext) -> omni.Stage:
        stage = talker.load(context)
        step = stage.step
        stage.step = lambda batch: os._exit(1) if any(task.seed == POISON for task in batch) else step(batch)
        return stage

    return graph.replace("talker", dataclasses.replace(talker, load=load))


def ask(client: openai.OpenAI, seed: int, chunks: int | None = None) -> tuple[str, np.ndarray]:
    """The transcript and the samples, of the first `chunks` if it is abandoned."""
    content = [{"type": "text", "text": f"Question {seed}?"}]
    if seed % 2:
        file = io.BytesIO()
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    steps = 4 + seed % 9
    sampling = {"thinker": {"min_tokens": 3, "max_tokens": 3 + seed % 7}}
    with client.chat.completions.create(
        model="soak",
        messages=[{"role": "user", "content": content}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        temperature=1,
        seed=seed,
        stream=True,
        extra_body={"sampling": sampling | {"talker": {"min_tokens": steps, "max_tokens": steps}}},
    ) as stream:
        audio = [chunk.to_dict()["choices"][0]["delta"].get("audio", {}) for chunk in itertools.islice(stream, chunks)]
    pcm = b"".join(base64.b64decode(each.get("data", "")) for each in audio)
    return "".join(each.get("transcript", "") for each in audio), np.frombuffer(pcm, "<i2").astype(int)


def one(client: openai.OpenAI, pool: list[tuple[str, np.ndarray]], number: int) -> str:
    abandoned = number % 5 == 0
    (wanted_text, wanted) = pool[number % POOL]
    try:
        text, samples = ask(client, number % POOL, number % 7 if abandoned else None)
    except (openai.OpenAIError, httpx.HTTPError) as error:
        return f"WRONG: {error!r}"
    if abandoned:
        wanted_text = wanted_text[: len(text)]
        wanted = wanted[: len(samples)]
    right = text == wanted_text and len(samples) == len(wanted) and np.allclose(samples, wanted, atol=4, rtol=0)
    return "WRONG: samples" if not right else "abandoned" if abandoned else "plain"


def soak(checkpoint: str, count: int) -> bool:
    graph = poisonable(omni.load(checkpoint, {f"{name}.kv_cache_mb": 16 for name in ("thinker", "talker")}))
    url = f"http://127.0.0.1:{(port := free_port())}"
    outcomes = Counter()
    calm = threading.Event()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")

    def deploy(slots: int) -> None:
        serve.run(
            build({"model": graph, "served_model_name": "soak", "thinker.resources": {"slot": slots}}), name="soak"
        )

    def stats() -> dict:
        return httpx.get(f"{url}/stats", trust_env=False, timeout=60).json()

    def ready() -> None:
        eventually(lambda: time.sleep(0.2) or {stage["state"] for stage in stats()["stages"]} == {"ready"}, 300)

    def kill_twice(name: str) -> None:
        for _ in range(2):
            before = by_name(stats())[name]
            psutil.Process(before["pid"]).kill()
            eventually(lambda: time.sleep(0.05) or by_name(stats())[name]["restarts"] > before["restarts"], 300)  # noqa: B023

    def poison() -> None:
        try:
            ask(client, POISON)
        except openai.APIError as error:
            outcomes["poison, refused" if "at last alone" in str(error) else f"WRONG: {error!r}"] += 1
        else:
            outcomes["WRONG: poison answered"] += 1

    def keep_asking(numbers: itertools.count) -> Counter:
        seen = Counter()
        while (number := next(numbers)) < count or not calm.is_set():
            seen[one(client, pool, number)] += 1
        return seen

    troubles = [
        ("the thinker killed twice", lambda: kill_twice("thinker")),
        ("a poison request", poison),
        ("a redeploy with no room for both", lambda: deploy(2)),
        ("the codec killed twice", lambda: kill_twice("codec")),
        ("a redeploy with room for both", lambda: deploy(1)),
        ("a poison request", poison),
    ]
    with cluster.connection(resources={"slot": SLOTS}), ThreadPoolExecutor(AT_ONCE) as callers:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        deploy(2)
        pool = [ask(client, seed) for seed in range(POOL)]
        numbers = itertools.count()
        asking = [callers.submit(keep_asking, numbers) for _ in range(AT_ONCE)]
        try:
            for name, trouble in troubles:
                time.sleep(5)
                start = time.perf_counter()
                trouble()
                ready()
                print(f"{name}: over after {time.perf_counter() - start:.0f} s", flush=True)
        finally:
            calm.set()
        outcomes.update(sum((each.result() for each in asking), Counter()))
        eventually(lambda: is_idle(stats()), 60)
        actors = sum("StageActor" in " ".join(p.cmdline()) for p in psutil.Process().children(recursive=True))
        serve.delete("soak")
        time.sleep(5)
        groups = sum(group["state"] != "REMOVED" for group in placement_group_table().values())
        slots = ray.available_resources().get("slot", 0)
    print(f"{outcomes.total()} requests over HTTP: {dict(outcomes)}")
    print(f"idle with {actors} stage processes; once deleted, {groups} groups and {slots:g} of {SLOTS} slots free")
    return not any(outcome.startswith("WRONG") for outcome in outcomes) and (actors, groups, slots) == (3, 0, SLOTS)
