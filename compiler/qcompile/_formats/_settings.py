"""Reading quantizers' settings: which apply to a module, and what to say about the parts that are not computed."""

import re
from functools import lru_cache

from qcompile._errors import CompileError
from qcompile._formats import Module
from qcompile._json import Settings

# For what is worked out from the settings alone. They may have an entry for each of 70,000 modules.
per_checkpoint = lru_cache(maxsize=1)


_compiled = lru_cache(maxsize=1 << 16)(re.compile)  # re's own cache holds too few


def matches(pattern: str, module: Module) -> bool:
    """A regular expression that matches from the start of the module's name."""
    try:
        return bool(_compiled(pattern).match(module.name))
    except (re.error, RecursionError, OverflowError) as error:
        origin = module.quantization.origin
        raise CompileError(f"{origin}: {pattern[:100]!r} is not a valid pattern: {error}. Repair the file.") from None


def own(module: Module, entries: Settings) -> Settings | None:
    """The entry whose key is the module's name."""
    return entries.section(module.name) if isinstance(entries.values.get(module.name), dict) else None


def stated_size(settings: Settings, key: str) -> int:
    """A hint that the tensors may overrule. It is 0 unless it is a positive whole number."""
    value = settings.values.get(key)
    return value if type(value) is int and value > 0 else 0


@per_checkpoint
def auto_round_packing(settings: Settings) -> str | None:
    """How auto-round stored the weights, if it is the method. Early versions call it the backend."""
    if not settings.text("quant_method", "").lower().endswith(("auto-round", "auto_round")):
        return None
    packing = settings.text("packing_format", settings.text("backend", "auto"))
    return "auto_round:auto_gptq" if packing == "auto" else packing


def overridden(module: Module) -> Settings:
    """The settings, with what GPTQModel's `dynamic` or auto-round's `extra_config` changes for this module."""
    settings = module.quantization
    extra, patterns = _exceptions(settings)
    changes = own(module, extra)
    changes = changes or next((of.section(key) for of, key, pattern in patterns if matches(pattern, module)), None)
    return Settings(settings.values | changes.values, settings.origin) if changes else settings


@per_checkpoint
def _exceptions(settings: Settings) -> tuple[Settings, list[tuple[Settings, str, str]]]:
    """The entries by module name, and for each pattern its section, its key and its expression."""
    dynamic, extra = settings.section("dynamic"), settings.section("extra_config")
    # A key that starts with "-:" leaves a module unquantized, which its tensors show.
    patterns = [(dynamic, key, key.removeprefix("+:")) for key in dynamic.values if not key.startswith("-:")]
    patterns += [(extra, key, f".*(?:{key})") for key in extra.values if re.search(r"[*+?^$|\\\[(]", key)]
    return extra, patterns


def activations_note(kinds: set[str]) -> list[str]:
    if not kinds:
        return []
    return [
        f"The checkpoint also quantizes activations, to {' and '.join(sorted(kinds))}. That step is left out: its "
        "exact weights multiply 16-bit activations on a GPU, and float32 ones or small int8 blocks on the cpu."
    ]


def cache_note(quantized: object) -> list[str]:
    note = "The checkpoint asks for a quantized key and value cache. Only qrun --kv-cache-dtype fp8 gives it one."
    return [note] if quantized else []
