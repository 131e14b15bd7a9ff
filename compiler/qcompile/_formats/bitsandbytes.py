"""bitsandbytes. A 4-bit matrix is flattened before it is cut into blocks, so a block can run on into the next row."""

import json
import math

import numpy as np

from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _bits, _parts, _settings, unsupported
from qcompile._json import MAX_SIZE, Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding, widen

SUPPORTED = "bitsandbytes NF4, FP4 and int8"
METHODS = ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit")
STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
MAX_STATE_BYTES = 1 << 16


def check(settings: Settings) -> list[str]:
    is_int8 = settings.flag("load_in_8bit") or settings.text("quant_method").lower().endswith("8bit")
    return _settings.activations_note({"int8"} if is_int8 else set())


def read(module: Module) -> Matrix | None:
    if "SCB" in module.tensors:
        return _int8(module)
    if not module.tensors.keys() & {*STATES, "weight.absmax", "weight.quant_map"}:
        return None
    state = _state(module.take(next((part for part in STATES if part in module.tensors), STATES[0])))
    shape, block = state.items("shape", int), state.integer("blocksize")
    if len(shape) != 2 or not all(0 < side <= MAX_SIZE for side in shape):
        raise state.invalid("shape", "the two sides of a matrix")
    rows, columns = shape
    codes = _codes(module, rows, columns)
    maxima = _maxima(module, state, -(-rows * columns // block))
    group = math.gcd(block, columns)  # the longest run that lies in one block, whichever row it is in

    def read_scales(start: int, stop: int) -> Array:
        first = start * columns // block
        stored = maxima(first, -(-stop * columns // block))
        if group < block:
            stored = stored[np.arange(start * columns, stop * columns, group) // block - first]
        return stored.reshape(stop - start, columns // group)

    if group % 16 == 0:
        return _parts.assemble(module, codes, _parts.Scales("f32", group, read_scales))
    # No kernel has groups this short, so the weights themselves are stored.
    dense, levels = Encoding.dense("f32"), np.array(codes.table, np.float32)

    def read_weights(start: int, stop: int) -> Block:
        return Block(dense, levels[codes.read(start, stop)] * read_scales(start, stop).repeat(group, axis=1))

    return Matrix(module.name, rows, columns, dense, read_weights)


def _state(tensor: Tensor) -> Settings:
    try:
        state = json.loads(_bytes(tensor, 0, tensor.size).tobytes()) if tensor.size <= MAX_STATE_BYTES else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise CompileError(f"{tensor} does not hold a JSON object. Download the model again.")
    return Settings(state, str(tensor))


def _bytes(tensor: Tensor, start: int, stop: int) -> Array:
    """Whatever type the tensor claims: bnb_4bit_quant_storage can disguise codes as floats."""
    return tensor.file.read(tensor.start + start, stop - start)


def _codes(module: Module, rows: int, columns: int) -> _parts.Codes:
    packed, table = module.take("weight"), module.take("weight.quant_map")
    if packed.size != (size := -(-rows * columns // 2)):
        packed.expect(("U8",), (size, 1))
    levels = _parts.floats(table, 16, "values")
    if np.abs(levels).max() > 1:
        raise CompileError(f"{table} has values outside -1 to 1. Download the model again.")

    def read(start: int, stop: int) -> Array:
        first, last = start * columns, stop * columns
        fields = _bits.unpack_high_first(_bytes(packed, first // 2, -(-last // 2)))
        return fields[first % 2 : first % 2 + last - first].reshape(stop - start, columns)

    return _parts.Codes(packed, "table", 4, rows, columns, read, tuple(levels.tolist()))


def _maxima(module: Module, state: Settings, blocks: int) -> _parts.Rows:
    """Each block's scale, in float32. Double quantization stores these as 8-bit codes, in blocks of their own."""
    stored = module.take("weight.absmax")
    if "nested_blocksize" not in state:
        stored.expect(tuple(FLOATS), (blocks,))
        dtype = FLOATS[stored.dtype]

        def plain(start: int, stop: int) -> Array:
            scales = stored.rows(start, stop).view(STORAGE[dtype]).ravel()
            stored.require_finite(scales, dtype, "scales")
            return widen(scales, dtype)

        return plain
    stored.expect(("U8",), (blocks,))
    nested, offset = state.integer("nested_blocksize"), np.float32(state.number("nested_offset", least=-1e30))
    levels = _parts.floats(module.take("weight.nested_quant_map"), 256, "values")
    factors = _parts.floats(module.take("weight.nested_absmax"), -(-blocks // nested))

    def read(start: int, stop: int) -> Array:
        scales: Array = levels[_bytes(stored, start, stop)] * factors[np.arange(start, stop) // nested] + offset
        return scales

    return read


def _int8(module: Module) -> Matrix:
    """LLM.int8. SCB holds each row's largest magnitude."""
    weight, maxima = module.take("weight"), module.take("SCB")
    if "weight_format" in module.tensors:
        layout = module.take("weight_format")
        if layout.size > 8 or _bytes(layout, 0, layout.size).any():
            raise unsupported(f"{layout} names a tiled layout, which")
    weight.expect(("I8",), weight.shape)
    codes = _parts.byte_codes(weight)
    maxima.expect(tuple(FLOATS), (codes.rows,))
    return _parts.assemble(module, codes, _parts.any_scales(maxima, codes), factor=lambda: 1 / 127)
