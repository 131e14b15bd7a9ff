"""The emulator interprets Triton's kernels, so only this builds them with the installed Triton."""

from dataclasses import replace

import pytest

from qcompile import _targets
from qcompile._dtypes import resolve
from qcompile._fuse import fuse
from qcompile._stages import AttendStage
from qcompile_kernels.build import build
from support.graphs import FAMILIES


def with_wide_heads(stage):
    return replace(stage, head_size=256) if isinstance(stage, AttendStage) else stage


@pytest.mark.parametrize("family", ["mistral", "latent"])
def test_prefill_attention_builds_to_a_cubin(family):
    pytest.importorskip("triton")
    stages = fuse(graph := FAMILIES[family](), resolve(graph, "sm90"))
    sources = _targets.lower([*map(with_wide_heads, stages)], "sm90").sources
    (binary,) = build([source for source in sources if source.toolchain == "triton"]).values()
    assert binary.image[:4] == b"\x7fELF" and binary.facts["shared_bytes"] > 0
