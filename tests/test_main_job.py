"""A program that forks and the openai client, together on one server with real weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import radixlm as rl
from serving import KEY, serving
from tiny import REAL_MODEL

EXAMPLES = (
    "The capital of Spain is Madrid.\n"
    "The capital of Egypt is Cairo.\n"
    "The capital of Russia is Moscow.\n"
)


@rl.function
def capitals(s, countries):
    s += EXAMPLES
    forks = s.fork(len(countries))
    for fork, country in zip(forks, countries, strict=True):
        fork += f"The capital of {country} is" + rl.gen("city", 8, temperature=0, stop=".")
    forks.join()


def check(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 12}
    backend = rl.RuntimeEndpoint(server.url, KEY)
    with ThreadPoolExecutor() as threads:
        program = threads.submit(capitals.run, ["France", "Japan", "Italy"], backend=backend)
        chunks = server.client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed.startswith("The capital of France is Paris")

    state = program.result()
    assert state["city"] == [" Paris", " Tokyo", " Rome"]
    cache_hits = [meta for meta in state.get_meta_info("city") if meta["cached_tokens"] > 20]
    assert len(cache_hits) >= 2

    reply = server.client.chat.completions.create(**request)
    assert reply.choices[0].message.content.startswith("The capital of France is Paris")
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1


def test_on_the_cpu(real_server):
    check(real_server)


@pytest.mark.gpu
def test_on_the_tuned_path():
    with serving(REAL_MODEL, device="cuda") as server:
        kernels = server.http.get("/server_info").json()["kernels"]
        assert "FlashInfer" in kernels["attention"] and "CUDA graphs" in kernels["steps"]
        check(server)
