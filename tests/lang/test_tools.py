"""Tools in programs: their schemas, their typed calls, and the loop that runs them."""

import asyncio
import datetime
import enum
import json
import sys
import threading
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest
from short_programs import Pet, Scripted, calling, run

import radixlm as rl
from radixlm.tools import read_tools
from serving import KEY


class Unit(enum.Enum):
    CELSIUS = "C"


def weather(city: Literal["Oslo"], unit: Unit):
    """Looks outside."""
    return {"city": city, "degrees": 3, "unit": unit}


@pytest.fixture(scope="module", params=["engine", "server", "openai"])
def agent_backend(request, agent_server):
    """A model that thinks, and then answers or, if it must, calls a tool."""
    if request.param == "engine":
        folder = agent_server.http.get("/v1/models").json()["data"][0]["root"]
        backend = rl.Engine(folder, device="cpu", kv_tokens=4096, quiet=True)
    elif request.param == "server":
        backend = rl.RuntimeEndpoint(agent_server.url, api_key=KEY)
    else:
        backend = rl.OpenAI("m", base_url=f"{agent_server.url}/v1", api_key=KEY)
    with backend:
        yield backend


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_typed_and_its_result_finds_the_whole_reply_cached(agent_backend, stream):
    @rl.function
    def by_hand(s):
        s += rl.user(f"Weather? {stream}")
        s += rl.gen("first", tools=[weather], tool_choice="required")
        (call,) = s.tool_calls("first")
        s += rl.tool_result(call, call())
        s += rl.assistant(rl.gen("answer", tools=[weather]))
        return call

    state = by_hand.run(backend=agent_backend, stream=stream)
    assert "".join(state.text_iter("answer")) == state["answer"] == "C海🦉"
    assert state.ret_value.arguments == {"city": "Oslo", "unit": Unit.CELSIUS}
    assert (state["first"], state["first_reasoning_content"]) == ("", "AB")
    assert state.tool_calls("answer") == []

    _, reply, result, _ = state.messages()
    assert result["tool_call_id"] == reply["tool_calls"][0]["id"]
    assert json.loads(result["content"]) == {"city": "Oslo", "degrees": 3, "unit": "C"}
    first = state.get_meta_info("first")
    reply_end = first["prompt_tokens"] + first["completion_tokens"] - 1
    assert state.get_meta_info("answer")["cached_tokens"] >= reply_end


def test_the_loop_runs_on_every_backend_and_the_text_goes_on(agent_backend):
    state = run(
        agent_backend,
        rl.user("Weather?") + rl.use_tools("answer", [weather], tool_choice="required"),
        rl.user("Thanks") + rl.gen("last", tools=[]),
        stream=True,
    )
    streamed = "".join(state.text_iter())
    assert state["answer"] == state["last"] == "C海🦉"
    assert state.get_meta_info("answer")["steps"] == 1
    roles = [message["role"] for message in state.messages()]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    for text in (streamed, state.text()):
        assert text.index("weather") < text.index('"degrees": 3') < text.index("Thanks")
    assert "<h2>tool weather <small>" in state.html()


def test_calls_that_were_cut_short_are_never_run(agent_backend):
    loop = rl.use_tools("answer", [weather], tool_choice="required", max_tokens=50)
    error = run(agent_backend, rl.user("Weather?") + loop).error()
    assert "cut short" in str(error)


def book(
    day: datetime.date,
    /,
    schema: Annotated[int, pydantic.Field(gt=0)],
    pet: Pet | None = None,
    *rest,
    note="none",
    **more,
):
    """Book a table.

    Only for tonight.

    Args:
        day: When to come.
        schema: How many people.
    """
    return day, schema, pet, note


def test_a_schema_comes_from_the_signature_and_the_docstring():
    (tool,) = read_tools([book])
    function = tool.entry["function"]
    assert function["description"] == "Book a table.\n\nOnly for tonight."
    assert function["parameters"]["required"] == ["day", "schema"]
    properties = function["parameters"]["properties"]
    assert list(properties) == ["day", "schema", "pet", "note"]
    assert properties["day"]["description"] == "When to come."
    assert properties["schema"]["exclusiveMinimum"] == 0

    (tool,) = read_tools([partial(book, note="secret")])
    assert "secret" not in json.dumps(tool.entry)


