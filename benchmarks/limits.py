"""The least time in which this machine could do a workload. Run alone, it prints the two rates."""

import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from flax import traverse_util

from jaxllm import host
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.cli.bench.workload import Workload

HERE = Path(__file__).parent
STORED_BYTES = 2  # of a weight, a key or a value


@dataclass(frozen=True)
class Shape:
    """What a decoder's cost depends on. Of its experts, only those that a token uses count."""

    layer_weights: int
    head_weights: int
    query_features: int  # of all layers that attend
    cached_features: int  # of a token: the keys and values of those layers

    @classmethod
    @functools.cache
    def of(cls, name: str) -> Self:
        model = Checkpoint.open(name, "auto", None, None).model
        c, shapes, infos = model.config, model.param_shapes(), model.param_info()
        active = sum(
            leaf.size // c.num_experts * c.num_experts_per_tok
            if infos[path].role == "expert"
            else leaf.size
            for path, leaf in traverse_util.flatten_dict(shapes).items()
            if path[0].startswith("layers")
        )
        features = c.head_size * sum("self_attn" in tree for tree in shapes.values())
        weights = active, shapes[model.head_name]["weight"].size
        return cls(*weights, features * c.num_attention_heads, 2 * features * c.kv_heads)

    def operations(self, tokens: int, predictions: int, keys: int) -> int:
        """A step's arithmetic. `keys` is the total number of keys that its tokens attend to."""
        matmuls = tokens * self.layer_weights + predictions * self.head_weights
        return 2 * (matmuls + 2 * keys * self.query_features)

    def bytes_read(self, steps: int, keys: int) -> int:
        weights = self.layer_weights + self.head_weights
        return STORED_BYTES * (steps * weights + keys * self.cached_features)


@dataclass(frozen=True)
class Machine:
    bytes_per_s: float
    operations_per_s: float

    @classmethod
    def measure(cls) -> Self:
        printed = subprocess.check_output([_probe(), str(host.available_cores())])
        return cls(*map(float, printed.split()))

    def least_seconds(self, shape: Shape, workload: Workload) -> float:
        """Streams that run together share their reading of the weights, and overlap its arithmetic.

        A lone stream computes its prompt, and then reads the weights for each further token.
        """
        given, made, count = workload.input_len, workload.output_len, workload.num_prompts
        prompt_keys, later_keys = sum(range(given + 1)), sum(range(given + 1, given + made))
        prompts = count * shape.operations(given, 1, prompt_keys) / self.operations_per_s
        later = count * shape.operations(made - 1, made - 1, later_keys) / self.operations_per_s
        steps = -(-count // workload.max_concurrency) * (made - 1)
        reading = shape.bytes_read(steps, count * later_keys) / self.bytes_per_s
        if workload.max_concurrency == 1:
            return prompts + max(later, reading)
        return max(prompts + later, reading)


@functools.cache
def _probe() -> Path:
    program = HERE.parent / "build" / "limits"
    program.parent.mkdir(exist_ok=True)
    flags = "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
    subprocess.run([os.getenv("CXX", "c++"), *flags, HERE / "limits.cc", "-o", program], check=True)
    return program


if __name__ == "__main__":
    machine = Machine.measure()
    print(f"{machine.bytes_per_s / 1e9:.1f} GB/s, {machine.operations_per_s / 1e9:.0f} GFLOP/s")
