"""Random blocks of every GGUF type, and their values: from gguf-py, or from the definition where it has none."""

import gguf
import numpy as np
import torch

# Id, weights and bytes in a block. gguf-py may be too old to know these.
NEWER = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1), "Q8_K": (15, 256, 292)}
# Where each type keeps its float16 scales.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "Q1_0", "Q2_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}
KINDS = [*HALVES, "IQ1_M", "MXFP4", "NVFP4", "F8_E4M3", "Q8_K"]


def sizes(kind):
    if kind in NEWER:
        return NEWER[kind]
    member = gguf.GGMLQuantizationType[kind]
    return member.value, *gguf.GGML_QUANT_SIZES[member]


def random_blocks(rng, kind, rows, count):
    """As [rows, count, bytes]. Every bit is random, except that no number is NaN or infinite."""
    blocks = rng.integers(0, 256, (rows, count, sizes(kind)[2]), np.uint8)
    for start in HALVES.get(kind, ()):
        top = blocks[..., start + 1]
        top[top & 0x7C == 0x7C] &= 0x83  # becomes subnormal
    if kind == "IQ1_M":
        blocks[..., 55] &= 0xBF
    elif kind == "MXFP4":
        blocks[..., 0] %= 250
    elif kind == "NVFP4":
        blocks[..., :4] %= 127
    elif kind == "F8_E4M3":
        blocks[blocks % 128 == 127] = 1
    elif kind == "Q8_K":
        blocks[..., :4] = rng.standard_normal((rows, count, 1), np.float32).view(np.uint8)
    return blocks


def dequantize(kind, blocks):
    if kind not in NEWER:
        return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType[kind])
    if kind == "F8_E4M3":
        values = torch.tensor(blocks).view(torch.float8_e4m3fn).float().numpy()
    elif kind == "Q8_K":
        values = blocks[..., :4].copy().view("<f4") * blocks[..., 4:260].view(np.int8)
    else:
        bits, i = int(kind[1]), np.arange(sizes(kind)[1])
        fields = (blocks[..., 2 + i * bits // 8] >> i * bits % 8) % 2**bits
        values = blocks[..., :2].copy().view("<f2") * (fields * 2 // bits - 1)
    return values.reshape(len(blocks), -1).astype(np.float32)
