"""The processes that serve one model together, which talk through `jax.distributed`'s store.

Rank 0 broadcasts each program that it runs. The others wait on the host and not in a collective,
which would time out or spin on an idle server. JAX itself takes 100 s to notice a lost process, and
then aborts without a word to clients. So each rank also sends heartbeats, and watches those of the
others.
"""

import contextlib
import errno
import ipaddress
import itertools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, cast

import jax
import msgspec
import numpy as np
from jax._src import distributed, xla_bridge

from jaxllm.errors import EngineError, JaxllmError, first_line
from jaxllm.options import ClusterOptions

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
# How many heartbeats a rank may miss. During start-up, JAX can hold the GIL for seconds.
PATIENCE, FIRST_PATIENCE = 12, 120
FOR_EVER = 2**40  # milliseconds; the store keeps a record of each wait that times out
FAILED = "failed: "
OWN_ADDRESS = "give rank 0 an address of its own, or 0.0.0.0 to listen on all of them"

Order = tuple[str, list[Any]]  # a method of the runner, and its arguments


class Cluster:
    def __init__(self, options: ClusterOptions, store: Any, on_failure: Callable[[str], None]):
        self.rank, self.size = options.node_rank, options.nnodes
        self.on_failure = on_failure  # is called once, on another thread, if a rank is lost
        self.failure: str | None = None
        self._store, self._patience = store, FIRST_PATIENCE
        self._rounds, self._orders = itertools.count(), itertools.count()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="jaxllm-watch", daemon=True)

    @classmethod
    def join(cls, options: ClusterOptions, on_failure: Callable[[str], None]) -> Self:
        """Connects to the other ranks, and waits for all of them. Call it before JAX starts."""
        host, port = options.master_addr, options.master_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if options.node_rank == 0:
            _check_port(host, port)
        log.info(
            "Rank %d of %d: waiting for the others at %s",
            options.node_rank,
            options.nnodes,
            address,
        )
        with contextlib.suppress(AttributeError):  # it would swallow SIGTERM
            jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                address,
                options.nnodes,
                options.node_rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        except RuntimeError as error:
            raise JaxllmError(f"cannot join the ranks at {address}: {first_line(error)}") from None
        _confine_cpu_collectives(host, port)
        cluster = cls(options, distributed.global_state.client, on_failure)
        cluster._watcher.start()
        return cluster

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raises an error on every rank unless all ranks give the same `facts`."""
        views = self._gather({name: str(value) for name, value in facts.items()})
        first = next(views)
        for rank, view in enumerate(views, start=1):
            for name in first:
                if view.get(name) != first[name]:
                    raise JaxllmError(
                        f"the ranks differ in {name}: rank 0 has {first[name]}, and rank {rank} "
                        f"has {view.get(name)}; start them alike"
                    )

    def least(self, number: int) -> int:
        """Returns the smallest of the numbers that the ranks give."""
        return int(min(self._gather(number)))

    def ready(self) -> None:
        """Waits until every rank is ready. From then on, a lost rank is noticed sooner."""
        self.least(0)
        self._patience = PATIENCE

    def broadcast(self, method: str, arguments: Any = ()) -> None:
        """Sends a call from rank 0 to the others.

        Each rank gets its own copy in the store, which it deletes after use.
        """
        if self.failure:
            raise EngineError(self.failure)
        index, data = (
            next(self._orders),
            msgspec.msgpack.encode((method, arguments), enc_hook=_pack),
        )
        for rank in range(1, self.size):
            self._store.key_value_set_bytes(f"jaxllm/orders/{rank}/{index}", data)

    def orders(self) -> Iterator[Order]:
        """Yields the calls that rank 0 broadcasts, until it leaves."""
        for index in self._orders:
            key = f"jaxllm/orders/{self.rank}/{index}"
            data = self._store.blocking_key_value_get_bytes(key, FOR_EVER)
            method, arguments = msgspec.msgpack.decode(data, ext_hook=_unpack)
            if not method:
                return
            yield method, arguments
            self._store.key_value_delete(key)

    def leave(self) -> None:
        """Shuts down all ranks cleanly."""
        if self.rank == 0:
            self.broadcast("")
        self.ready()
        self._over.set()
        self._watcher.join()
        jax.distributed.shutdown()

    def fail(self, reason: str) -> None:
        """Tells the others why this rank is about to exit, and gives them time to read it."""
        self._over.set()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(4 * BEAT_SECONDS)
        with contextlib.suppress(RuntimeError):
            self._beat(FAILED + (self.failure or f"rank {self.rank} has stopped: {reason}"))
        if self.rank == 0:  # whose process has the store
            time.sleep(4 * BEAT_SECONDS)

    def _gather(self, value: Any) -> Iterator[Any]:
        """Publishes this rank's value, and yields every rank's in order."""
        folder = f"jaxllm/rounds/{next(self._rounds)}"
        self._store.key_value_set_bytes(f"{folder}/{self.rank}", msgspec.msgpack.encode(value))
        for rank in range(self.size):
            data = self._store.blocking_key_value_get_bytes(f"{folder}/{rank}", FOR_EVER)
            yield msgspec.msgpack.decode(data)

    def _beat(self, text: str) -> None:
        self._store.key_value_set(f"jaxllm/beats/{self.rank}", text, allow_overwrite=True)

    def _watch(self) -> None:
        try:
            failure = self._find_failure()
        except RuntimeError:
            failure = "rank 0 is gone, or cannot be reached"
        if failure and not self._over.is_set():
            self.failure = failure
            self.on_failure(failure)

    def _find_failure(self) -> str | None:
        """Sends heartbeats until a rank fails, and returns the reason.

        Time is counted in this rank's own heartbeats and not in seconds, so that a pause of this
        process is not blamed on another.
        """
        latest = dict.fromkeys(range(self.size), ("", 0))
        for count in itertools.count():
            self._beat(str(count))
            for key, text in self._store.key_value_dir_get("jaxllm/beats/"):
                if text.startswith(FAILED):
                    return str(text.removeprefix(FAILED))
                if text != latest[rank := int(key.rpartition("/")[2])][0]:
                    latest[rank] = text, count
            for rank, (_, seen) in latest.items():
                if count - seen > self._patience:
                    return f"rank {rank} has not answered for {self._patience * BEAT_SECONDS:g} s"
            if self._over.wait(BEAT_SECONDS):
                break
        return None


def _check_port(host: str, port: int) -> None:
    """Checks that rank 0 can listen there.

    gRPC would silently share a port that another server has.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            address = ipaddress.ip_address(probe.getsockname()[0])
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise JaxllmError(f"--master-addr {host} is not this host's; {OWN_ADDRESS}") from None
        reason = error.strerror and error.strerror.partition(" (")[0]
        raise JaxllmError(f"cannot listen on --master-port {port}: {reason}") from None
    if address.is_loopback and host not in (str(address), "localhost"):
        log.warning("%s is %s here, which no other host can reach; %s", host, address, OWN_ADDRESS)


def _confine_cpu_collectives(master: str, port: int) -> None:
    """Makes Gloo listen on the address by which this host reaches rank 0.

    By default it takes the address of the host's name, even when all ranks meet on loopback.
    """
    family, kind, _, _, target = socket.getaddrinfo(master, port, type=socket.SOCK_DGRAM)[0]
    is_gloo = jax.config.values["jax_cpu_collectives_implementation"] == "gloo"
    if not is_gloo or ipaddress.ip_address(target[0]).is_unspecified:
        return
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which only chooses a route, and sends nothing
        own = probe.getsockname()[0]

    def make_client() -> Any:
        store = distributed.global_state.client
        bindings = cast(Any, xla_bridge).xla_client._xla
        collectives = bindings.make_gloo_tcp_collectives(store, hostname=own)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def _pack(array: Any) -> msgspec.msgpack.Ext:
    array = np.asarray(array)
    return msgspec.msgpack.Ext(
        0, msgspec.msgpack.encode((array.dtype.str, array.shape, array.tobytes()))
    )


def _unpack(_: int, data: memoryview) -> Any:
    dtype, shape, contents = msgspec.msgpack.decode(data)
    return np.frombuffer(contents, dtype).reshape(shape)
