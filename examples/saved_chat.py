"""A chat that is kept in a file: python examples/saved_chat.py [MESSAGE [MODEL]]

Each run adds a turn to chat.json. Delete that file to start again.
"""

import sys
from pathlib import Path

import radixlm as rl

FILE = Path("chat.json")


@rl.function
def turn(s, message):
    if "reply" not in s:
        s += rl.system("Answer in one short sentence.")
    s += rl.user(message)
    s += rl.assistant(rl.gen("reply", max_tokens=32, temperature=0, list_append=True))


message = sys.argv[1] if len(sys.argv) > 1 else "What is the capital of France?"
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    if FILE.exists():
        state = turn.run_from(rl.State.from_json(FILE.read_bytes()), message, backend=engine)
    else:
        state = turn.run(message, backend=engine)

print(f"Turn {len(state['reply'])}: {state['reply'][-1]}")  # Raises if the turn failed.
FILE.write_text(state.to_json())
