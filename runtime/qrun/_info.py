"""`qrun --info`: what an artifact holds, from its manifest and report."""

from typing import Any

from qrun._artifact import Artifact
from qrun._split import Split


def gather(artifact: Artifact) -> dict[str, Any]:
    settings = artifact.text_settings()
    from_manifest = {key: value for key, value in artifact.manifest.items() if key not in ("files", "targets")}
    return {
        **from_manifest,
        **artifact.report(),
        "bytes": sum(entry["size"] for entry in artifact.manifest["files"].values()),
        "chat_template": "default" in settings.chat_templates,
        "stop_ids": settings.stop_ids,
        "generation": settings.generation,
    }


def describe(facts: dict[str, Any]) -> str:
    shares = (f"{name} ({count / facts['parameters']:.0%})" for name, count in facts["encodings"].items())
    rows = [
        ("Model", f"{facts['name']}: {facts['architecture']}, {facts['parameters']:,} parameters"),
        ("Weights", "; ".join(shares)),
        ("Context", f"{facts['context']:,} tokens"),
        ("Vocabulary", f"{facts['vocabulary']:,} tokens"),
        ("Chat template", "yes" if facts["chat_template"] else "none"),
        ("Images", _images(facts.get("tower"))),
        ("Multi-token head", _head(facts.get("draft"))),
        ("Sampling", ", ".join(f"{name} {value:g}" for name, value in facts["generation"].items()) or "temperature 1"),
        ("Artifact", f"format {facts['format']}, {size(facts['bytes'])}"),
    ]
    if "split" in facts:
        rows.append(("Ranks", f"{Split(**facts['split']).ranks}, by {Split(**facts['split'])}; sizes are their totals"))
    for name, target in facts["targets"].items():
        rows.append((f"Target {name}", f"{_memory(target)}, {target['kernels']} kernels"))
        rows += [("", f"{choice['what']}: {choice['dtype']} ({choice['reason']})") for choice in target["dtypes"]]
        rows += [("", note) for note in target["notes"]]
    if ignored := facts.get("ignored_count", len(facts["ignored_tensors"])):
        rows.append(("Ignored", f"{ignored} tensors; --json lists them"))
    rows += [("Note", note) for note in facts["notes"]] + [("Warning", warning) for warning in facts["warnings"]]
    return table(rows)


def _images(tower: dict[str, Any] | None) -> str:
    if not tower:
        return "no"
    return f"yes, of up to {tower['most_image_tokens']:,} tokens; the tower has {tower['parameters']:,} parameters"


def _head(draft: dict[str, Any] | None) -> str:
    return f"yes, for --speculate mtp; it has {draft['parameters']:,} parameters" if draft else "none"


def _memory(target: dict[str, Any]) -> str:
    parts = [f"{size(target['weight_bytes'])} of weights"]
    if every := target["cache_bytes_per_token"]:
        fp8 = target.get("fp8_cache_bytes_per_token")
        parts.append(f"{size(every)} of cache a token" + (f" ({size(fp8)} in FP8)" if fp8 else ""))
    if window := target.get("window"):
        parts.append(f"{size(target['window_bytes_per_token'])} of cache for each of the last {window:,} tokens")
    if state := target.get("state_bytes"):
        parts.append(f"{size(state)} of state a sequence")
    return ", ".join(parts)


def size(count: float) -> str:
    unit, scale = next(each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= each[1])
    return f"{count / scale:.1f} {unit}" if scale else f"{count:.0f} B"


def table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {text}" for label, text in rows)
