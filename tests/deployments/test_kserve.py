"""The Open Inference Protocol, with NVIDIA's client."""

import json
import queue
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import ray
import torch
import tritonclient.grpc
import tritonclient.http
from fastapi.testclient import TestClient
from ray import serve
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import omni
from deployments.app import build
from deployments.web import create_app
from tests.support import eventually, free_port

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]
PORTS = {name: omni.Port(name, (-1, 2), optional=name != "int8") for name in [*DTYPES, "bfloat16", "bytes"]}
TEXTS = np.array([b"h\xc3\xa9\0", b"", b"yo"], object)


def flipper():
    @omni.stage(inputs=PORTS, outputs=PORTS)
    def flip(**tensors):
        return {name: value[:, [1, 0]] for name, value in tensors.items()}

    return omni.Graph([flip])


def tensor(module, name, values, datatype=None, **options):
    made = module.InferInput(name, list(values.shape), datatype or np_to_triton_dtype(values.dtype))
    return made.set_data_from_numpy(values, **options)


@pytest.fixture(scope="module")
def client(serve_url):
    """A graph from this process, added to a cluster that is already serving."""
    serve.run(build({"model": flipper(), "served_model_name": "my/flip"}), name="flip", route_prefix="/flip")
    with tritonclient.http.InferenceServerClient(serve_url.removeprefix("http://") + "/flip") as client:
        yield client
    serve.delete("flip")


def test_health_and_the_declaration(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("my/flip", "1")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "ray-omni"
    metadata = client.get_model_metadata("my/flip")
    datatypes = [*(np_to_triton_dtype(np.dtype(name)) for name in DTYPES), "BF16", "BYTES"]
    declared = [{"name": name, "datatype": kind, "shape": [-1, 2]} for name, kind in zip(PORTS, datatypes, strict=True)]
    assert metadata["outputs"] == declared
    assert metadata["inputs"] == [each | {"optional": each["name"] != "int8"} for each in declared]
    with omni.connect("flip") as remote:
        assert remote.signature().inputs == remote.signature().outputs == PORTS


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back_bit_for_bit(client, binary):
    def extremes(name):
        info = np.finfo(name) if "float" in name else None if name == "bool" else np.iinfo(name)
        return np.array([[info.min, info.max], [0, 1]] if info else [[1, 0]], name)

    sent = {name: extremes(name) for name in DTYPES} | {"bytes": TEXTS[None, :2]}
    inputs = [tensor(tritonclient.http, name, values, binary_data=binary) for name, values in sent.items()]
    outputs = [tritonclient.http.InferRequestedOutput(name, binary_data=binary) for name in sent]
    result = client.infer("my/flip", inputs, outputs=None if binary else outputs, request_id="7")
    assert result.get_response()["id"] == "7"
    for name, values in sent.items():
        got = result.as_numpy(name)
        got = np.vectorize(str.encode, "O")(got) if name == "bytes" and not binary else got
        assert (got.dtype, got.tolist()) == (values.dtype, values[:, ::-1].tolist())


def test_bfloat16(client):
    values = torch.tensor([[1.5, -3e30]]).bfloat16().float().numpy()
    inputs = [
        tensor(tritonclient.http, "bfloat16", values, "BF16"),
        tensor(tritonclient.http, "int8", np.zeros((0, 2), "i1")),
    ]
    assert client.infer("my/flip", inputs).as_numpy("bfloat16").tolist() == values[:, ::-1].tolist()


def entry(name="int8", datatype="INT8", shape=(1, 2), data=(1, 2), **more):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": []}, "'int8' is missing"),
        ({"inputs": [entry("int16", "INT16")]}, "'int8' is missing"),
        ({"inputs": [entry(), entry("int7")]}, "'int7' is no input"),
        ({"inputs": [entry(), entry()]}, "'int8' is given twice"),
        ({"inputs": [entry(datatype="INT16")]}, "'int8' must be INT8 [-1, 2], not INT16 [1, 2]"),
        ({"inputs": [entry(datatype="CHAR")]}, "'int8' has the unknown datatype"),
        ({"inputs": [entry(shape=[2, 1])]}, "'int8' must be INT8 [-1, 2], not INT8 [2, 1]"),
        ({"inputs": [entry(shape=[2, 2])]}, "'int8' has 2 values"),
        ({"inputs": [entry(shape=[-1, 2])]}, "'int8' has the shape"),
        ({"inputs": [entry(shape="2")]}, "'int8' is malformed"),
        ({"inputs": [entry(data=[1, 1.5])]}, "'int8' does not hold INT8"),
        ({"inputs": [entry(data=[1, 128])]}, "'int8' does not hold INT8"),
        ({"inputs": [entry(data=None, parameters={"binary_data_size": 2})]}, "'int8' lacks its values"),
        ({"inputs": [entry(parameters={"shared_memory_region": "a"})]}, "shared_memory_region"),
        ({"inputs": [entry()], "outputs": [{"name": "x"}]}, "'x' is no output"),
        ({"inputs": [entry()], "parameters": {"sequence_id": 1}}, "'sequence_id' is not supported"),
    ],
)
def test_a_bad_tensor_is_named(client, serve_url, body, message):
    response = httpx.post(f"{serve_url}/flip/v2/models/my/flip/infer", json=body, trust_env=False)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_lite_takes_text_and_gives_text_and_audio(lite):
    body = {"inputs": [entry("input_text", "BYTES", [1], ["Hello!"])], "parameters": {"seed": 1, "max_tokens": 6}}
    text, audio = TestClient(create_app(lite)).post("/v2/models/lite/infer", json=body).json()["outputs"]
    expected = lite.generate("Hello!", seed=1, max_tokens=6)
    assert (text["data"], audio["datatype"], audio["parameters"]) == ([expected.text], "FP32", {"sample_rate": 22_050})
    np.testing.assert_allclose(audio["data"], expected.audio.samples, atol=1e-4)


