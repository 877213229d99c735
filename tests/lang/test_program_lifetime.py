"""A program keeps its text cached while it lives, and leaves nothing running when it stops."""

import asyncio
import os
import signal
import threading

import pytest
from short_programs import GREEDY, run

import radixlm as rl
from serving import eventually

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def press_ctrl_c_after(wait):
    def press():
        wait()
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()


def interrupt(program, backend, wait_until_running):
    press_ctrl_c_after(wait_until_running)
    with pytest.raises(KeyboardInterrupt):
        program.run(backend=backend)


def interrupt_batch(program, backend, wait_until_running):
    press_ctrl_c_after(wait_until_running)
    with pytest.raises(KeyboardInterrupt):
        program.run_batch([{}] * 3, backend=backend, num_threads=1)


def time_out(program, backend, wait_until_running):
    with pytest.raises(TimeoutError, match=r"0\.3 s"):
        program.run(backend=backend, timeout=0.3)


def cancel(program, backend, wait_until_running):
    state = program.run(backend=backend, stream=True)
    wait_until_running()
    state.cancel()
    with pytest.raises(rl.Cancelled):
        state["x"]


def cancel_task(program, backend, wait_until_running):
    async def main():
        task = asyncio.create_task(program.run_async(backend=backend))
        await asyncio.to_thread(wait_until_running)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


@pytest.mark.parametrize("stop", [interrupt, interrupt_batch, time_out, cancel, cancel_task])
def test_stopping_a_program_stops_its_requests_and_ends_its_lease(backend, runtime_stats, stop):
    @rl.function
    def program(s):
        s += "the" + rl.gen("first", 2)
        s["first"]
        forks = s.fork(2)
        forks += rl.gen("x", **ENDLESS)
        forks.join()

    def wait_until_running():
        eventually(lambda: runtime_stats()["running"] == 2 and runtime_stats()["leased_slots"])

    eventually(lambda: not runtime_stats()["used_slots"])
    before = runtime_stats()["output_tokens"]
    stop(program, backend, wait_until_running)
    eventually(lambda: not runtime_stats()["used_slots"])
    assert runtime_stats()["output_tokens"] - before < 3000


def test_a_live_program_keeps_its_prefix_through_a_slow_tool(backend):
    @rl.function
    def other(s, i):
        s += f"{i}" + "#" * 1000 + rl.gen(max_tokens=1)

    @rl.function
    def agent(s):
        s += "a lazy agent's fox, " * 50 + rl.gen("plan", 5, **GREEDY)
        s.sync()
        other.run_batch([[i] for i in range(12)], num_threads=1)  # More than the pool holds.
        s += "result:" + rl.gen("answer", 1)

    state = agent.run(backend=backend)
    plan = state.get_meta_info("plan")
    answer = state.get_meta_info("answer")
    assert answer["cached_tokens"] >= plan["prompt_tokens"]


def test_an_error_in_the_body_stops_its_requests(backend, runtime_stats):
    @rl.function
    def program(s):
        s += "the" + rl.gen("x", **ENDLESS)
        eventually(lambda: runtime_stats()["running"])
        s += f"{rl.gen()}"

    before = runtime_stats()["output_tokens"]
    with pytest.raises(TypeError, match="f-string"):
        program.run(backend=backend)
    eventually(lambda: not runtime_stats()["used_slots"])
    assert runtime_stats()["output_tokens"] - before < 3000


def test_closing_a_backend_ends_its_programs_their_leases_and_its_thread(tiny_engine):
    closed = threading.Event()

    @rl.function
    def program(s):
        s += "the" + rl.gen("x", **ENDLESS)
        closed.wait()

    threads_before = set(threading.enumerate())
    with rl.Engine(tiny_engine) as backend:
        state = program.run(backend=backend, stream=True)
        next(state.text_iter("x"))
    eventually(lambda: not tiny_engine._frontend.core.stats.used_slots)
    closed.set()
    with pytest.raises(rl.BackendError, match="closed"):
        state["x"]
    with pytest.raises(rl.BackendError, match="closed"):
        run(backend, "the" + rl.gen())
    eventually(lambda: set(threading.enumerate()) <= threads_before)
