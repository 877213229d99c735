"""Reads a checkpoint's quantization_config, and refuses the formats that would be misread."""

from typing import Any, Literal, NoReturn

import msgspec

from ..common.errors import StartupError
from .config import Config

UNIT_BITS = 128  # Kernels read a row in units of this size, and no group may straddle two.
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


class Quantization(msgspec.Struct, frozen=True):
    """How a checkpoint stores its layers' matrices."""

    method: Literal["gptq", "awq", "fp8", "compressed-tensors", "mxfp4"]
    bits: int
    floating: bool = False
    group: int | None = None  # the columns that share a scale; None for a whole row
    block_rows: int = 1  # and the rows that do, where a matrix has more than one scale
    zero_offset: int = 0  # GPTQ's first layout stores each zero point less one

    @property
    def only_experts(self) -> bool:
        return self.method == "mxfp4"

    @property
    def bytes_per_weight(self) -> float:
        """With its share of its group's scale and zero point."""
        if not self.group:
            return self.bits / 8
        if self.method == "mxfp4":
            return self.bits / 8 + 1 / self.group
        group_bytes = 4 if self.floating else 3  # a float32 scale, or a 16-bit one and a zero point
        return self.bits / 8 + group_bytes / self.group


def read_quantization(given: Config) -> Quantization:
    method = str(given["quant_method"]).lower()
    if method not in READERS:
        raise StartupError(
            f"The model is quantised with {method}, which radixlm does not support. "
            f"It reads {', '.join(READERS)}."
        )
    fields = READERS[method](given)
    _check_bits(method, fields["bits"], floating=fields.get("floating", False))
    if fields["group"] == -1:
        fields["group"] = None
    group = fields["group"]
    if group is not None and (group <= 0 or group % (UNIT_BITS // fields["bits"])):
        _refuse(method, f"groups of {group}")
    return msgspec.convert({"method": method, **fields}, Quantization)


def _check_bits(method: str, bits: int, floating: bool) -> None:
    if floating and bits != 8 and method != "mxfp4":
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
    return {"bits": 8, "floating": True, "group": columns, "block_rows": rows}


def _compressed_tensors(given: Config) -> dict[str, Any]:
    method = "compressed-tensors"
    if given.get("format") not in COMPRESSED_FORMATS:
        _refuse(method, f"the format {given.get('format')}")
    sparsity = given.get("sparsity_config") or {}
    if given.get("transform_config") or sparsity.get("format", "dense") != "dense":
        _refuse(method, "transforms or a sparse layout")
    groups = given["config_groups"].values()
    schemes = [_compressed_scheme(group["weights"]) for group in groups if group.get("weights")]
    if not schemes:
        _refuse(method, "no scheme for its weights")
    if any(scheme != schemes[0] for scheme in schemes):
        _refuse(method, "several schemes for its weights")
    return schemes[0]


def _compressed_scheme(weights: Config) -> dict[str, Any]:
    rows = 1
    match weights.get("strategy"):
        case "tensor" | "channel":
            columns = None
        case "group":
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


def _mxfp4(given: Config) -> dict[str, Any]:
    return {"bits": 4, "floating": True, "group": 32}


READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}
