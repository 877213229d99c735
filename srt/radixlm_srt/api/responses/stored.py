"""What a request can do with stored responses: fetch one, delete one, or go on from one."""

from collections.abc import Iterable

import msgspec

from ...common.errors import RequestError
from ..body import MAX_BODY_BYTES
from ..errors import ApiError
from ..service import Json
from .bodies import Item, Message, Reference, ResponseBody
from .store import ResponseStore, item_place

WHY_GONE = (
    "It was deleted, was made with store set to false, made room for newer ones, "
    "or dates from before the server's start."
)

_decode_item = msgspec.json.Decoder(Item).decode


def get_response(store: ResponseStore, id: str) -> bytes:
    response = store.response(id)
    if response is None:
        raise _not_found(id)
    return response


def delete_response(store: ResponseStore, id: str) -> Json:
    if not store.delete(id):
        raise _not_found(id)
    return {"id": id, "object": "response", "deleted": True}


def _not_found(id: str) -> ApiError:
    return ApiError(404, f"The response {id!r:.200} was not found. {WHY_GONE}")


def all_items(store: ResponseStore, body: ResponseBody) -> list[Item]:
    """A request's conversation: the previous response's items, and then its own."""
    items: list[Item] = []
    if body.previous_response_id:
        earlier = store.conversation(body.previous_response_id)
        if earlier is None:
            raise RequestError(
                f"The previous response {body.previous_response_id!r:.200} was not found. "
                f"{WHY_GONE} Send the whole conversation as input.",
                "previous_response_id",
                "previous_response_not_found",
            )
        items += map(_decode_item, earlier)
    if isinstance(body.input, str):
        return [*items, Message("user", body.input)]

    finder = _ItemFinder(store)
    for index, item in enumerate(body.input):
        items.append(finder.find(item.id, index) if isinstance(item, Reference) else item)
    return items


def encode_items(items: Iterable[Item]) -> list[bytes]:
    return [msgspec.json.encode(item) for item in items]


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


class _ItemFinder:
    """Looks up one request's references. Together they may stand for no more than a body holds."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._outputs: dict[str, list[msgspec.Raw]] = {}  # by a response's id
        self._found_bytes = 0

    def find(self, id: str, position: int) -> Item:
        response_id, index = item_place(id) or ("", 0)
        output = self._output(response_id)
        if index >= len(output):
            message = f"The response of the item {id!r:.200} was not found. {WHY_GONE}"
            raise RequestError(message, f"input[{position}].id")
        self._found_bytes += len(output[index])
        if self._found_bytes > MAX_BODY_BYTES:
            message = f"input refers to items of more than {MAX_BODY_BYTES // 2**20} MiB"
            raise RequestError(message, "input")
        item: Item = _decode_item(output[index])
        return item

    def _output(self, id: str) -> list[msgspec.Raw]:
        if id not in self._outputs:
            response = self._store.response(id)
            found = msgspec.json.decode(response, type=_Output).output if response else []
            self._outputs[id] = found
        return self._outputs[id]


def keep(store: ResponseStore, response: Json, earlier: list[bytes]) -> None:
    """Store a response after the encoded items that it answers.

    Its output is reduced to what we read of an item, so that it matches when it is sent back.
    """
    output = msgspec.convert(response["output"], list[Item])
    store.put(response["id"], msgspec.json.encode(response), earlier + encode_items(output))
