"""The routes that load and unload adapters, with the fields of vLLM and SGLang."""

from ..common.errors import RequestError
from .body import Body
from .errors import ApiError
from .service import Json, Service
from .weights_folder import WeightsFolder


class LoadBody(Body, kw_only=True):
    """A request to serve the adapter in a folder, under a name."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False  # whether it may replace one of that name

    INERT = ("pinned",)  # Every adapter is.


class UnloadBody(Body, kw_only=True):
    lora_name: str

    INERT = ("lora_int_id",)


def load_lora(folder: WeightsFolder, service: Service, fields: Json) -> Json:
    body = service.read(fields, LoadBody)
    if body.lora_name in service.base_names:
        raise RequestError("lora_name is the base model's name", "lora_name")
    path = folder.find(body.lora_path, "lora_path")
    service.frontend.adapters.load(body.lora_name, str(path), replace=body.load_inplace)
    return _success(service)


def unload_lora(folder: WeightsFolder, service: Service, fields: Json) -> Json:
    body = service.read(fields, UnloadBody)
    adapters = service.frontend.adapters
    if body.lora_name not in adapters:
        message = f"There is no adapter {body.lora_name!r:.200}"
        raise ApiError(404, message, param="lora_name", code="model_not_found")
    adapters.unload(body.lora_name)
    return _success(service)


def _success(service: Service) -> Json:
    """SGLang's reply. vLLM's clients read only the status."""
    loaded = {name: adapter.source for name, adapter in service.frontend.adapters.named.items()}
    return {"success": True, "error_message": "", "loaded_adapters": loaded}
