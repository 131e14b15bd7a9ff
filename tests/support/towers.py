"""Tiny random multimodal checkpoints, saved by transformers, whose own forward pass is the oracle.

    case = gemma3(tmp_path)  # or qwen35(tmp_path), or qwen35(tmp_path, experts=True)
    image = picture(30, 50)  # a PIL image
    tokens = case.prompt("Look: ", image, " and then some more text")
    case.oracle(tokens, [image])  # float32 logits; `tokens` may go on past the prompt
    case.features(image)  # float32[tokens, hidden size]: what the tower gives
    case.patches(image)  # what it takes: pixels and places, as qrun._vision.patches has them
    case.resized(image)  # the rows and columns of its tokens, and its bytes at that size

`vision={...}` and `processor={...}` change those configs, and other keywords the language model's.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from support import checkpoints, families
from support.checkpoints import BOS, EOS, SIZES, SPECIALS, Case

OPENING, CLOSING, IMAGE = range(EOS + 1, EOS + 4)
GEMMA_MARKERS = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
QWEN_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
# Six patches to a side make nine tokens, which the window of twelve just covers. Heads are 24 wide.
SIGLIP = {"hidden_size": 48, "intermediate_size": 86, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 42, "patch_size": 7, "vision_use_head": False}
QWEN = {"hidden_size": 48, "intermediate_size": 86, "depth": 2, "num_heads": 2, "patch_size": 4}
QWEN |= {"num_position_embeddings": 25}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.5]}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}IMAGE{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Seeing(Case):
    processor: object
    tokenizer: Tokenizer

    def __post_init__(self):
        self.is_gemma = self.model.config.model_type == "gemma3"
        self.tokens = np.random.default_rng(0).integers(BOS, size=48).tolist()

    def prompt(self, *parts):
        """The ids of strings and images in a row, with each image written out as the reference processor does."""
        text = "".join(part if isinstance(part, str) else self._written(part) for part in parts)
        return self.tokenizer.encode(text).ids

    def oracle(self, token_ids, images=()):
        if not images:
            return super().oracle(token_ids)
        ids = torch.tensor([list(token_ids)])
        kinds = {"token_type_ids" if self.is_gemma else "mm_token_type_ids": (ids == IMAGE).long()}
        with torch.no_grad():
            return self.model(ids, **self._inputs(images), **kinds).logits[0].numpy()

    def features(self, image):
        with torch.no_grad():
            return self.model.model.get_image_features(**self._inputs([image])).pooler_output[0].numpy()

    def resized(self, image):
        (rows, columns), patch, merge = self._grid(image)
        pixels = image.convert("RGB").resize((columns * patch, rows * patch), int(self.processor.resample))
        return rows // merge, columns // merge, pixels.tobytes()

    def patches(self, image):
        (rows, columns), patch, merge = self._grid(image)
        order = np.arange(rows * columns).reshape(-1, merge, columns // merge, merge).swapaxes(1, 2).ravel()
        places = np.int32([(*divmod(index, columns), rows, columns) for index in order])
        pixels = self._inputs([image])["pixel_values"]
        if self.is_gemma:
            pixels = torch.nn.functional.unfold(pixels, patch, stride=patch)[0].T[order]
        return np.ascontiguousarray(pixels.numpy()), places

    def _inputs(self, images):
        inputs = self.processor(list(images), return_tensors="pt")
        return {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}

    def _grid(self, image):
        """Its rows and columns of patches, a patch's side, and the patches along a token's side."""
        vision = self.model.config.vision_config
        if not self.is_gemma:
            return self._inputs([image])["image_grid_thw"][0, 1:].tolist(), vision.patch_size, vision.spatial_merge_size
        side = vision.image_size // vision.patch_size
        return (side, side), vision.patch_size, self.model.model.multi_modal_projector.kernel_size

    def _written(self, image):
        opening, closing, token = GEMMA_MARKERS if self.is_gemma else QWEN_MARKERS
        (rows, columns), _, merge = self._grid(image)
        space = "\n\n" * self.is_gemma
        return space + opening + token * (rows * columns // merge**2) + closing + space


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def gemma3(folder, *, vision=(), processor=(), tokens=9, original_names=True, dtype="bfloat16", seed=0, **config):
    """Without `original_names`, tensors have the prefixes that transformers 5 has in memory."""
    from transformers import Gemma3ImageProcessorPil

    vision = SIGLIP | dict(vision)
    outer = {"mm_tokens_per_image": tokens, "vision_config": vision}
    outer |= {"boi_token_index": OPENING, "eoi_token_index": CLOSING, "image_token_index": IMAGE}
    size = dict.fromkeys(("height", "width"), vision["image_size"])
    images = Gemma3ImageProcessorPil(**COLOURS | {"size": size, "image_seq_length": tokens} | dict(processor))
    return _saved(Path(folder), "gemma3", outer, config, images, dtype, seed, original_names)


def qwen35(folder, *, experts=False, vision=(), processor=(), dtype="bfloat16", seed=0, **config):
    """An image has from 4 to 64 tokens."""
    from transformers import Qwen2VLImageProcessorPil

    vision = QWEN | {"out_hidden_size": (SIZES | config)["hidden_size"]} | dict(vision)
    outer = {"vision_config": vision, "image_token_id": IMAGE, "video_token_id": IMAGE + 1}
    outer |= {"vision_start_token_id": OPENING, "vision_end_token_id": CLOSING}
    sizes = {"patch_size": vision["patch_size"], "size": {"shortest_edge": 256, "longest_edge": 4096}}
    images = Qwen2VLImageProcessorPil(**COLOURS | sizes | dict(processor))
    return _saved(Path(folder), "qwen3_5_moe" if experts else "qwen3_5", outer, config, images, dtype, seed, True)


def _saved(folder, kind, outer, config, processor, dtype, seed, original_names):
    from transformers.utils import logging

    logging.disable_progress_bar()
    saved = _model(kind, outer, config, dtype, seed).to(getattr(torch, dtype))
    saved.save_pretrained(folder, save_original_format=original_names)
    processor.save_pretrained(folder)
    tokenizer = Tokenizer.from_str(checkpoints.tokenizer().to_str())
    tokenizer.add_special_tokens(GEMMA_MARKERS if kind == "gemma3" else QWEN_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    written = GEMMA_MARKERS[0] if kind == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIALS[0], "eos_token": SPECIALS[2]}
    settings["chat_template"] = TEMPLATE.replace("IMAGE", written)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Seeing(folder, _model(kind, outer, config, dtype, seed), processor, tokenizer)  # a cast rounds the ropes


def _model(kind, outer, config, dtype, seed):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = checkpoints.random_model(f"{kind}_text", seed, dtype, **families.FAMILIES[f"{kind}_text"] | config)
    inner = text.config.to_dict() | {"architectures": None}
    tied = inner["tie_word_embeddings"]
    settings = AutoConfig.for_model(kind, text_config=inner, tie_word_embeddings=tied, **json.loads(json.dumps(outer)))
    model = AutoModelForImageTextToText.from_config(settings, attn_implementation="eager", dtype=torch.float32)
    model.eval().requires_grad_(False).model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    generator = torch.Generator().manual_seed(seed + 1)
    for name, parameter in model.model.named_parameters():
        if name.startswith("language_model."):
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("bias", "pos_embed.weight", "position_embedding.weight")):
            values = 0.3 * noise
        elif "norm" in name:
            values = parameter + 0.25 * noise
        else:
            inputs = len(noise) if name.endswith("projection_weight") else noise[0].numel()
            values = noise * inputs**-0.5
        parameter.copy_(values.to(getattr(torch, dtype)))
    return model
