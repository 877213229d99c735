"""The names, arguments and attributes that `radixlm_srt` was released with."""

import asyncio
from operator import attrgetter

import pytest
from released import ENGINE_OPTIONS, assert_holds, assert_takes

import radixlm as rl
import radixlm_srt
from radixlm_srt import Engine, Logprob, Output, SamplingParams, Stream

NAMES = """
    Engine SamplingParams Output Logprob Stream
    RequestError GenerationError EngineError StartupError
"""
ERROR_BASES = {
    "RequestError": ValueError,
    "GenerationError": RuntimeError,
    "EngineError": RuntimeError,
    "StartupError": radixlm_srt.EngineError,
}


def sampling_params(
    *,
    max_tokens=None,
    min_tokens=0,
    n=1,
    temperature=None,
    top_k=None,
    top_p=None,
    min_p=None,
    repetition_penalty=None,
    frequency_penalty=0,
    presence_penalty=0,
    logit_bias=None,
    seed=None,
    stop=(),
    stop_token_ids=(),
    include_stop=False,
    ignore_eos=False,
    skip_special_tokens=True,
    logprobs=None,
    prompt_logprobs=None,
    prompt_logprobs_start=0,
    lora=None,
    cache_salt="",
    priority=0,
    json_schema=None,
    regex=None,
    choices=None,
    grammar=None,
    output_type=None,
    whitespace_pattern=None,
    close_within_budget=False,
): ...


def chat_prompt(self, messages, *, continue_final_message=False, chat_template_kwargs=None): ...


SIGNATURES = {
    "SamplingParams": sampling_params,
    "Engine": lambda model: ...,
    "Engine.generate": lambda self, prompts, params=None: ...,
    "Engine.generate_async": lambda self, prompts, params=None: ...,
    "Engine.chat": lambda self, messages, params=None: ...,
    "Engine.chat_async": lambda self, messages, params=None: ...,
    "Engine.stream": lambda self, prompts, params=None: ...,
    "Engine.chat_prompt": chat_prompt,
    "Engine.tokenize": lambda self, text: ...,
    "Engine.detokenize": lambda self, token_ids: ...,
    "Engine.flush_cache": lambda self: ...,
    "Engine.load_lora": lambda self, name, path: ...,
    "Engine.unload_lora": lambda self, name: ...,
    "Engine.close": lambda self: ...,
    "Stream.abort": lambda self: ...,
}
OUTPUT = {
    "text": str,
    "token_ids": [int, int],
    "finish_reason": "length",
    "matched_stop": None,
    "index": 0,
    "prompt_tokens": 2,
    "cached_tokens": int,
    "logprobs": [Logprob, Logprob],
    "prompt_logprobs": [None, Logprob],
    "forced_tokens": 0,
}
LOGPROB = {"token_id": int, "logprob": float, "top": [[int, float]]}
SHORT = SamplingParams(max_tokens=2, ignore_eos=True)


def attributes(value, names):
    return {name: getattr(value, name) for name in names}


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_is_exported(name):
    assert hasattr(radixlm_srt, name)
    assert name in radixlm_srt.__all__


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_holds(name):
    assert_takes(attrgetter(name)(radixlm_srt), SIGNATURES[name])


@pytest.mark.parametrize("name", ERROR_BASES)
def test_an_error_keeps_its_base(name):
    assert issubclass(getattr(radixlm_srt, name), ERROR_BASES[name])


def test_the_errors_attributes(tiny_engine):
    with pytest.raises(radixlm_srt.RequestError) as refusal:
        tiny_engine.generate("the", SamplingParams(max_tokens=10**6))
    assert refusal.value.param == "max_tokens"
    assert refusal.value.code == "context_length_exceeded"
    assert radixlm_srt.GenerationError("failed").outputs == []


def test_sampling_fields_are_attributes_and_none_is_their_default():
    defaults = sampling_params.__kwdefaults__
    assert attributes(SamplingParams(), defaults) == defaults
    assert attributes(SamplingParams(**dict.fromkeys(defaults)), defaults) == defaults


def test_an_output_s_fields(tiny_engine):
    params = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    output = tiny_engine.generate([5, 6], params)
    assert isinstance(output, Output)
    assert_holds(attributes(output, OUTPUT), OUTPUT)
    assert_holds(attributes(output.logprobs[0], LOGPROB), LOGPROB)
    assert tiny_engine.generate("the", SamplingParams(choices=["fox"])).parsed == "fox"


def test_chat_takes_chat_prompt_s_options(tiny_engine):
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "fox"}]
    options = {"continue_final_message": True, "chat_template_kwargs": {"unused": 1}}
    length = len(tiny_engine.chat_prompt(messages, **options))
    assert tiny_engine.chat(messages, SHORT, **options).prompt_tokens == length
    assert asyncio.run(tiny_engine.chat_async(messages, SHORT, **options)).prompt_tokens == length


def test_the_ways_to_read_a_stream(tiny_engine):
    async def read():
        return [part async for part in tiny_engine.stream("the", SHORT)]

    with tiny_engine.stream("the", SHORT) as stream:
        assert isinstance(stream, Stream)
        assert list(stream)[-1].finish_reason == "length"
    assert asyncio.run(read())[-1].finish_reason == "length"


def test_the_cache_and_jump_forward_are_on_by_default(tiny_engine):
    params = SamplingParams(choices=["the quick brown fox jumps"])
    tiny_engine.generate([7, 8, 9], params)
    output = tiny_engine.generate([7, 8, 9], params)
    assert output.cached_tokens > 0
    assert output.forced_tokens > 0


def test_the_engine_takes_every_option(tiny_model):
    with Engine(tiny_model, **ENGINE_OPTIONS | {"tokenizer": tiny_model}) as engine:
        prompt = engine.chat_prompt([{"role": "user", "content": "the"}])
        output = engine.generate(prompt, SamplingParams(ignore_eos=True))
        assert engine.detokenize(prompt) == "the!"
        assert len(prompt) + len(output.token_ids) == ENGINE_OPTIONS["context_length"]
    with pytest.raises(radixlm_srt.EngineError):
        engine.generate(prompt)


def test_the_language_s_engine_takes_them_too(tmp_path):
    # The folder holds no model. An unknown option would be a TypeError.
    with pytest.raises(radixlm_srt.StartupError):
        rl.Engine(model_path=tmp_path, **ENGINE_OPTIONS)


def test_a_call_can_return_its_errors():
    for method in (Engine.generate, Engine.generate_async):
        assert_takes(method, lambda self, prompts, *, return_exceptions=False: ...)
    for method in (Engine.chat, Engine.chat_async):
        assert_takes(method, lambda self, messages, *, return_exceptions=False: ...)
