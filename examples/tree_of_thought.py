"""At each step, think of several ways on and follow the likeliest.

python examples/tree_of_thought.py [MODEL]
"""

import sys

import radixlm as rl


@rl.function
async def plan(s, goal, steps, width):
    s += rl.user(f"How do I {goal}? Give {steps} short steps.") + rl.assistant_begin()
    best = s
    for step in range(1, steps + 1):
        forks = best.fork(width)
        sentence = rl.gen("step", max_tokens=20, stop=[".", "\n"], temperature=0.7)
        forks += f"{step}. " + sentence + ".\n"
        ratings = [await rate(fork) for fork in forks]  # The forks are all writing meanwhile.
        best = forks[ratings.index(max(ratings))]
        print(f"Step {step} ({max(ratings):.0%}): {await best['step']}")


async def rate(state):
    """The probability that the model calls its last step useful, asked in a fork."""
    (aside,) = state.fork()
    aside += rl.assistant_end()
    aside += rl.user("Was your last step useful?")
    aside += rl.assistant(rl.select("useful", ["Yes", "No"]))
    meta = await aside.get_meta_info("useful")
    yes, _no = meta["probabilities"]
    return yes


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    plan.run("make tea", steps=2, width=3, backend=engine, seed=0)
