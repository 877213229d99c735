"""The kinds of request that soak.py sends, each with a check of its reply."""

import asyncio
import base64
import io
import json
import math
import random
from typing import Literal

import jsonschema
from PIL import Image

import radixlm as rl

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WORDS = ["the", "fox", "harbour", "lamp", "seven", "winter"]
WORDS += ["über", "灯台", "ships,", "keeper.", "and", "then\n"]
FORK_TOKENS = 24
PICTURES = 500
SAMPLINGS = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 20, "frequency_penalty": 0.5}, {"n": 3}]
BAD = [
    (CHAT, {"messages": []}),
    (CHAT, {"messages": [{"role": "nobody", "content": "a"}]}),
    (COMPLETIONS, {"prompt": [2**30]}),
    (COMPLETIONS, {"prompt": "a", "temperature": -1}),
    (COMPLETIONS, {"prompt": "a", "max_tokens": 10**8}),
    (COMPLETIONS, {"prompt": "a", "regex": "(unclosed"}),
    (COMPLETIONS, {"prompt": "a", "json_schema": {"unevaluatedProperties": False}}),
    ("/generate", {"text": "a", "input_ids": [5]}),
    ("/generate", "{"),
    ("/v1/responses", {"input": [{"type": "nothing"}]}),
    ("/v1/messages", {"messages": []}),
    ("/abort_request", {}),
]


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def random_schema(rng):
    """One of more schemas than the compiler's cache holds."""
    fields = {
        "name": {"type": "string", "maxLength": 8},
        "count": {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 300)},
    }
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def picture(rng):
    """A small PNG of noise. Some come again, and most do not."""
    pixels = random.Random(int(PICTURES * rng.random() ** 3))
    size = (pixels.randrange(8, 40), pixels.randrange(8, 40))
    file = io.BytesIO()
    Image.frombytes("L", size, pixels.randbytes(math.prod(size))).save(file, "PNG")
    return file.getvalue()


def about(files, question):
    """A conversation that asks about some image files."""
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


@rl.function
def inspect(s, file, width):
    s += rl.user_begin() + rl.image(file)
    forks = s.fork(width)
    for i, fork in enumerate(forks):
        fork += f"{i}?" + rl.user_end()
        fork += rl.assistant(rl.gen("rest", max_tokens=FORK_TOKENS, ignore_eos=True))
    forks.join()


@rl.function
def forked(s, document, width):
    s += document + rl.select("word", ["yes", "no", "perhaps not"])
    forks = s.fork(width)
    for i, fork in enumerate(forks):
        fork += f" {i}:" + rl.gen("rest", max_tokens=FORK_TOKENS, ignore_eos=True)
    forks.join()


@rl.function
def form(s, document):
    s += document
    for name in ("a", "b", "c"):
        s += f" {name}:" + rl.gen("fields", regex="[a-z]{3}", list_append=True)


COMPILED_FORM = form.compile()


async def look_up(shelf: Literal["top", "bottom"]):
    await asyncio.sleep(0.01)
    return shelf


@rl.function
async def agent(s, messages):
    s += messages
    s += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Look."}]
    s += rl.gen("reply", tools=[look_up], tool_choice="required", max_tokens=400)
    if (await s.get_meta_info("reply"))["finish_reason"]["type"] == "length":
        return  # A model of random weights may go on calling for ever.
    for call in await s.tool_calls("reply"):
        s += rl.tool_result(call, await call())
    s += rl.gen("answer", tools=[], max_tokens=8)


