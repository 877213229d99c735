"""Ask 16 questions about one image, of radixlm and then of transformers, and compare the answers.

    python bench/images.py [--device cuda] [--compared 16]

Both decode greedily in one dtype, and start with nothing cached. Loading is not timed. Decoding and
processing the image is. transformers takes minutes on a CPU: --compared gives it fewer questions.
"""

import argparse
import io
import time

import psutil
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from radixlm_srt import Engine, SamplingParams

QUESTIONS = [
    "What does the title say?",
    "What colour is the circle?",
    "What colour is the square?",
    "What colour is the triangle?",
    "How many shapes are there?",
    "Which shape is on the left?",
    "Which shape is on the right?",
    "Which shape is in the middle?",
    "What colour is the background?",
    "Is there a star?",
    "What price is shown?",
    "What date is shown?",
    "Is this a photograph?",
    "Describe the image in one sentence.",
    "What is written at the bottom?",
    "Is there a person in the image?",
]
MAX_TOKENS = 24


class Stopwatch:
    """Also counts CPU time, the core's too, which a busy machine distorts less."""

    def __enter__(self):
        self._began = (time.perf_counter(), self._cpu_so_far())
        return self

    def __exit__(self, *exception):
        self.seconds = time.perf_counter() - self._began[0]
        self.cpu_seconds = self._cpu_so_far() - self._began[1]

    def _cpu_so_far(self):
        own = psutil.Process()
        return sum(sum(each.cpu_times()[:2]) for each in [own, *own.children(recursive=True)])

    def __str__(self):
        return f"{self.seconds:.2f} s, and {self.cpu_seconds:.2f} s of CPU time"


def draw_poster(title):
    poster = Image.new("RGB", (1024, 768), "white")
    draw = ImageDraw.Draw(poster)
    font = ImageFont.load_default(size=64)
    draw.text((80, 60), title, "black", font)
    draw.ellipse((80, 260, 320, 500), "red")
    draw.rectangle((400, 260, 640, 500), "blue")
    draw.polygon([(720, 500), (840, 260), (960, 500)], "green")
    draw.text((80, 620), "3 May, tickets $12", "black", font)
    file = io.BytesIO()
    poster.save(file, "PNG")
    return file.getvalue()


def conversation(image, question):
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def ask_radixlm(args, file, questions):
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    options = {"device": args.device, "dtype": args.dtype, "background_compile": False}
    with Engine(args.model, kv_tokens=8192, quiet=True, **options) as engine:
        if args.device != "cpu":
            engine.chat(conversation(draw_poster("Warm up"), "What is this?"), params)
            engine.flush_cache()
        with Stopwatch() as watch:
            outputs = engine.chat([conversation(file, question) for question in questions], params)
    cached = sum(output.cached_tokens for output in outputs)
    print(
        f"{cached} of {sum(output.prompt_tokens for output in outputs)} prompt tokens were cached"
    )
    return [output.token_ids for output in outputs], [output.text for output in outputs], watch


def ask_transformers(args, file, questions):
    processor = transformers.AutoProcessor.from_pretrained(args.model, backend="pil")
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(args.device)

    def ask(file, question):
        inputs = processor.apply_chat_template(
            conversation(Image.open(io.BytesIO(file)), question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(args.device, model.dtype)
        (ids,) = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        return ids[inputs["input_ids"].shape[1] :].tolist()

    if args.device != "cpu":
        ask(draw_poster("Warm up"), "What is this?")
    with Stopwatch() as watch:
        answers = [ask(file, question) for question in questions]
    return answers, watch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--compared", type=int, default=len(QUESTIONS))
    args = parser.parse_args()
    file = draw_poster("Spring Fair")

    ours, texts, our_time = ask_radixlm(args, file, QUESTIONS)
    for question, text in zip(QUESTIONS, texts, strict=True):
        print(f"  {question} {text!r}")
    print(f"radixlm, {len(QUESTIONS)} questions: {our_time}", flush=True)
    questions = QUESTIONS[: args.compared]
    if not questions:
        return
    theirs, their_time = ask_transformers(args, file, questions)
    print(f"transformers, {len(questions)} questions: {their_time}")
    if questions == QUESTIONS:
        print(f"radixlm is {their_time.seconds / our_time.seconds:.1f} times as fast")
    equal = sum(our == their for our, their in zip(ours, theirs, strict=False))
    print(f"{equal} of {len(questions)} answers have the same tokens")


if __name__ == "__main__":
    main()
