"""The flags and exit codes that the commands were released with."""

import os
import re
import signal
import socket
from functools import cache
from subprocess import PIPE

import httpx
import pytest
from released import run_command, started_command

# Each flag with a value that it takes, or None if it takes none.
ENGINE_FLAGS = {
    "--device": "cpu",
    "--tp": 1,
    "--dtype": "float32",
    "--quantize": "fp8",
    "--kv-dtype": "fp8",
    "--speculate": 8,
    "--kv-tokens": 512,
    "--memory-fraction": 0.5,
    "--context-length": 64,
    "--max-running": 4,
    "--step-tokens": 32,
    "--lease-seconds": 0.5,
    "--revision": "main",
    "--lora": "name=.",
    "--max-loras": 1,
    "--max-lora-rank": 8,
    "--tokenizer": ".",
    "--chat-template": "{{ messages }}",
    "--trust-remote-code": None,
    "--random-weights": None,
    "--no-images": None,
    "--image-hosts": "example.com",
    "--no-overlap": None,
    "--no-prefix-cache": None,
    "--no-tree-attention": None,
    "--no-cuda-graphs": None,
    "--no-fused-linear": None,
    "--no-jump-forward": None,
    "--quiet": None,
}
OWN_FLAGS = {
    "serve": {
        "--host": "127.0.0.1",
        "--port": 0,
        "--api-key": "key",
        "--served-model-name": "m",
        "--allow-origin": "*",
        "--max-queue": 8,
        "--max-restarts": 0,
        "--drain-seconds": 5,
        "--profile-dir": "traces",
    },
    "chat": {"--system": "Be brief.", "--temperature": 0.5, "--max-tokens": 4},
    "batch": {"--output": "out.jsonl", "--served-model-name": "m"},
    "bench": {
        "--workloads": "single",
        "--repeat": 2,
        "--profile": "trace.json",
        "--random-loras": 1,
    },
}
LOAD_FLAGS = {
    "--requests": 2,
    "--prompt-tokens": 4,
    "--output-tokens": 2,
    "--rate": 100.5,
    "--concurrency": 1,
    "--repeat": 1,
}
RAY_FLAGS = ["--replicas", "--ray-address"]

# What --help must give as a flag's choices or defaults, among its other words.
ENGINE_HELP = {
    "--dtype": "auto bfloat16 float16 float32",
    "--quantize": "fp8",
    "--kv-dtype": "auto fp8",
    "--memory-fraction": "0.95 0.3",
    "--max-running": "512 64",
    "--step-tokens": "8192 1024",
    "--lease-seconds": "300",
}
OWN_HELP = {
    "serve": {
        "--host": "127.0.0.1",
        "--port": "8000",
        "--api-key": "RADIXLM_API_KEY",
        "--max-queue": "4096",
        "--max-restarts": "3",
        "--drain-seconds": "60",
    },
    "chat": {},
    "batch": {},
    "bench": {
        "--workloads": "single mixed long shared docs chat json",
        "--requests": "64",
        "--prompt-tokens": "256",
        "--output-tokens": "64",
    },
}
SMALL = ["--device", "cpu", "--kv-tokens", 256]


def spelled(flags):
    return [word for pair in flags.items() for word in pair if word is not None]


@cache
def help_words(command):
    """For each long flag, the words of its entry."""
    result = run_command(command, "--help", env=os.environ | {"COLUMNS": "999", "NO_COLOR": "1"})
    assert result.returncode == 0
    entries = re.split(r"\n  (?=-)", result.stdout)[1:]
    return {
        re.search(r"--[\w-]+", entry)[0]: set(re.findall(r"\w(?:[\w.-]*\w)?", entry))
        for entry in entries
    }


def interrupt(process):
    process.send_signal(signal.SIGINT)
    return process.wait(120)


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_help_gives_the_choices_and_defaults(command):
    for flag, words in (ENGINE_HELP | OWN_HELP[command]).items():
        assert set(words.split()) <= help_words(command)[flag], flag


def test_serve_has_the_flags_for_ray():
    assert set(RAY_FLAGS) <= help_words("serve").keys()


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_every_flag_is_taken_and_a_failure_exits_with_1(command, tmp_path):
    flags = ENGINE_FLAGS | OWN_FLAGS[command]
    assert flags.keys() <= help_words(command).keys()
    (tmp_path / "in.jsonl").write_text("{}\n")
    files = ["in.jsonl"] if command == "batch" else []
    # The folder holds no model, which is found only after the flags have been read.
    result = run_command(command, tmp_path, *files, *spelled(flags), cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_a_wrong_flag_exits_with_2(command, tmp_path):
    files = ["in.jsonl", "-o", "out.jsonl"] if command == "batch" else []
    assert run_command(command, tmp_path, *files, "--no-such-flag", cwd=tmp_path).returncode == 2


def test_bench_loads_a_server(tiny_server):
    key = tiny_server.client.api_key
    # The load's ids are those of a large vocabulary, so the tiny model refuses each request.
    flags = ["--url", tiny_server.url, "--api-key", key, *spelled(LOAD_FLAGS)]
    result = run_command("bench", "m", *flags)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr


def test_ctrl_c_ends_bench_with_130():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with started_command("bench", "m", "--url", url, "--requests", 1) as process:
            connection, _ = silent.accept()
            with connection:
                assert interrupt(process) == 130


def test_ctrl_c_ends_batch_with_130(tmp_path):
    source = tmp_path / "in.jsonl"
    os.mkfifo(source)
    arguments = ["batch", tmp_path, source, "-o", tmp_path / "out.jsonl"]
    # Opening the pipe waits until the command reads it.
    with started_command(*arguments) as process, source.open("w"):
        assert interrupt(process) == 130


def test_ctrl_c_ends_chat_with_130(tiny_model):
    with started_command("chat", tiny_model, *SMALL, stdin=PIPE) as process:
        # This is more than a pipe holds, so writing it waits until the command reads.
        process.stdin.write(b" " * 2**21 + b"\n")
        process.stdin.flush()
        assert interrupt(process) == 130


def test_serve_s_defaults_and_profile_routes_and_ctrl_c(tiny_model, tmp_path):
    arguments = ["serve", tiny_model, *SMALL, "--port", 0, "--profile-dir", tmp_path]
    environment = os.environ | {"RADIXLM_API_KEY": "key"}
    with started_command(*arguments, env=environment, stderr=PIPE, text=True) as process:
        addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
        url = next(filter(None, addresses))[0]
        with httpx.Client(base_url=url, timeout=120) as http:
            assert http.get("/health").status_code == 200
            assert http.get("/v1/models").status_code == 401
            http.headers["Authorization"] = "Bearer key"
            assert http.get("/v1/models").json()["data"][0]["id"] == str(tiny_model)
            for method in ("GET", "POST"):
                assert http.request(method, "/start_profile").status_code == 200
                assert http.request(method, "/stop_profile").status_code == 200
        assert interrupt(process) == 130
