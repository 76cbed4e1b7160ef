import gc

import pytest

from jaxllm.collector import YOUNG_OBJECTS, collecting_rarely


def test_the_threshold_returns_after_nested_blocks_that_fail():
    @collecting_rarely()
    def fail():
        with collecting_rarely():
            pass
        raise KeyError(gc.get_threshold()[0])

    before = gc.get_threshold()
    with pytest.raises(KeyError, match=str(YOUNG_OBJECTS)):
        fail()
    assert gc.get_threshold() == before
