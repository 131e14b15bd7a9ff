"""A GGUF model, with what llama.cpp's converter changed put back: names, config keys and the order of rows."""

from collections.abc import Callable
from pathlib import Path

from qcompile._containers import Contents, gguf_config, gguf_file, gguf_tensors, gguf_tower
from qcompile._containers.gguf_families import FAMILIES
from qcompile._errors import CompileError
from qcompile._json import Settings

ROTATION = "prism.hadamard."  # with these keys, the weights are right only for inputs that are rotated at run time
UNGROUPED_EXPERTS = 64  # the most that a DeepSeek model chooses among without groups


def read(path: Path, vet: Callable[[Settings], object]) -> tuple[Contents, Settings]:
    """The model, and the metadata, which also holds the tokenizer. `vet` may refuse the config first."""
    files, metadata, stored = gguf_file.read_split(path)
    architecture = _architecture(path, metadata)
    family, own = FAMILIES[architecture], gguf_config.stated(metadata, architecture)
    gguf_config.check(own, architecture)
    named = {tensor.name: tensor for tensor in stored}
    if twice := [tensor for tensor in stored if named[tensor.name] is not tensor]:
        raise twice[0].file.damaged(f"it has two tensors named {twice[0].name}")
    config = Settings(gguf_config.translate(own, family, named), metadata.origin)
    vet(config)
    weights = [tensor for tensor in stored if tensor.name not in gguf_config.LONGROPE_TENSORS]
    tensors, ignored = gguf_tensors.arrange(weights, family, config, gguf_config.drafting_layers(own))
    contents = Contents("gguf", files, config, tensors, Settings({}, metadata.origin), _notes(own, config), ignored)
    return contents, metadata


def _architecture(path: Path, metadata: Settings) -> str:
    architecture = metadata.text("general.architecture")
    if architecture == gguf_tower.ARCHITECTURE:
        raise CompileError(
            f"{path} is an mmproj file: a vision tower, not a language model. Pass the model's own file, and this one "
            "as --mmproj if it does not lie beside that."
        )
    if (kind := metadata.text("general.type", "model")) != "model":
        raise CompileError(f"{path} is a GGUF {kind:.60}, not a language model. Pass the model's own file.")
    if architecture not in FAMILIES:  # no override can help: how its tensors were rearranged is unknown
        raise CompileError(
            f"{path}: the GGUF architecture {architecture:.100} is not supported. Use one of: {', '.join(FAMILIES)}."
        )
    if rotated := [key for key in metadata.values if key.startswith(ROTATION)]:
        raise metadata.unsupported(f"a rotation of the weights ({rotated[0]:.100})", "plain weights")
    return architecture


def _notes(own: Settings, config: Settings) -> list[str]:
    if config.integer("n_routed_experts", 0, least=0) <= UNGROUPED_EXPERTS or "expert_group_count" in own:
        return []
    return [
        "The file does not say how its experts are grouped, so they are chosen among all, as in llama.cpp. For the "
        "original routing, pass the model's n_group and topk_group in --hf-overrides: 8 and 4 for DeepSeek-V3 and R1."
    ]
