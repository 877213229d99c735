"""`radixlm chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from ..common.errors import RequestError
from ..common.params import SamplingParams
from ..frontend.engine import Engine

HELP = (
    "Type a message. /clear forgets the conversation, Ctrl-C cuts a reply short, "
    "and /exit or Ctrl-D ends."
)


def chat(engine: Engine, params: SamplingParams, system: str | None) -> None:
    """Answer each line of the standard input, until it ends or says /exit."""
    opening = [_message("system", system)] if system else []
    engine.chat_prompt([*opening, _message("user", "")])  # Raises if the model cannot chat.

    messages = list(opening)
    for line in _typed_lines():
        if line == "/exit":
            return
        if line == "/clear":
            messages = list(opening)
        elif line == "/help":
            print(HELP)
        elif line:
            question = _message("user", line)
            try:
                reply = _print_reply(engine, [*messages, question], params)
            except RequestError as error:
                print(f"{error}. /clear starts a new conversation.", file=sys.stderr)
            else:
                messages += [question, reply]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _typed_lines() -> Iterator[str]:
    """Yield the lines of the standard input. A terminal is shown the help, and a sign to type."""
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    interactive = sys.stdin.isatty()
    if interactive:
        print(HELP)
    with suppress(EOFError):
        while True:
            yield input("\n> " if interactive else "").strip()


def _print_reply(
    engine: Engine, messages: list[dict[str, str]], params: SamplingParams
) -> dict[str, str]:
    """Print the reply as it comes, and return its message. Ctrl-C cuts it short."""
    thought = ""
    content = ""
    with suppress(KeyboardInterrupt), engine.chat_stream(messages, params) as stream:
        for part in stream:
            thought += part.reasoning or ""
            content += part.content or ""
            print(part.text, end="", flush=True)
    print()
    reply = _message("assistant", content)
    if thought:
        reply["reasoning_content"] = thought
    return reply
