"""Three questions about one text, which is computed once: python examples/fork.py [MODEL]"""

import sys

import radixlm as rl

TEXT = "Mara keeps bees on a hill above Orrin. She sells the honey at the market on Saturdays."


@rl.function
def ask(s, text, questions):
    s += f"{text}\n\n"
    forks = s.fork(len(questions))
    for fork, question in zip(forks, questions, strict=True):
        fork += f"Question: {question}\nAnswer:" + rl.gen("answer", max_tokens=24, temperature=0, stop=["\n", "."])
    forks.join()


with rl.Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    state = ask.run(TEXT, ["What does Mara keep?", "When does she sell honey?", "Where is the hill?"], backend=engine)
    for answer, info in zip(state["answer"], state.get_meta_info("answer"), strict=True):
        print(f"{answer.strip()}  ({info['cached_tokens']} of {info['prompt_tokens']} prompt tokens were cached)")
