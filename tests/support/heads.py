"""Tiny checkpoints with a multi-token head, and the head itself in plain torch, on transformers' own layers.

    case = random_head(tmp_path, "deepseek_v3")  # or any other of FAMILIES
    case = trained(tmp_path)  # a hybrid Qwen3.5 that has learned `following`, and so has its head
    case.drafts(tokens, 3)[j][t]  # the logits of token t + j + 2, at draft step j, once the model has run to token t

Step 0 at row t reads the model's hidden state at t and tokens[t + 1], at position t. Step j reads the head's own state
from step j - 1 and tokens[t + j + 1], at position t + j.
"""

import re
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, one_hot

from support import checkpoints, families
from support.checkpoints import Case
from support.editing import edit_json, edit_tensors

FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3")
QWEN_NAMES = {"layer": "layers.0", "project": "fc", "norm": "norm"}
QWEN_NAMES |= {"token_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden"}
DEEPSEEK_NAMES = {"project": "eh_proj", "norm": "shared_head.norm", "token_norm": "enorm", "hidden_norm": "hnorm"}

LETTERS = range(64, 81)  # the ids of a to q
SURPRISE = 0.25  # how often the training text has a random letter instead of the one that follows
TOY = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
TOY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 32}
UPDATES, BATCH, LENGTH, RATE = 110, 8, 32, 2e-2


class Head(torch.nn.Module):
    def __init__(self, model, donor):
        """`donor` is another model like `model`, whose last layer has full attention."""
        super().__init__()
        self.layer, self.norm = donor.model.layers[-1], donor.model.norm
        first = donor.model.layers[0]
        self.token_norm, self.hidden_norm = first.input_layernorm, first.post_attention_layernorm
        width = model.config.hidden_size
        self.project = torch.nn.Linear(2 * width, width, bias=False).requires_grad_(False)
        values = torch.randn(width, 2 * width, generator=torch.Generator().manual_seed(2)) * (2 * width) ** -0.5
        self.project.weight.copy_(values.bfloat16())

    def forward(self, model, tokens, hidden, steps):
        """The state after each step. Every row drafts at once: it sees step 0 of earlier rows, and its own steps."""
        count, kept, states = tokens.shape[1], _Kept(), []
        seen = torch.ones(count, count).tril()
        for step in range(steps):
            embedded = model.model.embed_tokens(tokens.roll(-step - 1, 1))
            stream = self.project(torch.cat([self.token_norm(embedded), self.hidden_norm(hidden)], -1))
            turns = model.model.rotary_emb(stream, torch.arange(count)[None] + step)
            mask = seen.log()[None, None]
            hidden = self.norm(self.layer(stream, position_embeddings=turns, attention_mask=mask, cache=kept))
            states.append(hidden)
            seen = torch.cat([seen, torch.eye(count)], 1)
        return states


class _Kept:
    """A cache that gradients pass through."""

    def __init__(self):
        self.entries = []

    def update(self, keys, values, *_, **__):
        self.entries.append((keys, values))
        return tuple(torch.cat(part, -2) for part in zip(*self.entries, strict=True))


@dataclass
class Drafting(Case):
    head: Head

    def drafts(self, token_ids, steps=1):
        """For each step j, float32[len(token_ids) - j - 1, vocabulary]."""
        tokens = torch.tensor([list(token_ids)])
        with torch.no_grad():
            hidden = self.model.model(tokens).last_hidden_state
            states = self.head(self.model, tokens, hidden, steps)
            return [self.model.lm_head(state[0, : -step - 1]).numpy() for step, state in enumerate(states)]


def random_head(folder, family="qwen3_5_text", *, fused=None, dtype="bfloat16", seed=0, **config):
    """`fused` says whether the head's experts are stacked, as by default those of Qwen3.5 are."""
    case = families.saved(folder, family, dtype=dtype, seed=seed, **config)
    return add_head(case, fused=fused, dtype=dtype)


def add_head(case, *, fused=None, dtype="bfloat16", head=None):
    """To any saved case of these families, also a quantized one."""
    config, family = case.model.config, case.model.config.model_type
    head = head or head_for(case.model, dtype)
    tensors = head_tensors(case.model, head, family == "qwen3_5_moe_text" if fused is None else fused)
    edit_tensors(case.path, {name: tensor.to(getattr(torch, dtype), copy=True) for name, tensor in tensors.items()})
    if family != "qwen3_next":  # whose config does not mention its head
        key = "num_nextn_predict_layers" if config.model_type == "deepseek_v3" else "mtp_num_hidden_layers"
        edit_json(case.path / "config.json", **{key: 1})
    return Drafting(case.path, case.model, head)


