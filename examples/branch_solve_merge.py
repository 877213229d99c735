"""Judge a text on each of its aspects at once, then merge the judgements.

    python examples/branch_solve_merge.py [MODEL]

It writes a picture of the run to run.html.
"""

import sys
from pathlib import Path

import radixlm as rl

PLAN = (
    "Mara will keep forty hives on a hill above Orrin, "
    "and sell the honey at the market on Saturdays."
)
GRADE = r"On the whole the plan is (good|fair|poor), and I give it [1-5] out of 5\."


@rl.function
def judge(s, plan):
    s += rl.user(f"Here is a business plan: {plan}\nJudge its cost, its risk and its appeal.")
    with s.assistant():
        aspects = ["cost", "risk", "appeal"]
        forks = s.fork(len(aspects))
        for fork, aspect in zip(forks, aspects, strict=True):
            fork += f"The main {aspect} is " + rl.gen("view", max_tokens=24, stop=[".", "\n"])
        forks.join()
        for aspect, view in zip(aspects, s["view"], strict=True):
            s += f"The main {aspect} is {view}.\n"
        s += rl.gen("grade", regex=GRADE)


compiled = judge.compile()
print(compiled)

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    state = compiled.run(PLAN, backend=engine, temperature=0)
    print(state.messages()[-1]["content"])
    Path("run.html").write_text(state.html(), encoding="utf-8")
