"""What a cubin's own ELF sections say of its kernel, apart from anything that the compiler reports."""

import struct
from typing import NamedTuple

_FRAME_SIZE = 0x11  # an attribute in .nv.info
_RESERVED = 1024  # from sm90 on, a kernel's shared section also counts what the driver keeps


class Resources(NamedTuple):
    capability: int
    static_shared_bytes: int
    stack_bytes: int  # a spilled register lies here


def resources(cubin, symbol):
    start, (flags,) = *struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<I", cubin, 48)
    entry_size, count, names_index = struct.unpack_from("<3H", cubin, 58)
    headers = [struct.unpack_from("<IIQQQQ", cubin, start + i * entry_size) for i in range(count)]
    names = cubin[headers[names_index][4] :]
    sections = {names[name : names.index(0, name)].decode(): (offset, size) for name, *_, offset, size in headers}

    (at, size), frames = sections[".nv.info"], []
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", cubin, at)
        if attribute == _FRAME_SIZE:
            frames.append(struct.unpack_from("<II", cubin, at + 4)[1])
        at += 4 + length * (form == 4)
    capability = flags & 255 if cubin[8] < 8 else flags >> 8 & 255  # by the version of the ABI
    shared = sections.get(f".nv.shared.{symbol}", (0, 0))[1]
    return Resources(capability, max(shared - _RESERVED * (capability >= 90), 0), max(frames))
