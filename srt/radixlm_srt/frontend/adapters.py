"""An engine's adapters by name, as the caller's process knows them."""

import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..checkpoint.hub import find_folder
from ..checkpoint.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..common.config import ADAPTER_NAME, EngineConfig
from ..common.errors import RequestError, StartupError
from ..models.adapters.read import blaming_adapter, read_adapter
from ..models.adapters.spec import AdapterRoom, AdapterSpec, plan_room
from ..models.read import check_takes_adapters
from ..models.specs.model import ModelSpec
from .core_client import CoreClient

OWN_ADAPTER = ""  # the name of one that was given as the model. No request can spell it.
MOST_LISTED = 8  # names in an error


class FirstAdapters(NamedTuple):
    """What an engine starts with."""

    by_name: dict[str, AdapterSpec]
    room: AdapterRoom | None


def read_first_adapters(
    config: EngineConfig, model: ModelSpec, own_folder: Path | None
) -> FirstAdapters:
    """``own_folder`` holds the adapter that was given as the model, if one was."""
    sources = dict(config.lora or {})
    if own_folder:
        sources[OWN_ADAPTER] = config.model
    if sources or config.max_loras:
        check_takes_adapters(model)
    elif config.max_lora_rank:
        raise StartupError("max_lora_rank needs lora or max_loras")

    by_name = {}
    for name, source in sources.items():
        with blaming_adapter(name or config.model):
            if name == OWN_ADAPTER and own_folder:
                by_name[name] = read_adapter(source, own_folder, model)
            else:
                by_name[name] = _find_adapter(source, model, config.quiet)
    room = plan_room(config, model, by_name.values())
    for name, adapter in by_name.items():
        assert room is not None
        with blaming_adapter(name or config.model):
            room.check(adapter)
    return FirstAdapters(by_name, room)


class Adapters:
    """Any thread may read the names while another loads: their mapping is replaced, not edited."""

    def __init__(
        self, first: FirstAdapters, model: ModelSpec, core: CoreClient, quiet: bool
    ) -> None:
        self._by_name = first.by_name
        self._room = first.room
        self._model = model
        self._core = core
        self._quiet = quiet
        self._lock = threading.Lock()

    @property
    def named(self) -> Mapping[str, AdapterSpec]:
        """Those that a request may ask for."""
        return {name: each for name, each in self._by_name.items() if name != OWN_ADAPTER}

    def __contains__(self, name: str) -> bool:
        return name != OWN_ADAPTER and name in self._by_name

    def choose(self, name: str | None) -> str | None:
        """The core's name for the adapter that a request with this `lora` gets."""
        if name is None:
            return OWN_ADAPTER if OWN_ADAPTER in self._by_name else None
        self._check_loaded(name)
        return name

    def digest(self, name: str | None) -> str | None:
        """What tells that adapter's content from any other's."""
        adapter = self._by_name.get(OWN_ADAPTER) if name is None else self._check_loaded(name)
        return adapter.digest if adapter else None

    def load(self, name: str, source: str, replace: bool = True) -> None:
        """Load a folder or a Hub repository under a name. A refusal changes nothing."""
        try:
            ADAPTER_NAME(name, "An adapter's name")
            with blaming_adapter(name):
                if self._room is None:
                    raise StartupError("The engine has no room for any. Start it with max_loras.")
                adapter = _find_adapter(source, self._model, self._quiet)
                self._room.check(adapter)
        except StartupError as error:
            raise RequestError(str(error)) from None
        with self._lock:
            if name in self and not replace:
                message = f"The adapter {name!r} is loaded already. To replace it, set load_inplace"
                raise RequestError(message)
            argument = msgspec.json.encode((name, adapter)).decode()
            self._core.call("load_lora", argument, partial(self._record, name, adapter))

    def unload(self, name: str) -> None:
        with self._lock:
            self._check_loaded(name)
            self._core.call("unload_lora", name, partial(self._record, name, None))

    def _record(self, name: str, adapter: AdapterSpec | None, succeeded: bool) -> None:
        """Follow the core as it answers, even if Ctrl-C has ended the wait for that."""
        if not succeeded:
            return
        by_name = {other: each for other, each in self._by_name.items() if other != name}
        if adapter:
            by_name[name] = adapter
        self._by_name = by_name
        self._core.restart_with(adapters=by_name)

    def _check_loaded(self, name: str) -> AdapterSpec:
        adapter = self._by_name.get(name)
        if adapter is None or name == OWN_ADAPTER:
            names = ", ".join(map(repr, list(self.named)[:MOST_LISTED]))
            known = f"Those loaded include {names}." if names else "None is loaded."
            raise RequestError(f"There is no adapter {name!r:.200}. {known}", "lora")
        return adapter


def _find_adapter(source: str, model: ModelSpec, quiet: bool) -> AdapterSpec:
    folder = find_folder(source, quiet, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return read_adapter(source, folder, model)
