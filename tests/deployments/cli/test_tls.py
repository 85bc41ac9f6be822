"""HTTPS and wss://, from `omni serve` itself and from our nginx.conf before it."""

import contextlib
import json
import os
import socket
import ssl
import subprocess

import httpx
import pytest

import omni
from deployments.server import ServeOptions, serving
from omni.config import load_config
from tests import toys
from tests.deployments.cli.test_cli import BIN, ROOT, TOY, started
from tests.deployments.servers import picked, wire
from tests.support import eventually, free_port, program

KEY = {"Authorization": "Bearer sesame"}
MAIN_CONF = """
daemon off;
user root root;  # ignored unless root runs it, whose default group may not exist
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    include omni.conf;
}
"""


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=omni",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    for more in ("-keyout key.pem -out cert.pem", "-keyout other.pem -out unused.pem"):
        subprocess.run([*request, *more.split()], cwd=folder, check=True, capture_output=True)
    subprocess.run(
        ["openssl", "rsa", "-in", "key.pem", "-aes256", "-passout", "pass:word", "-out", "locked.pem"],
        cwd=folder,
        check=True,
    )
    return folder


@contextlib.contextmanager
def omni_serve(*flags, cwd=None):
    environment = os.environ | {"OMNI_API_KEY": "sesame", "PYTHONPATH": str(ROOT)}
    with started(BIN / "omni", "serve", TOY, "--port", free_port(), *flags, env=environment, cwd=cwd) as (process, _):
        assert process.stdout.readline().startswith("Starting")
        yield process.stdout.readline().split()[3].removesuffix("/v1,")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_serves(url, trust):
    def chat(prompt, **fields):
        return json.dumps({"messages": [{"role": "user", "content": prompt}], **fields})

    headers = KEY | {"Content-Type": "application/json"}
    with httpx.Client(base_url=f"{url}/v1", headers=headers, verify=trust, trust_env=False, timeout=60) as http:
        assert http.get("/models", headers={"Authorization": "Bearer wrong"}).status_code == 401

        large = http.post("/chat/completions", content=chat("3") + " " * (40 << 20))
        assert large.json()["choices"][0]["message"]["content"] == toys.text(3)

        # This reply would take days, so its first token comes only if nothing holds it back.
        with http.stream("POST", "/chat/completions", content=chat("1000 600", stream=True)) as stream:
            chunks = (json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line)
            assert next(filter(None, (chunk["choices"][0]["delta"].get("content") for chunk in chunks))) == "0 "


def assert_holds_a_call(url, trust):
    with wire(f"{url}/v1/realtime", ssl=trust, additional_headers=KEY, origin=url) as call:
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "4"}]}
        call.send("conversation.item.create", item=item)
        call.send("response.create")
        events = call.until("response.done")
    assert "".join(picked(events, "response.output_audio_transcript.delta", "delta")) == toys.text(4)


@pytest.mark.slow
def test_omni_serve_with_a_certificate(pem):
    trust = ssl.create_default_context(cafile=pem / "cert.pem")
    with omni_serve("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem", cwd=pem) as url:
        assert url.startswith("https://127.0.0.1:")
        assert_holds_a_call(url, trust)
        assert_serves(url, trust)


@pytest.mark.slow
def test_nginx_before_omni_serve(pem, tmp_path):
    nginx = program("nginx", "sbin")
    trust = ssl.create_default_context(cafile=pem / "cert.pem")
    port = free_port()
    url = f"https://127.0.0.1:{port}"
    with omni_serve() as behind:
        ours = (ROOT / "deployments/configs/nginx.conf").read_text()
        ours = ours.replace("listen 443", f"listen 127.0.0.1:{port}").replace("http://127.0.0.1:8000", behind)
        (tmp_path / "omni.conf").write_text(ours.replace("/etc/ssl/omni", str(pem)))
        (tmp_path / "main.conf").write_text(MAIN_CONF)
        with started(nginx, "-p", tmp_path, "-c", tmp_path / "main.conf", "-e", "stderr"):
            eventually(lambda: is_listening(port))
            assert_holds_a_call(url, trust)
            assert_serves(url, trust)

            # Refused by its stated length, before any of it is sent.
            with trust.wrap_socket(
                socket.create_connection(("127.0.0.1", port), 10), server_hostname="127.0.0.1"
            ) as raw:
                raw.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: omni\r\nContent-Length: 200000000\r\n\r\n")
                assert raw.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("key", "message"),
    [(None, "needs both"), ("absent.pem", "No such file"), ("other.pem", "its own key"), ("locked.pem", "no password")],
)
def test_a_bad_key_is_refused_before_ray_starts(pem, key, message):
    options = ServeOptions(ssl_certfile=pem / "cert.pem", ssl_keyfile=key and pem / key)
    with pytest.raises(omni.ConfigError, match=message), serving(load_config(TOY), options, None, print):
        pass
