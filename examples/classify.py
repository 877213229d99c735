"""Few-shot classification of a batch, with probabilities: python examples/classify.py [MODEL]"""

import sys

import radixlm as rl

LABELS = ["positive", "negative"]
EXAMPLES = {
    "A delight from start to finish.": "positive",
    "I want those two hours back.": "negative",
    "Dull, slow and far too long.": "negative",
    "The best film of the year.": "positive",
}


@rl.function
def classify(s, review):
    for text, label in EXAMPLES.items():
        s += f"Review: {text}\nSentiment: {label}\n\n"
    s += f"Review: {review}\nSentiment: " + rl.select("label", LABELS)


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with rl.Engine(model) as engine:
    reviews = ["Wonderful, I loved it.", "Terrible and boring."]
    states = classify.run_batch([{"review": review} for review in reviews], backend=engine)
    for review, state in zip(reviews, states, strict=True):
        probability = max(state.get_meta_info("label")["probabilities"])
        print(f"{review} {state['label']} ({probability:.0%})")
