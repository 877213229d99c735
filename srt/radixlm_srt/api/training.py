"""The routes that update the weights and put the engine to sleep, as SGLang and vLLM name them."""

from .body import Body, unless
from .service import Json, Service, wire_names
from .weights_folder import WeightsFolder


class UpdateWeightsBody(Body, kw_only=True):
    """A request to load the weights in a folder."""

    model_path: str
    weight_version: str | int | None = None

    INERT = ("flush_cache", "torch_empty_cache", "token_step")
    REFUSED = {
        "abort_all_requests": unless(False),
        "is_async": unless(False),
        "keep_pause": unless(False),
        "load_format": unless("auto", "safetensors"),
        "recapture_cuda_graph": unless(False),
    }


class SleepBody(Body, kw_only=True):
    """A request to sleep or to wake, which is always of the whole engine."""

    INERT = ("level",)  # Above 1 it allows the weights to be forgotten, which they need not be.
    REFUSED = {"mode": unless("wait"), "tags": unless([])}


def update_weights(folder: WeightsFolder, service: Service, fields: Json) -> Json:
    body = service.read(fields, UpdateWeightsBody)
    found = folder.find(body.model_path, "model_path")
    with wire_names({"weights": "model_path", "version": "weight_version"}):
        version = service.frontend.training.update_weights(found, body.weight_version)
    return {"success": True, "message": "The weights are updated.", "weight_version": version}


def sleep(folder: WeightsFolder, service: Service, fields: Json) -> Json:
    service.read(fields, SleepBody)
    service.frontend.training.sleep()
    return {"is_sleeping": True}


def wake(folder: WeightsFolder, service: Service, fields: Json) -> Json:
    service.read(fields, SleepBody)
    service.frontend.training.wake()
    return {"is_sleeping": False}
