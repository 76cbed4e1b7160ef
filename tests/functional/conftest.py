import jax
import pytest

import jaxllm
from tests.helpers import INTERPRETED


@pytest.fixture(scope="session")
def cpu(checkpoint):
    return jaxllm.load(checkpoint, backend="cpu")[:2]


@pytest.fixture(scope="session", params=["cpu", "xla", INTERPRETED])
def loaded(request, checkpoint):
    with pytest.MonkeyPatch.context() as patch:  # the self-check has tests of its own
        patch.setattr("jaxllm.ops.select.find_fault", lambda *_: None)
        model, params, _ = jaxllm.load(checkpoint, backend=request.param)
    assert model.backend.name == request.param
    return model, params


@pytest.fixture
def compilations():
    """Grows by one whenever JAX compiles."""
    events = []

    def listen(name, *_, **__):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
