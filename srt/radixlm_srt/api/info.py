"""The routes that describe the model and the server."""

import msgspec

from ..common.version import package_version
from .service import Json, Service


def model_card(service: Service, created: int) -> Json:
    """The model's entry in /v1/models."""
    return {
        "id": service.model_name,
        "object": "model",
        "created": created,
        "owned_by": "radixlm",
        "root": service.frontend.config.model,
        "max_model_len": service.frontend.limits.context_length,
    }


def adapter_cards(service: Service, created: int) -> dict[str, Json]:
    """Each adapter's entry in /v1/models, by its name."""
    base = model_card(service, created)
    return {
        name: base | {"id": name, "root": adapter.source, "parent": service.model_name}
        for name, adapter in service.frontend.adapters.named.items()
    }


def model_info(service: Service) -> Json:
    config = service.frontend.config
    return {
        "model_path": config.model,
        "tokenizer_path": config.tokenizer or config.model,
        "served_model_name": service.model_name,
        "model_type": service.frontend.model.family,
        "is_generation": True,
        "weight_version": service.frontend.core.weights.version,
    }


def server_info(service: Service) -> Json:
    core = service.frontend.core
    ready = core.ready
    return model_info(service) | {
        "version": package_version(),
        "device": ready.device,
        "dtype": ready.dtype,
        "kernels": ready.kernels,
        "context_length": ready.limits.context_length,
        "max_total_num_tokens": ready.limits.kv_tokens,
        "max_running_requests": ready.limits.max_running,
        "stats": msgspec.structs.asdict(core.stats),
    }
