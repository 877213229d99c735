"""Measures the host's time for a program of a usual length, and for one ten times as long.

    python bench/long_programs.py        (about ten minutes)

The time is this process's CPU time: the language, the chat template, the tokenizer and the link
to the core. The core runs a made-up model with a short window, since attention over a long text
would empty the processor's caches at every step. Its template rewrites each reply.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import radixlm as rl

sys.path.append(str(Path(__file__).parent.parent / "tests"))

GROWTH = 10
ROUNDS = 7
CONTEXT = 2**17
WRITE = {"max_tokens": 1, "heal": False, "logit_bias": {100: 100}}  # one token, the same each time


@rl.function
def gens(s, count):
    for number in range(count):
        s += f" {number}:" + rl.gen(f"x{number}", **WRITE)


@rl.function
def turn(s, number):
    s += rl.user(f"{number}?") + rl.assistant(rl.gen("reply", **WRITE))
    return s["reply"]


@rl.function
def turns(s, count):
    for number in range(count):
        s.call(turn, number)


def continued_runs(count, backend):
    state = turn.run(0, backend=backend)
    for number in range(1, count):
        state = turn.run_from(state, number)
    return state


def streamed_turns(count, backend):
    state = turns.run(count, backend=backend, stream=True)
    "".join(state.text_iter())
    return state


WORKS = {
    "gens": lambda count, backend: gens.run(count, backend=backend),
    "turns": lambda count, backend: turns.run(count, backend=backend),
    "turns, streamed": streamed_turns,
    "turns, by run_from": continued_runs,
}


def cpu_seconds(work, *arguments, repeats=1):
    """The mean time that ``work`` takes, and what it gave."""
    start = time.process_time()
    for _ in range(repeats):
        result = work(*arguments)
    return (time.process_time() - start) / repeats, result


def print_row(name, short, long):
    print(f"{name:20}{short:10.3f}{long:10.3f}{long / short:8.1f}", flush=True)


def measure(model, calls):
    print(f"{'':20}{calls:10}{GROWTH * calls:10}{'times':>8}")
    with rl.Engine(model, device="cpu", kv_tokens=2 * CONTEXT, quiet=True) as backend:
        for name, work in WORKS.items():
            work(2, backend)  # to warm up
            shorts = []
            longs = []
            for _ in range(ROUNDS):  # In turns, since the machine's speed drifts.
                short, short_state = cpu_seconds(work, calls, backend, repeats=GROWTH)
                long, long_state = cpu_seconds(work, GROWTH * calls, backend)
                long_state.text()  # Raises if it failed.
                shorts.append(short)
                longs.append(long)
            print_row(name, median(shorts), median(longs))
            if name == "turns":
                short, _ = cpu_seconds(short_state.html, repeats=GROWTH)
                long, _ = cpu_seconds(long_state.html)
                print_row("their html()", short, long)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200, help="in the shorter program")
    calls = parser.parse_args().calls
    from tiny import END_OF_TURN, make_model

    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_position_embeddings": CONTEXT, "eos_token_id": END_OF_TURN}
        make_model(Path(folder), "mistral", sliding_window=16, **settings)
        measure(folder, calls)


if __name__ == "__main__":
    main()
