"""One module for each compiler. Each has `version() -> str` and `build(Source) -> Binary`."""
