"""Launch a Triton source under the interpreter, on memory that is given by address."""

import ctypes
import importlib.util
import json

import numpy as np
import torch

TYPES = {"*i32": torch.int32, "*fp16": torch.float16, "*bf16": torch.bfloat16, "*fp32": torch.float32}


def launch(source, folder, parameters, grid, bytes_from):
    """`bytes_from(address)` gives the rest of the allocation that holds the address."""
    file = folder / "interpreted.py"
    file.write_text(source.text)
    spec = importlib.util.spec_from_file_location("interpreted", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    settings = json.loads(source.options[0])
    cells = (ctypes.c_void_p * len(settings["parameters"])).from_address(parameters)
    arguments = {}
    for (name, kind), cell in zip(settings["parameters"].items(), cells, strict=True):
        if kind == "fp32":
            arguments[name] = ctypes.c_float.from_address(cell).value
        else:
            memory = bytes_from(ctypes.c_uint64.from_address(cell).value)
            arguments[name] = torch.from_numpy(memory[: len(memory) // 4 * 4]).view(TYPES[kind])
    # The interpreter has no bfloat16 arithmetic, so it gets float32 copies.
    widened = {name: a.float() for name, a in arguments.items() if getattr(a, "dtype", None) == torch.bfloat16}
    with np.errstate(all="ignore"):
        getattr(module, settings["symbol"])[tuple(grid)](**arguments | widened, **settings["constants"])
    if "output" in widened:
        arguments["output"].copy_(widened["output"])
