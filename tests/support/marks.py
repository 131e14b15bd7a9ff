import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("QCOMPILE_SLOW_TESTS"), reason="slow: set QCOMPILE_SLOW_TESTS=1")