def test_grpc_is_refused_without_a_key(monkeypatch):
    monkeypatch.delenv("OMNI_API_KEY", raising=False)
    command = [sys.executable, "-c", "from deployments.cli import main; main()", "serve", "echo", "--grpc-port", "9"]
    assert "--grpc-port needs an --api-key" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_grpc_in_a_network_of_its_own():
    """Serve's gRPC port binds every interface, so this runs where there is only loopback."""
    inner = [sys.executable, "-c", "from tests.deployments.test_kserve import use_grpc; use_grpc()"]
    for flags in (["--net"], ["--net", "--map-root-user"]):
        isolated = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run(["env", *isolated, "true"], capture_output=True).returncode == 0:
            subprocess.run([*isolated, *inner], check=True, timeout=240)
            return
    pytest.skip("no network namespace can be made here")


def use_grpc():
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    port = free_port()
    grpc_port = free_port()
    flags = ["serve", "tests.toys:paced_echo", "--served-model-name", "echo"]
    flags += ["--port", str(port), "--grpc-port", str(grpc_port), "--api-key", "sesame"]
    server = subprocess.Popen(
        [sys.executable, "-c", "from deployments.cli import main; main()", *flags], stderr=subprocess.PIPE
    )
    try:
        assert any(b"Serving echo" in line for line in server.stderr)
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
            check_unary(client, {"authorization": "Bearer sesame"})
            check_stream(client, {"authorization": "Bearer sesame"})
        url = f"http://127.0.0.1:{port}"
        assert [httpx.get(url + path, trust_env=False).status_code for path in ("/v2", "/v2/health/ready")] == [
            401,
            200,
        ]
        stats = lambda: httpx.get(url + "/stats", headers={"Authorization": "Bearer sesame"}, trust_env=False).text  # noqa: E731
        eventually(lambda: json.loads(stats())["requests"] == 0)
    finally:
        server.terminate()
        server.wait(60)


def check_unary(client, key):
    text = tensor(tritonclient.grpc, "input_text", TEXTS)
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("echo")
    assert client.get_server_metadata(headers=key).name == "ray-omni"
    declared = [(t.name, t.datatype, list(t.shape)) for t in client.get_model_metadata("echo", headers=key).inputs]
    assert declared == [("input_text", "BYTES", [-1]), ("streaming", "BOOL", [1]), ("custom", "BYTES", [-1])]
    assert [each.optional for each in client.get_model_config("echo", headers=key).config.input] == [False, True, True]
    result = client.infer("echo", [text, tensor(tritonclient.grpc, "custom", TEXTS)], headers=key)
    assert result.as_numpy("output_text").tolist() == TEXTS.tolist()
    for model, inputs, headers, message in [
        ("echo", [text], None, "UNAUTHENTICATED"),
        ("echo", [text], {"authorization": "Bearer sesam"}, "UNAUTHENTICATED"),
        ("other", [text], key, "NOT_FOUND"),
        ("echo", [], key, "INVALID_ARGUMENT.*input_text"),
        ("echo", [text, tensor(tritonclient.grpc, "streaming", np.ones(2, bool))], key, "INVALID_ARGUMENT.*streaming"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.infer(model, inputs, headers=headers)


def check_stream(client, key):
    text = tensor(tritonclient.grpc, "input_text", TEXTS)
    streaming = tensor(tritonclient.grpc, "streaming", np.ones(1, bool))
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(result or error), headers=key)
    client.async_stream_infer("echo", [streaming])
    assert "INVALID_ARGUMENT: tensor 'input_text' is missing" in str(answers.get(timeout=20))
    client.async_stream_infer("echo", [text])
    assert answers.get(timeout=20).as_numpy("output_text").tolist() == TEXTS.tolist()
    client.async_stream_infer("echo", [text, streaming], request_id="a", enable_empty_final_response=True)
    *pieces, last = (answers.get(timeout=20) for _ in range(7))
    assert [piece.as_numpy("output_text").tolist() for piece in pieces] == [[bytes([b])] for b in b"".join(TEXTS)]
    assert last.get_response().id == "a"
    assert last.get_response().parameters["triton_final_response"].bool_param
    client.async_stream_infer(
        "echo", [tensor(tritonclient.grpc, "input_text", np.array([b"x" * 1000], object)), streaming]
    )
    answers.get(timeout=20)
    time.sleep(0.1)
    client.stop_stream(cancel_requests=True)
    refusals = queue.Queue()
    client.start_stream(lambda result, error: refusals.put(error))
    client.async_stream_infer("echo", [text])
    assert "UNAUTHENTICATED" in str(refusals.get(timeout=20))
    client.stop_stream()


@pytest.mark.slow
def test_the_command_adds_a_users_module_to_a_serving_cluster(client, serve_url, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import omni\n"
        "def total(x): return x.sum()\n"
        "ports = {'inputs': {'x': 'float32'}, 'outputs': {'y': omni.Port('float32', ())}}\n"
        "graph = omni.Graph([omni.stage(**ports)(total)])"
    )
    flags = ["--ray-address", ray.get_runtime_context().gcs_address, "--name", "mine", "--route-prefix", "/mine"]
    command = [Path(sys.executable).with_name("omni"), "serve", "mine:graph", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Serving mine:graph" in line for line in process.stderr)
            body = {"inputs": [entry("x", "FP32")]}
            answer = httpx.post(f"{serve_url}/mine/v2/models/mine:graph/infer", json=body, trust_env=False).json()
        finally:
            process.terminate()
    assert answer["outputs"][0]["data"] == [3]
    assert client.is_server_ready()
    assert "mine" not in serve.status().applications
