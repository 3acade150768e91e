"""Each way in which a server can be the wrong one is named."""

import json
import socket
import subprocess

import httpx
import pytest
from typer.testing import CliRunner

from ragcache import BackendError, InputError
from ragcache.checkpoint import Checkpoint
from ragcache.sglang_plugin.wire import MARK, Spec
from ragcache_app.cli import app
from tests.sglang.server import API_KEY, PLUGIN, PYTHON, Server, free_port
from tests.support import SMALL_MODEL, run, save_tiny_model


def test_a_server_that_is_down(make_engine):
    with pytest.raises(BackendError, match=r"Cannot reach SGLang at http://127\.0\.0\.1"):
        make_engine(backend=f"http://127.0.0.1:{free_port()}").verify()


def test_a_server_that_never_answers_and_is_not_reached_through_a_proxy(make_engine, refusing_proxy):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BackendError, match="did not answer in time"):
        make_engine(backend=f"http://127.0.0.1:{silent.getsockname()[1]}", backend_timeout=0.2).verify()


@pytest.mark.parametrize("backend", ["sglang", "http://user:secret@127.0.0.1:1"])
def test_a_bad_url(make_engine, backend):
    with pytest.raises(InputError) as refusal:
        make_engine(backend=backend)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_the_plugin_needs_the_api_key(server, make_engine, key):
    with pytest.raises(BackendError, match="refused the API key"):
        make_engine(**server.settings | {"backend_api_key": key}).held()
    body = {"input_ids": [0], "extra_key": MARK + Spec("info", "a" * 32).dumps()}
    assert httpx.post(f"{server.url}/generate", json=body).status_code == 401


def test_another_model(server, make_engine, tmp_path):
    other = save_tiny_model(tmp_path / "other", num_hidden_layers=2)
    with pytest.raises(BackendError, match="serves another model"):
        make_engine(**server.settings | {"model": other}).verify()


def test_the_client_takes_the_servers_model_and_needs_no_weights(server, make_engine, tmp_path):
    assert make_engine(**server.settings | {"model": None}).model == server.model
    save_tiny_model(tmp_path / "copy")
    (tmp_path / "copy/model.safetensors").unlink()
    assert run(make_engine(**server.settings | {"model": str(tmp_path / "copy")}), "Once upon").answer.text


def test_a_server_without_the_plugin_and_one_that_dies(tiny_model, make_engine, tmp_path):
    with Server(tiny_model, tmp_path) as plain:
        engine = make_engine(**plain.settings)
        with pytest.raises(BackendError, match=r"does not run the ragcache plugin.*--radix-cache-backend ragcache"):
            engine.verify()
        events = engine.backend._connection.events(Spec("generate", "a" * 32), [5], {"max_new_tokens": 4000})
        next(events)
    with pytest.raises(BackendError, match="broke"):
        list(events)


def test_an_unsupported_server_does_not_start(tmp_path):
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = save_tiny_model(tmp_path / "model", rope_parameters=dynamic)
    with pytest.raises(RuntimeError), Server(model, tmp_path, *PLUGIN, "--enable-streaming-session"):
        pass
    log = (tmp_path / "server.log").read_text()
    assert "ragcache does not support sessions (--enable-streaming-session); the model" in log
    assert "changes with the length of the prompt" in log


def test_each_refused_mode_is_named(server):
    script = """
import json, sys
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig
from ragcache.sglang_plugin.startup import unsupported
config = AutoConfig.from_pretrained(sys.argv[1])
modes = [ServerArgs(model_path="m", **mode) for mode in json.loads(sys.argv[2])]
print(json.dumps([list(unsupported(mode, config, 1)) for mode in modes]))
"""
    modes = {
        "speculative decoding": {"speculative_algorithm": "EAGLE"},
        "pipeline parallelism": {"pp_size": 2},
        "context parallelism": {"attn_cp_size": 2},
        "data-parallel attention": {"attn_dp_size": 2},
        "disaggregation": {"disaggregation_mode": "prefill"},
        "LoRA": {"lora_paths": ["adapter"]},
        "HiCache": {"enable_hierarchical_cache": True},
        "FP4 KV": {"kv_cache_dtype": "fp4_e2m1"},
        "torch.compile": {"enable_torch_compile": True},
    }
    command = [PYTHON, "-c", script, server.model, json.dumps([*modes.values(), {}])]
    *refusals, default = json.loads(subprocess.check_output(command, env=server.env).splitlines()[-1])
    assert [refusal.partition(" (")[0] for [refusal] in refusals] == list(modes)
    assert default == []


def test_the_check_command(server, tmp_path):
    arguments = ["check", "--json", "--kb", str(tmp_path), "--backend", server.url]
    report = json.loads(CliRunner().invoke(app, arguments, env={"RAGCACHE_BACKEND_API_KEY": API_KEY}).stdout)
    assert [step["passed"] for step in report["steps"][:3]] == [True] * 3
    refused = CliRunner().invoke(app, arguments)
    assert refused.exit_code == 1
    assert "API key" in json.loads(refused.stdout)["steps"][0]["detail"]


def test_a_model_given_by_name_is_found_where_sglang_loads_it(server, tmp_path):
    script = """
import sys
from sglang.srt.server_args import ServerArgs
from ragcache.sglang_plugin.startup import _checkpoint_folder
print(_checkpoint_folder(ServerArgs(model_path=sys.argv[1], download_dir=sys.argv[2])))
"""
    checkpoint = Checkpoint(SMALL_MODEL)
    assert checkpoint.weights_id  # downloads into the default cache, which SGLang prefers to an empty --download-dir
    printed = subprocess.check_output([PYTHON, "-c", script, SMALL_MODEL, tmp_path], env=server.env, text=True)
    assert printed.splitlines()[-1] == str(checkpoint.folder)