def read_events(stream):
    *events, done, _ = stream.split("\n\n")
    assert done == "data: [DONE]", "a stream was cut"
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Requests:
    """Makes each kind of request, and checks its reply."""

    def __init__(self, session, backend):
        self.session = session
        self.backend = backend
        self.documents = [words(random.Random(i), 20 + 2 * i) for i in range(40)]
        self.reply_ids = set()
        self.models = ["default"]
        self.takes_images = False

    async def find_models(self):
        """Learn the names of the model and its adapters, and whether it takes images."""
        async with self.session.get("/v1/models") as response:
            self.models = [card["id"] for card in (await response.json())["data"]]
        body = {"messages": about([picture(random.Random(0))], "What?")}
        async with self.session.post("/tokenize", json=body) as response:
            self.takes_images = response.ok

    @property
    def kinds(self):
        """Each kind, as often as it is to be sent."""
        usual = [self.json, self.tools, self.forks, self.scoring]
        rare = [self.responses, self.anthropic, self.chain, self.agent, self.aborted, self.health]
        if self.takes_images:
            usual += [self.images, self.image_forks]
        return [self.chat] * 3 + usual * 2 + rare + [self.bad, self.bad_image]

    async def post(self, path, body, status=200):
        data = body if isinstance(body, str) else json.dumps(body)
        async with self.session.post(path, data=data) as response:
            text = await response.text()
        assert response.status == status, f"{path} answered {response.status}: {text[:300]}"
        return text

    async def choices(self, path, body):
        """Each choice's list of parts. Checks that it ended once, and that nothing followed."""
        text = await self.post(path, body)
        events = read_events(text) if body.get("stream") else [json.loads(text)]
        assert not any("error" in event for event in events), events[-1]
        (reply_id,) = {event["id"] for event in events}
        assert reply_id not in self.reply_ids, "a reply came twice"
        self.reply_ids.add(reply_id)

        all_parts = [part for event in events for part in event["choices"]]
        choices = []
        for index in range(body.get("n", 1)):
            parts = [part for part in all_parts if part["index"] == index]
            endings = [i for i, part in enumerate(parts) if part["finish_reason"]]
            assert endings == [len(parts) - 1], "it ended twice"
            choices.append(parts)
        return choices

    def messages(self, rng):
        question = {"role": "user", "content": words(rng, rng.randrange(1, 20))}
        system = {"role": "system", "content": rng.choice(self.documents)}
        return [system, question]

    async def chat(self, rng):
        count = rng.randrange(1, 100)
        sampling = rng.choice(SAMPLINGS)
        body = {
            "model": rng.choice(self.models),
            "messages": self.messages(rng),
            "max_tokens": count,
            "ignore_eos": True,
            "logprobs": True,
            "stream": rng.random() < 0.5,
        }
        for parts in await self.choices(CHAT, body | sampling):
            scores = [part["logprobs"]["content"] for part in parts if part["logprobs"]]
            assert sum(map(len, scores)) == count

    async def json(self, rng):
        messages = self.messages(rng)
        schema = random_schema(rng)
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {
            "messages": messages,
            "max_tokens": 60,
            "close_within_budget": True,
            "stream": True,
            "response_format": wanted,
        }
        (parts,) = await self.choices(CHAT, body)
        text = "".join(part["delta"].get("content", "") for part in parts)
        jsonschema.validate(json.loads(text), schema)

    async def tools(self, rng):
        schema = random_schema(rng)
        body = {
            "messages": self.messages(rng),
            "tools": [{"type": "function", "function": {"name": "note", "parameters": schema}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 200,
        }
        ((choice,),) = await self.choices(CHAT, body)
        (call,) = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)

    async def forks(self, rng):
        document = rng.choice(self.documents)
        width = rng.randrange(2, 6)
        state = await forked.run_async(document, width, backend=self.backend)
        lengths = [info["completion_tokens"] for info in state.get_meta_info("rest")]
        assert lengths == [FORK_TOKENS] * width

    async def images(self, rng):
        files = [picture(rng) for _ in range(rng.randrange(1, 3))]
        body = {
            "model": rng.choice(self.models),
            "messages": about(files, words(rng, 5)),
            "max_tokens": 20,
            "ignore_eos": True,
            "logprobs": True,
        }
        ((choice,),) = await self.choices(CHAT, body)
        assert len(choice["logprobs"]["content"]) == 20

    async def image_forks(self, rng):
        width = rng.randrange(2, 6)
        state = await inspect.run_async(picture(rng), width, backend=self.backend)
        lengths = [info["completion_tokens"] for info in state.get_meta_info("rest")]
        assert lengths == [FORK_TOKENS] * width

    async def scoring(self, rng):
        prompt = rng.choice(self.documents) + words(rng, 5)
        body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}
        ((choice,),) = await self.choices(COMPLETIONS, body)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert choice["text"] == prompt
        assert first is None
        assert max(scores) <= 0

    async def responses(self, rng):
        """Two turns, the second of which names the first."""
        body = {"input": self.messages(rng), "max_output_tokens": 16}
        first = json.loads(await self.post("/v1/responses", body))
        body = {
            "input": words(rng, 3),
            "previous_response_id": first["id"],
            "max_output_tokens": 16,
        }
        second = json.loads(await self.post("/v1/responses", body | {"store": False}))
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
        async with self.session.delete(f"/v1/responses/{first['id']}") as response:
            assert response.status == 200

    async def anthropic(self, rng):
        system, question = self.messages(rng)
        body = {"system": system["content"], "messages": [question], "max_tokens": 30}
        stream = await self.post("/v1/messages", body | {"stream": True})
        assert stream.count("event: message_start\n") == stream.count("event: message_stop\n") == 1

    async def chain(self, rng):
        state = await COMPILED_FORM.run_async(rng.choice(self.documents), backend=self.backend)
        assert [len(field) for field in state["fields"]] == [3, 3, 3]

    async def agent(self, rng):
        state = await agent.run_async(self.messages(rng), backend=self.backend)
        assert state.error() is None

    async def aborted(self, rng):
        """A stream that another request ends."""
        rid = f"{rng.getrandbits(64):x}"
        body = {"prompt": words(rng, 9), "max_tokens": 500, "ignore_eos": True, "rid": rid}
        async with self.session.post(COMPLETIONS, json=body | {"stream": True}) as response:
            count = json.loads(await self.post("/abort_request", {"rid": rid}))["aborted"]
            *_, last = read_events(await response.text())
        assert last["choices"][0]["finish_reason"] in (["abort", "length"] if count else ["length"])

    async def health(self, rng):
        async with self.session.get("/health_generate") as response:
            assert response.status == 200, await response.text()

    async def bad(self, rng):
        path, body = rng.choice(BAD)
        reply = json.loads(await self.post(path, body, status=400))
        assert reply["error"]["message"]

    async def bad_image(self, rng):
        file = picture(rng)
        body = {"messages": about([file[: len(file) // 2]], "What?")}
        reply = json.loads(await self.post(CHAT, body, status=400))
        assert "Image 1" in reply["error"]["message"]

    async def info(self):
        async with self.session.get("/server_info") as response:
            return await response.json()

    async def fill_the_pool(self):
        """Use every slot, greedily and from an empty cache. Returns the outputs and cached slots.

        It cannot end unless every slot is free, nor give the right answer if two are one.
        """
        await self.post("/flush_cache", {})
        info = await self.info()
        slots = info["max_total_num_tokens"]
        count = math.ceil(slots / info["context_length"])
        sampling = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0}
        length = slots // count - sampling["max_new_tokens"]
        outputs = []
        for i in range(count):
            # Each begins with a token of its own, so they share no slot.
            ids = [5 + i, *random.Random(i).choices(range(5, 250), k=length - 1)]
            reply = await self.post("/generate", {"input_ids": ids, "sampling_params": sampling})
            outputs.append(json.loads(reply)["output_ids"])
        info = await self.info()
        return outputs, info["stats"]["cached_slots"]
