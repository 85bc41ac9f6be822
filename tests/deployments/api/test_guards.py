"""Keys, origins, media URLs and limits. Every server here is the test's own, on loopback."""

import contextlib
import http.server
import re
import threading

import httpx
import numpy as np
from websockets.exceptions import InvalidStatus

import omni
from deployments.web import create_app
from tests import toys
from tests.deployments.servers import served, wire
from tests.omni.media.files import image_file

GREY = image_file(np.full((8, 8, 3), 77, np.uint8))
SOCKETS = [
    prefix + path
    for prefix in ("/v1", "/vllm-omni/v1")
    for path in ("/realtime", "/video/chat/stream", "/audio/speech/stream")
]


@contextlib.contextmanager
def server(**settings):
    pipeline = omni.Pipeline(toys.with_vision, runtime="local", overrides=settings)
    with pipeline, served(pipeline) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield pipeline, url, client


def opens(url, **options):
    try:
        with wire(url, **options):
            return True
    except InvalidStatus:
        return False


def test_the_key_covers_all_but_health_and_the_page():
    with server(server={"api_key": "sesame"}) as (pipeline, url, client):
        paths = {
            re.sub("{.*}", "graph", path): next(iter(methods))
            for path, methods in create_app(pipeline).openapi()["paths"].items()
        }
        assert len(paths) > 20
        for path, method in paths.items():
            for key, refused in [("", True), ("Bearer sesam", True), ("Basic sesame", True), ("Bearer sesame", False)]:
                status = client.request(method, path, headers={"Authorization": key}).status_code
                assert (status == 401) == (refused and path != "/" and "/health" not in path), (path, key)
        for path in SOCKETS:
            assert not opens(url + path)
            assert not opens(url + path, subprotocols=["realtime", "openai-insecure-api-key.x"])
            assert opens(url + path, additional_headers={"Authorization": "Bearer sesame"})
            assert opens(url + path, subprotocols=["realtime", "openai-insecure-api-key.sesame"])


def test_another_sites_page_is_refused():
    with server(server={"origins": ["https://app.example"]}) as (_, url, client):
        body = {"messages": [{"role": "user", "content": "1"}]}
        for origin, status in [
            (url, 200),
            ("https://app.example", 200),
            ("https://other.example", 403),
            ("null", 403),
            ("http://127.0.0.1:1", 403),
        ]:
            assert client.post("/v1/chat/completions", json=body, headers={"Origin": origin}).status_code == status
            assert opens(url + "/v1/realtime", origin=origin) == (status == 200)
        rebound = {
            "Origin": "http://other.example:8000",
            "Host": "other.example:8000",
        }  # a name pointed at this machine
        assert client.post("/v1/chat/completions", json=body, headers=rebound).status_code == 403
        for origin, allowed in [("https://app.example", "https://app.example"), ("https://other.example", None)]:
            asked = client.options(
                "/v1/chat/completions", headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
            )
            assert asked.headers.get("access-control-allow-origin") == allowed


@contextlib.contextmanager
def files():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path if self.path == "/loop" else self.path.partition("?to=")[2]
            self.send_response(302 if target else 404 if self.path == "/gone" else 200)
            self.send_header("Location", target)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(bytes(9 << 20) if self.path == "/huge" else GREY)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{own.server_port}", asked
        own.shutdown()


def look(client, url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
    response = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]})
    assert response.status_code in (200, 400)
    return response.text


def test_urls_are_fetched_only_from_listed_hosts():
    with files() as (allowed, _), files() as (other, reached):
        with server() as (_, _, client):
            assert "server.media_hosts" in look(client, f"http://{other}/a.png")
        with server(server={"media_hosts": [allowed, "127.0.0.1"]}, limits={"max_input_mb": 1}) as (_, _, client):
            for path in ("a.png", "a?to=/b.png"):
                assert "shades [77]" in look(client, f"http://{allowed}/{path}")
            for url, message in [
                (f"http://{other}/a.png", "not fetched from"),
                (f"http://{allowed}@{other}/a.png", "not fetched from"),
                (f"http://{allowed}/a?to=http://{other}/a.png", "not fetched from"),
                (f"http://{allowed}/loop", "redirects over 5 times"),
                (f"http://{allowed}/gone", "answers 404"),
                (f"http://{allowed}/huge", "max_input_mb"),
            ]:
                assert message in look(client, url)
    assert reached == []


def test_files_are_read_only_under_the_folder(tmp_path):
    folder = tmp_path / "media"
    folder.mkdir()
    for path in (folder / "a b.png", tmp_path / "media2.png"):
        path.write_bytes(GREY)
    (folder / "link.png").symlink_to(tmp_path / "media2.png")
    with server() as (_, _, client):
        assert "server.media_folder" in look(client, (folder / "a b.png").as_uri())
    with server(server={"media_folder": str(folder)}) as (_, _, client):
        assert "shades [77]" in look(client, (folder / "a b.png").as_uri())
        for url in ("2.png", "/../media2.png", "/%2e%2e/media2.png", "/link.png", "/", "/%00"):
            assert "server.media_folder" in look(client, folder.as_uri() + url)


def test_limits_on_json_and_sockets():
    with server(limits={"max_sockets": 1}) as (_, url, client):
        for body, message in [
            (b'{"a":' * 70 + b"1" + b"}" * 70, "nested over 64"),
            (b"[" + b"0," * 2**21 + b"0]", "values"),
        ]:
            assert message in client.post("/v1/chat/completions", content=body).json()["error"]["message"]
        with wire(url + "/v1/realtime") as first, wire(url + "/v1/realtime") as second:
            assert first.next()["type"] == "session.created"
            assert "max_sockets" in second.next()["error"]["message"]