def test_equal_defaults_of_different_types_do_not_share_a_schema():
    def default_of(value):
        def tool(flag=value):
            pass

        return read_tools([tool])[0].entry["function"]["parameters"]["properties"]["flag"][
            "default"
        ]

    assert default_of(1) is not True
    assert default_of(True) is True


def test_arguments_arrive_as_their_types():
    arguments = {"day": "2030-01-02", "schema": 2, "pet": {"kind": "fox", "legs": True}}
    with Scripted([calling(("book", arguments))]) as backend:
        (call,) = run(backend, rl.user("?") + rl.gen("x", tools=[book])).tool_calls("x")
    assert call() == (datetime.date(2030, 1, 2), 2, Pet("fox", True), "none")


def test_a_field_as_a_default_gives_its_own_default():
    def search(
        query: str = pydantic.Field(description="What to find"),
        limit: int = pydantic.Field(5, le=9),
    ):
        return query, limit

    schema = read_tools([search])[0].entry["function"]["parameters"]
    assert schema["required"] == ["query"]
    assert schema["properties"]["limit"]["default"] == 5
    with Scripted([calling(("search", {"query": "fox"}))]) as backend:
        (call,) = run(backend, rl.user("?") + rl.gen("x", tools=[search])).tool_calls("x")
    assert call() == ("fox", 5)


def look_up(unit: "Unit", database: "Database") -> "Row":  # noqa: F821
    pass


def test_an_annotation_that_the_model_never_sees_need_not_be_defined():
    (tool,) = read_tools([partial(look_up, database=None)])
    assert tool.parse('{"unit": "C"}').argument_0 is Unit.CELSIUS


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated at once")
def test_nor_need_one_that_python_has_deferred():
    def tool(text: str) -> Row:  # noqa: F821
        pass

    @rl.function
    def program(s: State):  # noqa: F821
        s += rl.user("?") + rl.use_tools("answer", [tool])

    with Scripted([calling(("tool", {"text": "a"})), "Done"]) as backend:
        assert results_of(program.run(backend=backend)) == ["null"]


async def yields():
    yield 1


