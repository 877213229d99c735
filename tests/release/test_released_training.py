"""The names and arguments that training loops were released with."""

from released import assert_takes

import radixlm as rl
from radixlm_srt import Engine, SamplingParams
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.server.app import OPERATING

ROUTES = """
    /update_weights_from_disk /sleep /wake_up /release_memory_occupation /resume_memory_occupation
"""


def test_the_arguments():
    assert_takes(Engine.update_weights, lambda self, weights, *, version=None, partial=False: None)
    assert_takes(Engine.sleep, lambda self: None)
    assert_takes(Engine.wake, lambda self: None)
    assert_takes(rl.State.tokens, lambda self, name=None: None)


def test_the_flag_and_its_routes():
    assert make_parser().parse_args(["serve", "m", "--weights-dir", "run"]).weights_dir
    assert set(ROUTES.split()) <= set(OPERATING)


def test_the_results(tiny_engine):
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, processed_logprobs=True)
    output = tiny_engine.generate("the", params)
    assert (output.weight_version, output.logprobs[0].logprob) == ("0", 0)

    @rl.function
    def program(s):
        s += "the" + rl.gen("x", 1, heal=False, return_token_ids=True, processed_logprobs=True)

    with rl.Engine(tiny_engine) as backend:
        tokens = program.run(backend=backend).tokens()
    assert tokens.ids[:-1] == tiny_engine.tokenize("the")
    assert tokens.sampled == [False] * (len(tokens.ids) - 1) + [True]
    assert tokens.logprobs == [None] * len(tokens.ids)