def head_for(model, dtype="bfloat16"):
    config = {key: value for key, value in model.config.to_dict().items() if key not in ("model_type", "dtype")}
    return Head(model, checkpoints.random_model(model.config.model_type, 100, dtype, **config))


def head_tensors(model, head, fused, as_layer=False):
    """Under the names that the family's checkpoints have, or if `as_layer` under DeepSeek's."""
    is_deepseek, last = model.config.model_type == "deepseek_v3", f"model.layers.{model.config.num_hidden_layers}"
    tensors = {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        if is_deepseek or as_layer:
            tensors[f"{last}.{rest}" if module == "layer" else f"{last}.{DEEPSEEK_NAMES[module]}.{rest}"] = tensor
        else:
            tensors[f"mtp.{QWEN_NAMES[module]}.{rest}"] = tensor
    if is_deepseek:
        tensors[f"{last}.embed_tokens.weight"] = model.model.embed_tokens.weight
        tensors[f"{last}.shared_head.head.weight"] = model.lm_head.weight
    for name in [] if fused else list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            roles = found[2].split("_")
            for index, expert in enumerate(tensors.pop(name)):
                parts = zip(roles, expert.chunk(len(roles)), strict=True)
                tensors |= {f"{found[1]}.{index}.{role}_proj.weight": part for role, part in parts}
    return tensors


def following(before, last):
    """The id that follows two letters. Each matters, and no pair comes again for 288 tokens, except in aaa..."""
    return LETTERS[0] + (14 * (before - LETTERS[0]) + (last - LETTERS[0])) % len(LETTERS)


def toy_text(count, first=LETTERS[1], second=LETTERS[5]):
    tokens = [first, second]
    while len(tokens) < count:
        tokens.append(following(*tokens[-2:]))
    return tokens


def trained(folder):
    """Greedy replies follow `toy_text`. Sampled ones stray to another letter about a quarter of the time."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder, (model, head) = Path(folder), _trained()
    deepcopy(model).bfloat16().save_pretrained(folder)
    checkpoints._write_text(folder, "qwen3_5_text")
    return add_head(Case(folder, model), head=head)


@cache
def _trained():
    model = checkpoints.random_model("qwen3_5_text", **families.FAMILIES["qwen3_5_text"] | TOY)
    head, rng = head_for(model), np.random.default_rng(0)
    both = torch.nn.ModuleList([model, head]).requires_grad_(True)
    optimizer = torch.optim.AdamW(both.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    shape = {"pct_start": 0.1, "anneal_strategy": "linear", "cycle_momentum": False}
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=UPDATES, **shape)
    # Left to itself, a state keeps only what comes next. The head also needs it to keep its own token.
    probe = 0.25 * torch.randn(model.lm_head.weight.T.shape, generator=torch.Generator().manual_seed(0))
    with _one_thread():
        for update in range(UPDATES):
            tokens, wanted = _examples(rng, model.config.vocab_size)
            hidden = model.model(tokens, use_cache=False).last_hidden_state
            states = [hidden, *head(model, tokens, hidden, 1 if update < 0.6 * UPDATES else 3)]
            loss = 0
            for ahead, state in enumerate(states):
                state = state[:, max(1 - ahead, 0) : LENGTH - ahead]  # the rows whose last two tokens are in the text
                first = LENGTH - state.shape[1]
                loss += cross_entropy(model.lm_head(state).flatten(0, 1), wanted[:, first - 1 :].flatten(0, 1))
                loss += 0.3 * cross_entropy((state @ probe).flatten(0, 1), tokens[:, first:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    for parameter in both.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())
    return model, head


def _examples(rng, vocabulary):
    """Texts, and the distribution of the token after each neighbouring pair."""
    tokens = rng.choice(LETTERS, (BATCH, LENGTH))
    for at in range(2, LENGTH):
        usual = following(tokens[:, at - 2], tokens[:, at - 1])
        tokens[:, at] = np.where(rng.random(BATCH) < SURPRISE, tokens[:, at], usual)
    tokens = torch.from_numpy(tokens)
    wanted = one_hot(following(tokens[:, :-1], tokens[:, 1:]), vocabulary) * (1 - SURPRISE)
    wanted[..., LETTERS[0] : LETTERS[-1] + 1] += SURPRISE / len(LETTERS)
    return tokens, wanted


@contextmanager
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