def takes_a_lock(lock: threading.Event):
    pass


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rl.gen(tools=weather), "must be a list of functions"),
        (lambda: rl.gen(tools=[{"type": "function"}]), "must be a list of functions"),
        (lambda: rl.gen(tools=[lambda: 1]), "Define it with def"),
        (lambda: rl.gen(tools=[weather, weather]), "Two tools are named 'weather'"),
        (lambda: rl.gen(tools=[takes_a_lock]), "cannot write the arguments of takes_a_lock"),
        (lambda: rl.gen(tools=[rl.function(weather)]), "weather is a program"),
        (lambda: rl.gen(tools=[yields]), "must return its result"),
        (lambda: rl.gen(tools=[look_up]), "name 'Database' is not defined"),
        (lambda: rl.gen(tool_choice="required"), "tool_choice needs tools"),
        (lambda: rl.gen(tools=[weather], choices=["a"]), "both choices and tools"),
        (lambda: rl.use_tools("x", [weather], max_steps=0), "max_steps must be"),
        (lambda: rl.user(rl.gen(tools=[weather])), "must begin an assistant's message"),
        (lambda: rl.assistant("So" + rl.gen(tools=[weather])), "must begin an assistant's"),
        (lambda: rl.assistant(rl.gen(tools=[weather]) + "!"), "must end its message"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with Scripted(["a"]) as backend, pytest.raises((TypeError, ValueError), match=cause):
        run(backend, rl.user("?"), make())


def results_of(state):
    return [message["content"] for message in state.messages() if message["role"] == "tool"]


def test_the_calls_of_one_reply_run_at_once_and_answer_in_order():
    count = 40  # more than a default pool has threads
    barrier = threading.Barrier(count + 1, timeout=30)

    def plain(number: int):
        barrier.wait()
        return number

    async def awaited():
        await asyncio.to_thread(barrier.wait)
        return "async"

    calls = [("awaited", {}), *(("plain", {"number": number}) for number in range(count))]
    with Scripted([calling(*calls), "Done"]) as backend:
        state = run(backend, rl.user("?") + rl.use_tools("answer", [plain, awaited]))
    assert results_of(state) == ["async", *map(str, range(count))]
    assert state["answer"] == "Done"
    assert f"tool {count + 1}</div>" in state.html()


def test_every_kind_of_failure_goes_back_to_the_model():
    def divide(by: int):
        return 1 / by

    async def leave():
        raise SystemExit(2)

    def exhaust():
        return next(iter(()))

    calls = [("divide", {"by": 0}), ("divide", {"by": "x"}), ("leave", {}), ("exhaust", {})]
    with Scripted([calling(*calls, ("unknown", {})), "Sorry"]) as backend:
        state = run(backend, rl.user("?") + rl.use_tools("answer", [divide, leave, exhaust]))
    kinds = ["ZeroDivisionError", "ValidationError", "SystemExit", "StopIteration", "LookupError"]
    assert [result.split(": ")[1] for result in results_of(state)] == kinds
    assert state["answer"] == "Sorry"
    assert state.html().count(", failed</small>") == len(kinds)


def test_no_result_and_no_cancelled_await_ends_the_loop():
    def read():
        return b"\xff"

    def list_files():
        return "caf\udce9"

    def rows():
        yield 1 / 0

    async def fetch():
        download = asyncio.get_running_loop().create_future()
        download.cancel()
        await download

    tools = [read, list_files, rows, fetch]
    with Scripted([calling(*((tool.__name__, {}) for tool in tools)), "Done"]) as backend:
        state = run(backend, rl.user("?") + rl.use_tools("answer", tools))
    assert results_of(state) == [
        json.dumps(r"b'\xff'"),
        r"caf\udce9",
        "Error: ZeroDivisionError: division by zero",
        "Error: CancelledError: ",
    ]


def test_a_tool_that_reads_its_own_text_is_told_and_does_not_hang():
    @rl.function
    def program(s):
        def summarise():
            return s.messages()

        s += rl.user("?") + rl.use_tools("answer", [summarise]) + rl.user("Thanks")

    with Scripted([calling(("summarise", {})), "Done"]) as backend:
        (result,) = results_of(program.run(backend=backend, timeout=30))
    assert "cannot read the text of its own state" in result


def test_at_the_step_limit_the_model_answers_without_tools():
    call = calling(("weather", {"city": "Oslo", "unit": "C"}))
    with Scripted([call, call, "Cold"]) as backend:
        state = run(backend, rl.user("?") + rl.use_tools("answer", [weather], max_steps=2), seed=1)
    assert [len(source.transcript.tools) for source, _ in backend.requests] == [1, 1, 0]
    assert len({options["seed"] for _, options in backend.requests}) == 3
    assert all(source.lease for source, _ in backend.requests)
    assert state["answer"] == "Cold"
    assert state.get_meta_info("answer")["reached_max_steps"]


def test_the_loops_of_forks_run_side_by_side():
    barrier = threading.Barrier(2, timeout=30)

    def meet():
        barrier.wait()
        return "met"

    @rl.function
    def program(s):
        s += rl.user("?")
        forks = s.fork(2)
        forks += rl.use_tools("answer", [meet])
        forks.join()
        return [results_of(fork) for fork in forks]

    with Scripted([calling(("meet", {}))] * 2 + ["Done"] * 2) as backend:
        assert program.run(backend=backend).ret_value == [["met"], ["met"]]


def test_an_async_tool_runs_on_the_callers_loop_and_is_cancelled_with_the_program():
    async def main(backend):
        loops = []
        cancelled = asyncio.Event()

        async def hang():
            loops.append(asyncio.get_running_loop())
            state.cancel()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        @rl.function
        async def program(s):
            s += rl.user("?") + rl.use_tools("answer", [hang])

        state = await program.run_async(backend=backend, stream=True)
        await asyncio.wait_for(cancelled.wait(), 30)
        assert loops == [asyncio.get_running_loop()]
        return state

    with Scripted([calling(("hang", {}))]) as backend:
        assert isinstance(asyncio.run(main(backend)).error(), rl.Cancelled)


def test_a_tool_may_run_a_program_and_the_answer_may_be_typed():
    @rl.function
    def helper(s):
        s += "Help:" + rl.gen("x")

    def ask():
        return helper.run()["x"]

    replies = [calling(("ask", {})), "A fox", '{"kind": "fox", "legs": true}']
    with Scripted(replies) as backend:
        state = run(backend, rl.user("?") + rl.use_tools("pet", [ask], dtype=Pet))
    assert results_of(state) == ["A fox"]
    assert state.value("pet") == Pet("fox", True)
