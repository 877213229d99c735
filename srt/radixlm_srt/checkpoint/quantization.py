"""Reads a checkpoint's quantization_config, and refuses the formats that would be misread."""

from typing import Any, Literal, NoReturn

import msgspec

from ..common.errors import StartupError
from .config import Config

UNIT_BITS = 128  # Kernels read a row in units of this size, and no group may straddle two.
NVFP4_GROUP = 16  # the one exception: half a unit
FLOAT4_GROUPS = {"nvfp4-pack-quantized": NVFP4_GROUP, "mxfp4-pack-quantized": 32}
COMPRESSED_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    *FLOAT4_GROUPS,
)


class Quantization(msgspec.Struct, frozen=True):
    """How a checkpoint stores its layers' matrices."""

    method: Literal["gptq", "awq", "fp8", "compressed-tensors", "modelopt", "mxfp4"]
    bits: int
    floating: bool = False
    group: int | None = None  # the columns that share a scale; None for a whole row
    block_rows: int = 1  # and the rows that do, where a matrix has more than one scale
    zero_offset: int = 0  # GPTQ's first layout stores each zero point less one
    # How inputs are rounded to FP8, where that is asked for.
    fixed_input_scales: bool = False  # whether each matrix has one stored
    input_group: int | None = None  # if not, the inputs that share a scale; None for a token's
    kv_scales_suit_fp8: bool = True  # Scales that were found for another type have another range.

    @property
    def is_fp8(self) -> bool:
        return self.floating and self.bits == 8

    @property
    def is_fp4(self) -> bool:
        return self.floating and self.bits == 4

    @property
    def only_experts(self) -> bool:
        return self.method == "mxfp4"

    @property
    def bytes_per_weight(self) -> float:
        """With its share of its group's scale and zero point."""
        if not self.group:
            return self.bits / 8
        if self.method == "mxfp4" or (self.is_fp4 and self.group == NVFP4_GROUP):
            return self.bits / 8 + 1 / self.group
        if self.is_fp4:
            return self.bits / 8 + 2 / self.group  # Its scales are widened to bfloat16.
        group_bytes = 4 if self.floating else 3  # a float32 scale, or a 16-bit one and a zero point
        return self.bits / 8 + group_bytes / self.group

    @property
    def padding_per_weight(self) -> float:
        """The bytes that a GPU adds, where a group's scale and zero point fill a word of four."""
        return 1 / self.group if self.group and not self.floating else 0


def read_quantization(given: Config) -> Quantization | None:
    """None if the weights are in 16 bits, and the checkpoint has at most scales for FP8 KV."""
    method = str(given["quant_method"]).lower()
    if method not in READERS:
        raise StartupError(
            f"The model is quantised with {method}, which radixlm does not support. "
            f"It reads {', '.join(READERS)}."
        )
    fields = READERS[method](given)
    if not fields:
        return None
    floating = fields.get("floating", False)
    _check_bits(method, fields["bits"], floating)
    if fields["group"] == -1:
        fields["group"] = None
    group = fields["group"]
    is_nvfp4 = floating and fields["bits"] == 4 and group == NVFP4_GROUP
    unit = NVFP4_GROUP if is_nvfp4 else UNIT_BITS // fields["bits"]
    if group is not None and (group <= 0 or group % unit):
        _refuse(method, f"groups of {group}")
    return msgspec.convert({"method": method, **fields}, Quantization)


def _check_bits(method: str, bits: int, floating: bool) -> None:
    if floating and bits not in (4, 8):
        _refuse(method, f"{bits}-bit floats")
    supported = (4,) if method == "awq" else (4, 8)
    if bits not in supported:
        _refuse(method, f"{bits}-bit integers")


def _refuse(method: str, what: str) -> NoReturn:
    raise StartupError(
        f"The model is quantised by {method} with {what}, which radixlm does not support."
    )


def _gptq(given: Config) -> dict[str, Any]:
    layout = str(given.get("checkpoint_format") or given.get("format") or "gptq").lower()
    if given.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        _refuse("gptq", f"the layout {layout}")
    # A module that "-:" leaves in 16 bits is known by its tensors, but its own settings are not.
    dynamic = given.get("dynamic") or {}
    if any(own and not modules.startswith("-:") for modules, own in dynamic.items()):
        _refuse("gptq", "the setting dynamic")
    for name in ("adapter", "rotation"):  # These change what a module computes.
        if given.get(name):
            _refuse("gptq", f"the setting {name}")
    if given.get("pack_dtype", "int32") != "int32":
        _refuse("gptq", f"words of {given['pack_dtype']}")
    return {
        "bits": given["bits"],
        "group": given.get("group_size", -1),
        "zero_offset": 1 if layout == "gptq" else 0,
    }


