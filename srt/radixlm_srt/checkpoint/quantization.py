"""Reads a checkpoint's quantization_config, and refuses the formats that would be misread."""

from typing import Any, Literal, NoReturn

import msgspec

from ..common.errors import StartupError

METHODS = ("gptq", "awq", "fp8", "compressed-tensors")


class Quantization(msgspec.Struct, frozen=True):
    method: Literal["gptq", "awq", "fp8", "compressed-tensors"]
    bits: int
    floating: bool = False
    group: int | None = None  # the columns that share a scale; None for a whole row
    block_rows: int = 1  # and the rows that do, where a matrix has more than one scale
    zero_offset: int = 0  # GPTQ's first layout stores each zero point less one

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + ((4 if self.floating else 3) / self.group if self.group else 0)


def read_quantization(given: dict[str, Any]) -> Quantization:
    method = str(given["quant_method"]).lower()
    if method not in METHODS:
        raise StartupError(
            f"The model is quantised with {method}, which radixlm does not support. It reads {', '.join(METHODS)}."
        )
    read = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}[method]
    fields: dict[str, Any] = {"method": method} | read(given)
    if fields["bits"] not in ((4,) if method == "awq" else (8,) if fields.get("floating") else (4, 8)):
        _refuse(method, f"{fields['bits']}-bit {'floats' if fields.get('floating') else 'integers'}")
    if (group := fields["group"]) in (-1, None):
        fields["group"] = None
    elif group <= 0 or group % (128 // fields["bits"]):
        _refuse(method, f"groups of {group}")
    return msgspec.convert(fields, Quantization)


def _refuse(method: str, what: str) -> NoReturn:
    raise StartupError(f"The model is quantised by {method} with {what}, which radixlm does not support.")


def _gptq(given: dict[str, Any]) -> dict[str, Any]:
    layout = str(given.get("checkpoint_format") or given.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or given.get("is_marlin_format"):
        _refuse("gptq", f"the layout {'marlin' if given.get('is_marlin_format') else layout}")
    # The first changes some modules' settings; the others, what a module computes.
    for name in ("dynamic", "adapter", "rotation"):
        if given.get(name):
            _refuse("gptq", f"the setting {name}")
    if given.get("pack_dtype", "int32") != "int32":
        _refuse("gptq", f"words of {given['pack_dtype']}")
    return {"bits": given["bits"], "group": given.get("group_size", -1), "zero_offset": int(layout == "gptq")}


def _awq(given: dict[str, Any]) -> dict[str, Any]:
    if (layout := str(given.get("version") or given.get("format") or "gemm").lower()) != "gemm":
        _refuse("awq", f"the layout {layout}")
    if (backend := str(given.get("backend") or "").lower()) == "llm-awq" or given.get("zero_point") is False:
        _refuse("awq", f"the layout {backend}" if backend == "llm-awq" else "no zero points")
    return {"bits": given.get("w_bit") or given["bits"], "group": given.get("group_size", given.get("q_group_size"))}


def _fp8(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("fmt", "e4m3") != "e4m3":
        _refuse("fp8", f"the format {given['fmt']}")
    rows, columns = given.get("weight_block_size") or (1, None)
    return {"bits": 8, "floating": True, "group": columns, "block_rows": rows}


def _compressed_tensors(given: dict[str, Any]) -> dict[str, Any]:
    method = "compressed-tensors"
    if given.get("format") not in ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"):
        _refuse(method, f"the format {given.get('format')}")
    if given.get("transform_config") or (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse(method, "transforms or a sparse layout")
    schemes = []
    for weights in filter(None, (group.get("weights") for group in given["config_groups"].values())):
        if (strategy := weights.get("strategy")) not in ("tensor", "channel", "group", "block"):
            _refuse(method, f"scales by {strategy}")
        rows, columns = weights["block_structure"] if strategy == "block" else (1, weights.get("group_size"))
        fields = {"bits": weights["num_bits"], "floating": weights["type"] == "float", "block_rows": rows}
        schemes.append(fields | {"group": columns if strategy in ("group", "block") else None})
    if not schemes or any(scheme != schemes[0] for scheme in schemes):
        _refuse(method, "several schemes for its weights" if schemes else "no scheme for its weights")
    return schemes[0]
