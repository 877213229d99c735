"""Saves a finished state as a document of plain data, and makes a state of one again.

The document holds what each read of the state gives, so it needs no backend and no model.
docs/interface.md promises that every later release opens it. Pickles name `restore`.
"""

import base64
import builtins
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from . import errors
from .contents import Contents
from .executor import Run
from .history import EMPTY
from .images import cut_at_pictures, picture_of
from .inline import Place
from .ir import Concatenation, Item, Json, Offer, Plain, Raised, Stored, Variable, terms_of
from .reading import Reader, meta_of, stored, text_of, tool_calls_of, value_of
from .roles import message
from .state import State
from .stored_values import decode, encode
from .streaming import Piece, Pieces
from .text.transcript import Transcript
from .view import text_page
from .waiting import Signal, Work

FORMAT = "radixlm.state"
VERSION = 1
VERSION_WITH_IMAGES = 2  # so that a release which would lose them refuses it

Convert = Callable[[Any], Any]  # between a user's value and its form in the document


def to_json(state: State) -> str:
    return json.dumps(document_of(state, encode), separators=(",", ":"))


def from_json(text: str | bytes) -> State:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"This is not a saved state, as it is not JSON: {error}") from None
    return restore(document, decode)


def _unchanged(value: Any) -> Any:
    return value


# Saving


def document_of(state: State, convert: Convert = _unchanged) -> Json:
    """Each read is kept as an outcome: ``{"value": ...}``, or ``{"error": ...}`` if it raised."""
    run = state._run
    contents = state._contents
    error = state.error()
    conversation = _outcome(partial(_conversation, state))
    return {
        "format": FORMAT,
        "version": VERSION_WITH_IMAGES if "images" in conversation.get("value", ()) else VERSION,
        "program": run.name,
        "error": _error_fields(error) if error else None,
        "text": _outcome(state.text),
        "conversation": conversation,
        "variables": {
            name: _variable(
                run, variable, partial(_convert_named, convert, f"The variable {name!r}")
            )
            for name, variable in contents.variables.items()
        },
        "returned": _outcome(
            lambda: state.ret_value, partial(_convert_named, convert, "The result")
        ),
        "calls": contents.call_count,
        "forks": contents.fork_count,
    }


def _conversation(state: State) -> Json:
    """What `Program.run_from` goes on from."""
    state._check_whole()
    transcript = Transcript().extended(state._contents.history)
    conversation = {
        "messages": transcript.messages,
        "last_is_open": transcript.open_role is not None,
        "outside_roles": [[count, text] for count, text in transcript.loose.items()],
        "tools": list(transcript.tools),
    }
    if pictures := transcript.pictures.values():
        conversation["images"] = [base64.b64encode(picture.file).decode() for picture in pictures]
    return conversation


def _variable(run: Run, variable: Variable, convert: Convert) -> Any:
    if isinstance(variable, list):
        return [_variable(run, each, convert) for each in variable]
    if isinstance(variable, Plain):
        return {"set": convert(variable.value)}

    def read(reader: Reader) -> Any:
        return run.read(reader(run, variable))

    fields = {"text": _outcome(partial(read, text_of))}
    # The rest is left out where it says nothing more. A value that cannot be kept has its text.
    rest = {
        "value": _outcome(lambda: convert(read(value_of))),
        "meta": _outcome(partial(read, meta_of)),
        "tool_calls": _outcome(lambda: [call._fields for call in read(tool_calls_of)]),
    }
    defaults = _defaults(fields["text"])
    return fields | {name: outcome for name, outcome in rest.items() if outcome != defaults[name]}


def _defaults(text: Json) -> Json:
    return {"value": text, "meta": {"value": None}, "tool_calls": {"value": []}}


def _outcome(read: Callable[[], Any], convert: Convert = _unchanged) -> Json:
    try:
        value = read()
    except Exception as error:
        return {"error": _error_fields(error)}
    return {"value": convert(value)}


def _convert_named(convert: Convert, subject: str, value: Any) -> Any:
    try:
        return convert(value)
    except TypeError as error:
        raise TypeError(f"{subject} cannot be saved: {error}") from None


def _error_fields(error: BaseException) -> Json:
    """An error is kept as the nearest of its classes that is ours or Python's own."""
    kind = next(kind for kind in type(error).__mro__ if _error_class(kind.__name__) is kind)
    text = str(error) if kind is type(error) else f"{type(error).__name__}: {error}"
    if type(error) is KeyError and len(error.args) == 1:
        text = str(error.args[0])  # Its str() is a repr, which would gain quotes at each save.
    return {"type": kind.__name__, "message": text}


