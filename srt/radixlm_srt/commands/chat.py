"""`radixlm chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from ..common.errors import RequestError
from ..common.params import SamplingParams
from ..frontend.engine import Engine

HELP = "Type a message. /clear forgets the conversation, Ctrl-C cuts a reply short, and /exit or Ctrl-D ends."


def chat(engine: Engine, params: SamplingParams, system: str | None) -> None:
    opening = [{"role": "system", "content": system}] if system else []
    engine.chat_prompt([*opening, {"role": "user", "content": ""}])  # Raises if the model cannot chat.
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    messages, interactive = list(opening), sys.stdin.isatty()
    if interactive:
        print(HELP)
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/clear":
            messages = list(opening)
        elif line == "/help":
            print(HELP)
        elif line:
            question = {"role": "user", "content": line}
            try:
                messages += [question, {"role": "assistant", "content": _reply(engine, [*messages, question], params)}]
            except RequestError as error:
                print(f"{error}. /clear starts a new conversation.", file=sys.stderr)


def _reply(engine: Engine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    text = ""
    with suppress(KeyboardInterrupt), engine.stream(engine.chat_prompt(messages), params) as stream:
        for part in stream:
            text += part.text
            print(part.text, end="", flush=True)
    print()
    return text
