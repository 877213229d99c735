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


with rl.Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    reviews = ["Wonderful, I loved it.", "Terrible and boring."]
    for review, state in zip(reviews, classify.run_batch(zip(reviews), backend=engine), strict=True):
        print(f"{review} {state['label']} ({max(state.get_meta_info('label')['probabilities']):.0%})")
