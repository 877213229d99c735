"""The Python interface, through a real core process."""

import asyncio
import gc
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file, save_file

from radixlm_srt import (
    Engine,
    EngineError,
    GenerationError,
    RequestError,
    SamplingParams,
    StartupError,
)
from serving import all_ended, eventually
from tiny import BOS, END_OF_TURN, EOS, VOCAB, edit_json

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)
SMALL = {"device": "cpu", "kv_tokens": 4096, "quiet": True}
HELLO = [{"role": "user", "content": "the fox"}]
BAD_PROMPTS = ["", [], [[]], [VOCAB], [-1], [None], [1.0], [True], [2**40], None, b"abcd"]


def assert_work_stops(engine, tokens_before):
    core = engine._frontend.core
    eventually(lambda: not core.open_jobs and not core.stats.used_slots)
    assert core.stats.output_tokens - tokens_before < 3000


def test_text_or_ids_one_or_many(tiny_engine):
    ids = tiny_engine.tokenize("the fox")
    one = tiny_engine.generate("the fox", GREEDY)
    assert (len(one.token_ids), one.finish_reason, one.prompt_tokens) == (8, "length", len(ids))

    prompts = [ids, "the fox", np.array(ids)]
    many = tiny_engine.generate(prompts, [GREEDY, GREEDY, replace(GREEDY, max_tokens=3)])
    wanted = one.token_ids
    assert [output.token_ids for output in many] == [wanted, wanted, wanted[:3]]
    assert [output.index for output in many] == [0, 1, 2]
    assert [output.cached_tokens for output in many] == [len(ids) - 1] * 3

    assert tiny_engine.generate(ids, GREEDY).text == one.text
    assert tiny_engine.detokenize(one.token_ids) == one.text
    assert len(tiny_engine.generate([ids], GREEDY)) == 1


def test_a_stream_joined_is_the_whole_result(tiny_engine):
    params = SamplingParams(max_tokens=40, n=2, seed=3, logprobs=1, prompt_logprobs=0)
    whole = tiny_engine.generate(["a dog", "a fox"], params)
    parts = list(tiny_engine.stream(["a dog", "a fox"], params))
    for output in whole:
        own = [part for part in parts if part.index == output.index]
        assert "".join(part.text for part in own) == output.text
        assert [score.token_id for part in own for score in part.logprobs] == output.token_ids
        *earlier, last = own
        assert all(part.finish_reason is None for part in earlier)
        assert last.finish_reason == output.finish_reason
        unscored = [score is None for score in own[0].prompt_logprobs]
        assert unscored == [True] + [False] * (output.prompt_tokens - 1)


def test_choices_compute_their_prompt_once(tiny_engine):
    params = SamplingParams(max_tokens=4, n=4, cache_salt="choices")
    outputs = tiny_engine.generate([7] * 100, params)
    assert [output.cached_tokens for output in outputs] == [0, 99, 99, 99]


def test_stop_ids_eos_and_min_tokens(tiny_engine):
    def run(token, **options):
        params = SamplingParams(max_tokens=6, logit_bias={token: 100}, **options)
        output = tiny_engine.generate("the", params)
        return len(output.token_ids), output.finish_reason, output.text[-6:]

    (x,) = tiny_engine.tokenize("x")[1:]
    assert run(EOS) == run(x, stop_token_ids=[x]) == (1, "stop", "")
    assert run(x, stop_token_ids=[x], include_stop=True) == (1, "stop", "x")
    assert run(EOS, ignore_eos=True) == (6, "length", "")
    assert run(EOS, min_tokens=3)[:2] == (4, "stop")
    assert run(x, stop="x", min_tokens=3) == (4, "stop", "xxx")


