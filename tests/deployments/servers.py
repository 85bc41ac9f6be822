"""The application on a real port without Ray, and clients for it."""

import base64
import contextlib
import io
import json
import socket
import threading
import wave
from typing import get_args

import numpy as np
import openai
import uvicorn
from openai.types.realtime import RealtimeServerEvent
from websockets.sync.client import connect

from deployments.web import create_app
from tests.support import eventually


def served(pipeline):
    return listening(create_app(pipeline))


@contextlib.contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def b64(data):
    return base64.b64encode(data).decode()


def wav_samples(data):
    with wave.open(io.BytesIO(data if isinstance(data, bytes) else base64.b64decode(data))) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, 24_000)
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


class Wire:
    """JSON over a WebSocket. Binary frames come as {"type": "binary"}."""

    def __init__(self, connection):
        self.connection = connection

    def send(self, kind, **fields):
        self.connection.send(json.dumps({"type": kind, **fields}))

    def next(self):
        data = self.connection.recv(60)
        return {"type": "binary", "data": data} if isinstance(data, bytes) else json.loads(data)

    def until(self, kind):
        events = [self.next()]
        while events[-1]["type"] != kind:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events


@contextlib.contextmanager
def wire(url, **options):
    with connect(url.replace("http", "ws", 1), proxy=None, max_size=None, open_timeout=60, **options) as connection:
        yield Wire(connection)


def by_type(kinds):
    """The SDK's classes in a union of events."""
    return {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(get_args(kinds)[0])}


REALTIME_EVENTS = by_type(RealtimeServerEvent)


class StockClient(Wire):
    """The stock client's connection. Every event is held to the SDK's types, which the client itself does not do."""

    def __init__(self, connection, kinds):
        super().__init__(connection)
        self.kinds = kinds

    def send(self, kind, **fields):
        self.connection.send({"type": kind, **fields})

    def next(self):
        event = json.loads(self.connection.recv_bytes())
        self.kinds[event["type"]].model_validate(event)
        return event


class Call(StockClient):
    def __init__(self, connection):
        super().__init__(connection, REALTIME_EVENTS)

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session})
        return self.until("session.updated")[-1]["session"]

    def say(self, text):
        self.send(
            "conversation.item.create",
            item={"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]},
        )

    def hear(self, pcm, piece=4801):
        for start in range(0, len(pcm), piece):
            self.send("input_audio_buffer.append", audio=b64(pcm[start : start + piece]))

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def item(self, name):
        self.send("conversation.item.retrieve", item_id=name)
        return self.until("conversation.item.retrieved")[-1]["item"]


@contextlib.contextmanager
def realtime(url, key="unused", **session):
    options = {"proxy": None, "max_size": None}
    with client_of(url, key).realtime.connect(model="gpt-realtime", websocket_connection_options=options) as connection:
        call = Call(connection)
        assert call.next()["type"] == "session.created"
        call.update(**session)
        yield call


def picked(events, kind, key):
    return [event[key] for event in events if event["type"] == kind]


def sound_of(events):
    return b"".join(map(base64.b64decode, picked(events, "response.output_audio.delta", "delta")))
