"""Measures what it costs to read a request, at a usual size and at ten times that.

    python bench/input_growth.py MODEL

A request is checked, rendered and tokenised by its route's code, and not run. The rows for images
appear if the model takes them.
"""

import base64
import io
import random
import sys
import time
import tracemalloc
from itertools import count

from msgspec.structs import replace
from PIL import Image

from radixlm_srt.api.anthropic.messages import messages_call
from radixlm_srt.api.openai.chat import chat_call
from radixlm_srt.api.responses.create import response_call
from radixlm_srt.api.service import Service
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.frontend import Frontend

CONTEXT = 2**20
REPEATS = 5  # The fastest counts.
SEEDS = count()  # Each request is new, so no cache helps.
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = {"role": "user", "content": "Where is it warm?"}
ARGUMENTS = '{"city": "Oslo"}'


def chat_steps(size):
    messages = [QUESTION]
    for step in range(size):
        call = {"id": f"c{step}", "function": {"name": "weather", "arguments": ARGUMENTS}}
        messages.append({"role": "assistant", "tool_calls": [call | {"type": "function"}]})
        messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": "Snow."})
    return {"messages": messages}


def response_steps(size):
    items = [QUESTION]
    for step in range(size):
        call = {"call_id": f"c{step}", "name": "weather", "arguments": ARGUMENTS}
        items.append(call | {"type": "function_call"})
        items.append({"type": "function_call_output", "call_id": f"c{step}", "output": "Snow."})
    return {"input": items}


def message_steps(size):
    messages = [QUESTION]
    for step in range(size):
        call = {"type": "tool_use", "id": f"c{step}", "name": "weather", "input": {"city": "Oslo"}}
        result = {"type": "tool_result", "tool_use_id": f"c{step}", "content": "Snow."}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
    return {"messages": messages, "max_tokens": 1}


def tools(size):
    functions = [{"name": f"tool{next(SEEDS)}", "parameters": SCHEMA} for _ in range(size)]
    entries = [{"type": "function", "function": function} for function in functions]
    return {"messages": [QUESTION], "tools": entries}


def image_part(pixels):
    side = round(pixels**0.5)
    noise = random.Random(next(SEEDS)).randbytes(side * side)
    file = io.BytesIO()
    Image.frombytes("L", (side, side), noise).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def images(size):
    return {"messages": [{"role": "user", "content": [image_part(10**5) for _ in range(size)]}]}


def pixels(size):
    return {"messages": [{"role": "user", "content": [image_part(size)]}]}


# A title, the route's code, what makes a request of a size, and the usual size.
TEXT_SWEEPS = (
    ("tool steps, Chat", chat_call, chat_steps, 100),
    ("tool steps, Responses", response_call, response_steps, 100),
    ("tool steps, Messages", messages_call, message_steps, 100),
    ("tools", chat_call, tools, 20),
)
IMAGE_SWEEPS = (
    ("images", chat_call, images, 3),
    ("pixels", chat_call, pixels, 10**6),
)


def measure(service, route, make_request, size):
    """The seconds that a request takes, and the peak of Python's memory in bytes."""
    seconds = []
    for _ in range(REPEATS):
        fields = make_request(size)
        start = time.perf_counter()
        route(service, fields)
        seconds.append(time.perf_counter() - start)

    fields = make_request(size)
    tracemalloc.start()
    route(service, fields)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak_bytes


def main(model):
    frontend = Frontend(EngineConfig(model=model, device="cpu", kv_tokens=256, quiet=True))
    roomy = dict.fromkeys(("kv_tokens", "context_length", "image_tokens"), CONTEXT)
    frontend.limits = replace(frontend.limits, **roomy)
    service = Service(frontend, None)
    sweeps = TEXT_SWEEPS + (IMAGE_SWEEPS if frontend.images.placeholder else ())
    print(f"{'':24}{'size':>10}{'ms':>10}{'KiB':>10}")
    for title, route, make_request, usual_size in sweeps:
        for size in (usual_size, 10 * usual_size):
            seconds, peak_bytes = measure(service, route, make_request, size)
            print(f"{title:24}{size:10}{1e3 * seconds:10.1f}{peak_bytes / 1024:10.0f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
