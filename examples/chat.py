"""A conversation of several turns, streamed: python examples/chat.py [MODEL]"""

import sys

import radixlm as rl


@rl.function
def chat(s, questions):
    s += rl.system("Answer in one short sentence.")
    for i, question in enumerate(questions):
        s += rl.user(question)
        s += rl.assistant(rl.gen(f"answer{i}", max_tokens=32, temperature=0))


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    questions = ["What is the capital of France?", "And of Japan?"]
    state = chat.run(questions, backend=engine, stream=True)
    for text in state.text_iter():
        print(text, end="", flush=True)
    meta = state.get_meta_info("answer1")
    print(f"{meta['cached_tokens']} of the last turn's {meta['prompt_tokens']} tokens were cached")
