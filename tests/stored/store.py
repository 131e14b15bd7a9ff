"""Store a tiny artifact of the current format, with transformers' answers: `PYTHONPATH=tests python store.py NAME`.

NAME starts with format-N. A stored artifact is never replaced: it stands for those that users already have.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import qcompile
from support import checkpoints

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_PROMPT_TOKENS, _REPLY_TOKENS, _LEAST_MARGIN = 20, 4, 0.25


def greedy(case: checkpoints.Case, prompt: list[int]) -> list[int] | None:
    """The oracle's reply, unless rounding could change it, or it is not plain ASCII."""
    reply: list[int] = []
    for _ in range(_REPLY_TOKENS):
        logits = case.oracle(prompt + reply)[-1]
        second, best = np.sort(logits)[-2:]
        reply.append(int(logits.argmax()))
        text = checkpoints.tokenizer().decode(reply[-1:])
        if best - second < _LEAST_MARGIN or not (text and text.isascii() and text.isprintable()):
            return None
    return reply


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def store(name: str, scratch: Path) -> None:
    case, rng = checkpoints.gptq(scratch / "tiny", group_size=32, **SIZES), np.random.default_rng(0)
    while not (reply := greedy(case, prompt := rng.integers(256, size=_PROMPT_TOKENS).tolist())):
        pass
    folder = scratch / name
    qcompile.compile(case.path, target="cpu", output=folder / "artifact")
    np.save(folder / "logits.npy", case.oracle(prompt).astype(np.float16))
    answers = {"prompt": prompt, "reply_tokens": len(reply), "reply": checkpoints.tokenizer().decode(reply)}
    (folder / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "x:xz") as archive:
        archive.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        store(sys.argv[1], Path(temporary))
