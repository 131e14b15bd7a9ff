import asyncio

from soak import soak


def test_a_short_soak_ends_with_every_reply_right_and_every_page_free(artifact):
    flags = ["--threads", "1", "--kv-cache-memory-bytes", "600000"]
    result = asyncio.run(soak(artifact, flags, seconds=5, clients=64, distinct=42, seed=1))
    assert (result["faults"], result["slots_held"]) == ([], 0)
    assert all(result["outcomes"][outcome] for outcome in ("answered", "cancelled", "refused"))
    assert result["preemptions"] and result["prefix_tokens_hit"]
