"""One quantized layer in each format, with its weights as the format's own tools decode them."""

import importlib.util
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

Json = dict[str, Any]
ROWS, COLUMNS = 32, 64
DTYPES = {torch.int32: "I32", torch.int64: "I64", torch.int8: "I8", torch.float16: "F16", torch.float32: "F32"}
DTYPES |= {torch.float8_e4m3fn: "F8_E4M3", torch.bfloat16: "BF16"}


def source_file(package: str, path: str) -> ModuleType:
    """Importing these packages whole would need a GPU's libraries."""
    spec = importlib.util.spec_from_file_location(Path(path).stem, str(distribution(package).locate_file(path)))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def case(config: Json, tensors: dict[str, torch.Tensor], weights: torch.Tensor, kept_as: str) -> Json:
    stored = {
        name: [DTYPES[t.dtype], list(t.shape), t.contiguous().flatten().view(torch.uint8).numpy().tobytes().hex()]
        for name, t in tensors.items()
    }
    every_thirteenth = [float(f"{weight:.6g}") for weight in weights.float().flatten()[::13].tolist()]
    return {"config": config, "tensors": stored, "type": kept_as, "weights": every_thirteenth}


def scales(*shape: int) -> torch.Tensor:
    return (0.01 + 0.02 * torch.rand(*shape)).half()


def gptq(bits: int, symmetric: bool, reordered: bool, kept_as: str) -> Json:
    layer = source_file("auto-gptq", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(
        bits, 32, COLUMNS, ROWS, True
    )
    groups = (torch.randperm(COLUMNS) if reordered else torch.arange(COLUMNS)).int() // 32
    zeros = torch.full((ROWS, 2), 1 << (bits - 1)) if symmetric else torch.randint(1, 1 << bits, (ROWS, 2))
    steps, plain = scales(ROWS, 2).float(), torch.nn.Linear(COLUMNS, ROWS, bias=False)
    plain.weight.data = (torch.randint(1 << bits, (ROWS, COLUMNS)) - zeros[:, groups]) * steps[:, groups]
    layer.pack(plain, steps, zeros.float(), groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": symmetric, "desc_act": reordered}
    return case(config, layer.state_dict(), plain.weight.data, kept_as)


def awq() -> Json:
    codes, zeros = (torch.randint(-(1 << 31), 1 << 31, (rows, ROWS // 8), dtype=torch.int32) for rows in [COLUMNS, 2])
    steps = scales(2, ROWS)
    weights = source_file("autoawq", "awq/utils/packing_utils.py").dequantize_gemm(codes, zeros, steps.float(), 4, 32)
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
    return case(config, {"qweight": codes, "qzeros": zeros, "scales": steps}, weights.T, "Q5_0")


def fp8() -> Json:
    codes, steps = (torch.randn(ROWS, COLUMNS) ** 3).to(torch.float8_e4m3fn), scales(2, 4).float()
    tensors = {"weight": codes, "weight_scale_inv": steps}
    [weights] = Fp8Dequantize(None).convert(tensors).values()
    return case({"quant_method": "fp8", "weight_block_size": [16, 16]}, tensors, weights, "F16")


def compressed(form: str, kept_as: str, scale_shape: tuple[int, ...], **options: Any) -> Json:
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    state = {"weight": 0.1 * torch.randn(ROWS, COLUMNS), "weight_scale": scales(*scale_shape).float()}
    if options.get("symmetric") is False:
        state["weight_zero_point"] = torch.randint(-8, 8, scale_shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": options}}}
    return case(config, stored, compressor.decompress(dict(stored), scheme)["weight"], kept_as)


def cases() -> dict[str, Json]:
    torch.manual_seed(1)
    groups: Json = {"num_bits": 4, "strategy": "group", "group_size": 32}
    return {
        "gptq 4": gptq(4, True, False, "Q4_0"),
        "gptq 3, asymmetric": gptq(3, False, False, "Q4_0"),
        "gptq 4, reordered": gptq(4, False, True, "F16"),
        "gptq 8": gptq(8, True, False, "Q8_0"),
        "awq": awq(),
        "fp8": fp8(),
        "packed 4": compressed("pack-quantized", "Q4_0", (ROWS, 2), **groups),
        "packed 4, asymmetric": compressed("pack-quantized", "Q5_0", (ROWS, 2), **groups, symmetric=False),
        "int 8 by channel": compressed("int-quantized", "Q8_0", (ROWS, 1), num_bits=8, strategy="channel"),
        "float 8 by tensor": compressed("float-quantized", "F16", (1,), num_bits=8, type="float", strategy="tensor"),
    }