def _error_class(name: str) -> type[BaseException] | None:
    """The class of that name, if it can be made from a message alone."""
    kind = vars(errors).get(name) or vars(builtins).get(name)
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        return None
    return None if issubclass(kind, UnicodeError | BaseExceptionGroup) else kind


# Restoring


class EndedRun(Run):
    """The run of a saved state. It has its outcome, and no backend."""

    def __init__(self, name: str, text: Any, returned: Any, error: BaseException | None) -> None:
        self.name = name
        self.text = text  # or a `Raised`
        self.calls = []
        self.template = None
        self.failure = error
        self.news = self.ended = Signal()
        self.ended.set()
        self.body = Work()
        self.body.result = returned
        self.body.error = returned.error if isinstance(returned, Raised) else None
        self.body.done.set()

    def lasting_options(self) -> Json:
        return {}

    def cancel(self, cause: BaseException) -> None:
        pass


class SavedState(State):
    """A state that was opened. It has its text as the template wrote it, but no calls."""

    _run: EndedRun

    def text(self) -> Any:
        return stored(self._run.text)

    def messages(self) -> Any:
        self._check_whole()
        return super().messages()

    def html(self) -> str:
        return text_page(self._run.name, self.text())

    def _pieces(self, name: str | None) -> Pieces:
        if name is None:
            yield Piece(self.text(), meta={})
        else:
            yield from super()._pieces(name)

    def _read_history(self, reader: Any) -> Any:
        return reader(self._contents.history, None)

    def _check_whole(self) -> None:
        self.text()


def restore(document: Any, convert: Convert = _unchanged) -> State:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'This is not a saved state: its "format" is not "{FORMAT}"')
    if document.get("version") not in (VERSION, VERSION_WITH_IMAGES):
        raise ValueError(
            f"This state has the format version {document.get('version')!r}, "
            f"and this release reads up to version {VERSION_WITH_IMAGES}. Upgrade radixlm."
        )
    try:
        return _restore(document, convert)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"This saved state is damaged: {error!r}") from error


def _restore(document: Json, convert: Convert) -> State:
    contents = Contents(call_count=document["calls"], fork_count=document["forks"])
    if conversation := document["conversation"].get("value"):
        contents.history = EMPTY.extended(_items(conversation))
        if conversation["last_is_open"]:
            contents.open_role = conversation["messages"][-1]["role"]
    for name, fields in document["variables"].items():
        contents.set(name, _restored_variable(fields, convert))

    text = _restored(document["text"])
    returned = _restored(document["returned"], convert)
    error = _error(document["error"]) if document["error"] else None
    return SavedState(EndedRun(document["program"], text, returned, error), contents, Place.OUTSIDE)


def _items(conversation: Json) -> list[Item]:
    outside_roles = dict(conversation["outside_roles"])
    saved_pictures = [picture_of(base64.b64decode(file)) for file in conversation.get("images", ())]
    pictures = {str(picture): picture for picture in saved_pictures}
    items: list[Any] = []
    if conversation["tools"]:
        items.append(Offer(tuple(conversation["tools"])))
    items += cut_at_pictures(outside_roles.get(0, ""), pictures)
    for count, saved in enumerate(conversation["messages"], start=1):
        fields = dict(saved)
        content = Concatenation(tuple(cut_at_pictures(fields.pop("content"), pictures)))
        items += terms_of(message(fields.pop("role"), content, fields))
        items += cut_at_pictures(outside_roles.get(count, ""), pictures)
    if conversation["last_is_open"]:
        del items[-2:]  # the role's end, and the empty text after it
    return items


def _restored_variable(fields: Any, convert: Convert) -> Variable:
    if isinstance(fields, list):
        return [_restored_variable(each, convert) for each in fields]
    if "set" in fields:
        value = _restored({"value": fields["set"]}, convert)
        return Stored(value, value, None, []) if isinstance(value, Raised) else Plain(value)
    fields = _defaults(fields["text"]) | fields
    return Stored(
        text=_restored(fields["text"]),
        value=_restored(fields["value"], convert),
        meta=_restored(fields["meta"]),
        tool_calls=_restored(fields["tool_calls"]),
    )


def _restored(outcome: Json, convert: Convert = _unchanged) -> Any:
    """A read's value, or a `Raised`. A class that is missing fails only the reads that need it."""
    if "error" in outcome:
        return Raised(_error(outcome["error"]))
    value = outcome["value"]
    try:
        return convert(value)
    except LookupError as error:
        return Raised(error)


def _error(fields: Json) -> BaseException:
    kind = _error_class(fields["type"]) or RuntimeError
    return kind(fields["message"])