def _awq(given: Config) -> dict[str, Any]:
    layout = str(given.get("version") or given.get("format") or "gemm").lower()
    if layout != "gemm":
        _refuse("awq", f"the layout {layout}")
    if str(given.get("backend")).lower() == "llm-awq":
        _refuse("awq", "the layout llm-awq")
    if given.get("zero_point") is False:
        _refuse("awq", "no zero points")
    return {
        "bits": given.get("w_bit") or given["bits"],
        "group": given.get("group_size", given.get("q_group_size")),
    }


def _fp8(given: Config) -> dict[str, Any]:
    if given.get("fmt", "e4m3") != "e4m3":
        _refuse("fp8", f"the format {given['fmt']}")
    rows, columns = given.get("weight_block_size") or (1, None)
    return {
        "bits": 8,
        "floating": True,
        "group": columns,
        "block_rows": rows,
        "fixed_input_scales": given.get("activation_scheme") == "static",
        "input_group": columns,
    }


def _compressed_tensors(given: Config) -> dict[str, Any]:
    method = "compressed-tensors"
    sparsity = given.get("sparsity_config") or {}
    if given.get("transform_config") or sparsity.get("format", "dense") != "dense":
        _refuse(method, "transforms or a sparse layout")
    kv = given.get("kv_cache_scheme")
    if kv and _is_fp8(kv) and not given.get("config_groups"):
        return {}
    layout = given.get("format")
    if layout not in COMPRESSED_FORMATS:
        _refuse(method, f"the format {layout}")

    groups = [group for group in given["config_groups"].values() if group.get("weights")]
    schemes = [_compressed_scheme(group["weights"]) for group in groups]
    if not schemes:
        _refuse(method, "no scheme for its weights")
    if any(scheme != schemes[0] for scheme in schemes):
        _refuse(method, "several schemes for its weights")
    scheme = schemes[0]
    is_fp4 = scheme["floating"] and scheme["bits"] == 4
    if is_fp4 != (layout in FLOAT4_GROUPS):
        _refuse(method, f"the format {layout} for other weights than its own")
    if is_fp4 and scheme["group"] != FLOAT4_GROUPS[layout]:
        _refuse(method, f"groups of {scheme['group']} in the format {layout}")
    inputs = [_compressed_inputs(group.get("input_activations")) for group in groups]
    shared_inputs = inputs[0] if all(each == inputs[0] for each in inputs) else {}
    return scheme | shared_inputs | {"kv_scales_suit_fp8": not kv or _is_fp8(kv)}


def _is_fp8(settings: Config) -> bool:
    return bool(settings.get("type") == "float" and settings.get("num_bits") == 8)


def _compressed_inputs(inputs: Config | None) -> dict[str, Any]:
    """Any other kind is rounded by token. A scale for a whole step would tie requests together."""
    if not inputs or not _is_fp8(inputs):
        return {}
    if inputs.get("dynamic"):
        return {"input_group": inputs.get("group_size")}
    return {"fixed_input_scales": inputs.get("strategy") == "tensor"}


def _compressed_scheme(weights: Config) -> dict[str, Any]:
    rows = 1
    match weights.get("strategy"):
        case "tensor" | "channel":
            columns = None
        case "group" | "tensor_group":
            columns = weights.get("group_size")
        case "block":
            rows, columns = weights["block_structure"]
        case strategy:
            _refuse("compressed-tensors", f"scales by {strategy}")
    return {
        "bits": weights["num_bits"],
        "floating": weights["type"] == "float",
        "group": columns,
        "block_rows": rows,
    }


def _modelopt(given: Config) -> dict[str, Any]:
    own = given.get("quantization") or given  # Its own file has the settings one level down.
    kv = own.get("kv_cache_scheme") or own.get("kv_cache_quant_algo")
    kv_is_fp8 = _is_fp8(kv) if isinstance(kv, dict) else kv in (None, "FP8")
    common = {"floating": True, "kv_scales_suit_fp8": kv_is_fp8}
    match own.get("quant_algo"):
        case "FP8":
            return common | {"bits": 8, "group": None, "fixed_input_scales": True}
        case "NVFP4":
            return common | {"bits": 4, "group": NVFP4_GROUP}
        case None if kv_is_fp8:
            return {}
        case algorithm:
            _refuse("modelopt", f"the algorithm {algorithm}")


def _mxfp4(given: Config) -> dict[str, Any]:
    return {"bits": 4, "floating": True, "group": 32}


READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
