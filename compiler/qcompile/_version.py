from importlib import metadata


def version() -> str:
    try:
        return metadata.version("qcompile")
    except metadata.PackageNotFoundError:
        return "(not installed)"