def test_defaults_and_every_eos_id_come_from_the_models_files(tiny_model, tiny_engine, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    path = folder / "generation_config.json"
    edit_json(path, eos_token_id=[END_OF_TURN, 9], do_sample=True, top_k=1)
    with Engine(folder, **SMALL) as engine:
        greedy = tiny_engine.generate("the", GREEDY).token_ids
        assert engine.generate("the", replace(GREEDY, temperature=None)).token_ids == greedy
        hot = replace(GREEDY, temperature=2, top_k=0, seed=0)
        assert engine.generate("the", hot).token_ids != greedy

        biased = [SamplingParams(logit_bias={token: 100}) for token in (EOS, END_OF_TURN, 9)]
        outputs = engine.generate(["the"] * 3, biased)
        ends = [(output.finish_reason, len(output.token_ids)) for output in outputs]
        assert ends == [("stop", 1)] * 3


def test_chat_has_one_bos(tiny_engine):
    ids = tiny_engine.chat_prompt(HELLO)
    assert ids == tiny_engine.tokenize("<s>user: the fox<|end|>\nassistant:")
    assert ids.count(BOS) == 1
    wanted = tiny_engine.generate(ids, GREEDY).text
    assert tiny_engine.chat(HELLO, GREEDY).text == wanted
    assert [output.text for output in tiny_engine.chat([HELLO] * 2, GREEDY)] == [wanted] * 2


def test_many_threads_and_a_running_loop(tiny_engine):
    prompts = [[10 + i] * 5 for i in range(24)]
    wanted = [output.token_ids for output in tiny_engine.generate(prompts, GREEDY)]
    with ThreadPoolExecutor(12) as threads:
        outputs = threads.map(lambda prompt: tiny_engine.generate(prompt, GREEDY), prompts)
        assert [output.token_ids for output in outputs] == wanted

    async def notebook():
        assert tiny_engine.generate(prompts[0], GREEDY).token_ids == wanted[0]
        stream = tiny_engine.stream(prompts[1], GREEDY)
        assert [token async for part in stream for token in part.token_ids] == wanted[1]
        reply = await tiny_engine.chat_async(HELLO, GREEDY)
        assert reply.text == tiny_engine.chat(HELLO, GREEDY).text
        calls = [tiny_engine.generate_async(prompt, GREEDY) for prompt in prompts]
        return await asyncio.gather(*calls)

    assert [output.token_ids for output in asyncio.run(notebook())] == wanted


def test_abort_break_cancel_and_a_stop_string_each_end_the_work(tiny_engine):
    before = tiny_engine._frontend.core.stats.output_tokens
    stream = tiny_engine.stream("the", ENDLESS)
    reasons = []
    for part in stream:
        stream.abort()
        reasons.append(part.finish_reason)
    assert set(reasons[:-1]) == {None}
    assert reasons[-1] == "abort"

    tiny_engine.stream("the", ENDLESS)  # Dropped unread.
    for _ in tiny_engine.stream("the", ENDLESS):
        break
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(tiny_engine.generate_async("the", ENDLESS), 0.05))
    (x,) = tiny_engine.tokenize("x")[1:]
    stopping = replace(ENDLESS, stop="xx", logit_bias={x: 100})
    assert tiny_engine.generate("the", stopping).token_ids == [x, x]
    assert_work_stops(tiny_engine, before)


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        *((prompt, {}, "prompt") for prompt in BAD_PROMPTS),
        (["fine", "\ud800"], {}, "prompt"),
        ([3] * 4096, {}, "prompt"),
        ("x" * 100_000, {}, "prompt"),
        ([3] * 4000, {"max_tokens": 97}, "max_tokens"),
        ([3] * 4000, {"min_tokens": 97}, "min_tokens"),
        *(("a", {"logit_bias": {token: 1}}, "logit_bias") for token in (VOCAB, -1, None, "5")),
        *(("a", {"stop_token_ids": [token]}, "stop_token_ids") for token in (VOCAB, -1, None)),
        *(("a", {"temperature": value}, "temperature") for value in (-1, float("nan"), "1")),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"n": 0}, "n"),
        ("a", {"ignore_eos": "no"}, "ignore_eos"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_refused_by_name(tiny_engine, prompt, options, param):
    with pytest.raises(RequestError) as caught:
        tiny_engine.generate(prompt, SamplingParams(**options))
    assert caught.value.param == param


def test_bad_options_are_refused_by_name(tiny_model):
    with pytest.raises(TypeError, match="kv_token'"):
        Engine(tiny_model, kv_token=5)
    with pytest.raises(StartupError, match="dtype"):
        Engine(tiny_model, dtype="int8")
    with pytest.raises(StartupError, match="cuda:99"):
        Engine(tiny_model, device="cuda:99")
    with pytest.raises(StartupError, match="not a folder"):
        Engine(tiny_model / "absent")


def test_a_failed_request_raises_and_the_others_are_kept(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][319] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    failure = pytest.raises(GenerationError, match=r"Request 1 .*not finite")
    with Engine(folder, **SMALL) as engine:
        with failure as caught:
            engine.generate([[5], [319]], GREEDY)
        refused, failed, kept = engine.generate([[], [319], [5]], GREEDY, return_exceptions=True)
    assert [output.finish_reason for output in caught.value.outputs] == ["length", "error"]
    assert (type(refused), type(failed)) == (RequestError, GenerationError)
    assert "Request 1 " in str(failed)
    assert kept.token_ids == caught.value.outputs[0].token_ids


def test_a_dead_core_fails_every_caller(tiny_model):
    with Engine(tiny_model, **SMALL) as engine:
        stream = engine.stream("the", ENDLESS)
        engine._frontend.core.process.child.kill()
        with pytest.raises(EngineError, match="core process ended"):
            list(stream)
        with pytest.raises(EngineError, match="core process ended"):
            engine.generate("the")


def test_the_core_ends_with_its_engine(tiny_model):
    engine = Engine(tiny_model, **SMALL)
    process = engine._frontend.core.process.child
    del engine
    gc.collect()
    assert process.poll() is not None


def test_an_unguarded_script_loads_no_torch_and_leaves_no_process(tiny_model, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""
import os, sys
import radixlm, radixlm_srt.scheduler.loop
import radixlm_srt.commands.cli, radixlm_srt.commands.serve, radixlm_srt.commands.batch
engine = radixlm_srt.Engine({str(tiny_model)!r}, device="cpu", kv_tokens=512)
engine.chat({HELLO}, radixlm_srt.SamplingParams(max_tokens=2))
assert not {{"torch", "transformers"}} & set(sys.modules)
print(engine._frontend.core.process.child.pid, flush=True)
os._exit(0)
"""
    )
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    for words in ("Loading weights", "float32", "512 tokens", "attention: torch"):
        assert words in result.stderr
    with suppress(psutil.NoSuchProcess):
        core = psutil.Process(int(result.stdout))
        eventually(lambda: all_ended([core]))


def test_a_stream_may_be_collected_in_a_thread_that_holds_its_lock(tiny_engine):
    stream = tiny_engine.stream("the", ENDLESS)
    parts = iter(stream)
    next(parts)
    with stream._mailbox._lock:
        del parts
    assert list(stream)[-1].finish_reason == "abort"


def test_numpy_strings_and_generators_are_taken(tiny_engine):
    params = replace(GREEDY, cache_salt=np.array(["tenant"])[0])
    assert tiny_engine.generate("the", params).finish_reason == "length"
    assert tiny_engine.detokenize(iter(tiny_engine.tokenize("the"))) == "<s>the"


def test_choices_share_a_scored_prompt_that_begins_in_the_cache(tiny_engine):
    tiny_engine.generate([BOS, 5], GREEDY)
    params = SamplingParams(max_tokens=1, n=3, prompt_logprobs=0)
    outputs = tiny_engine.generate([BOS] + [11] * 50, params)
    assert [output.cached_tokens for output in outputs] == [0, 50, 50]


def test_a_constrained_output_is_plain_data(tiny_engine):
    output = tiny_engine.generate("a", SamplingParams(json_schema={"const": 12}))
    assert output.parsed == 12
    assert json.loads(json.dumps(asdict(output)))["text"] == "12"
