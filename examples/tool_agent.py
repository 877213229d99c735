"""An agent whose tools are Python functions: python examples/tool_agent.py [MODEL]

It writes its trace to agent.html. A model of 135M parameters has to be made to call a tool, and
only repeats the result. One that was trained on tools, such as ibm-granite/granite-4.0-350m, needs
no `tool_choice` or `max_steps`, and answers in its own words.
"""

import sys
from pathlib import Path

import radixlm as rl

DEGREES = {"Oslo": 3, "Rome": 19}


def get_weather(city: str) -> str:
    """Get the current temperature in a city."""
    return f"It is {DEGREES[city]} degrees in {city}."  # A KeyError would go back to the model.


@rl.function
def agent(s, question):
    s += rl.user(question)
    s += rl.use_tools("answer", [get_weather], tool_choice="required", max_steps=1, max_tokens=200)


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    state = agent.run("What is the temperature in Rome?", backend=engine, temperature=0)
for message in state.messages():
    print(f"{message['role']}:", message["content"] or message.get("tool_calls"))
Path("agent.html").write_text(state.html(), encoding="utf-8")
