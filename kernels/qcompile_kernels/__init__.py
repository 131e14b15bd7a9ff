"""Weight layouts, kernel families and toolchains for qcompile. Internal: nothing here is a stable interface."""
