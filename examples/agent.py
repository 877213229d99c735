"""An agent that calls a tool until it can answer: python examples/agent.py [MODEL]"""

import sys

import radixlm as rl

STOCK = {"lamps": 12, "kettles": 7, "chairs": 31}
EXAMPLE = """Question: How many desks are in stock?
Action: count desks
Result: 4
Action: answer 4

"""


@rl.function
def agent(s, question):
    s += f"{EXAMPLE}Question: {question}\n"
    for _ in range(4):
        s += "Action: " + rl.select("action", ["count", "answer"]) + " "
        if s["action"] == "answer":
            s += rl.gen_int("answer", temperature=0)
            return s.value("answer")
        s += rl.select("item", list(STOCK))
        count = STOCK[s["item"]]  # However slow a tool is, the text so far stays cached.
        s += f"\nResult: {count}\n"


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    state = agent.run("How many chairs are in stock?", backend=engine)
    print(state.text().removeprefix(EXAMPLE))
    print("It returned", state.ret_value)
