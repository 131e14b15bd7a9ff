"""Reasoning in --prompt and --chat."""

import json
import os
import subprocess

import pytest

from support.scripted import END, SCRIPTED_QRUN, TOKENIZER, compile_scripted
from support.scripted_qrun import FOLDER

SAID = "<think>\nHm.\n</think>\n\nSé"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    compile_scripted(folder)
    (folder / "script").write_text(json.dumps([*TOKENIZER.encode(SAID).ids, END]))
    return folder


def run(folder, *flags, typed=""):
    command, environment = [*SCRIPTED_QRUN, folder / "artifact", *flags], os.environ | {FOLDER: str(folder)}
    done = subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", env=environment, check=True)
    return done.stdout, done.stderr


def test_only_the_answer_goes_to_stdout(folder):
    assert run(folder, "--prompt", "hello") == ("Sé\n", "Hm.\n\n")
    assert run(folder, "--prompt", "hello", "--raw") == (f"{SAID}\n", "")


def test_a_chat_remembers_answers_and_not_reasoning(folder):
    assert run(folder, "--chat", "--no-enable-prefix-caching", typed="one\ntwo\n")[0] == "Sé\nSé\n"
    prompt = TOKENIZER.decode(json.loads((folder / "prompt").read_text()))
    assert "Sé" in prompt and "Hm." not in prompt
