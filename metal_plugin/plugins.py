"""The one table of what each Metal plugin needs and can do. Nothing else tests a plugin's name.

The facts come from the plugins' wheels, sources and issue trackers, and none from a run on a Mac.
What is unconfirmed counts as missing.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Plugin:
    package: str
    platform: str  # JAX's name for it
    requires: tuple[str, ...]  # the plugin itself, and the packages whose versions must go with it
    macos: tuple[int, int]  # the oldest that it runs on
    python: tuple[int, int]  # likewise
    environment: tuple[tuple[str, str], ...] = ()
    in_place: bool = False  # a donated array is updated without being copied
    bfloat16: bool = True
    loops: bool = True  # it can run a `while` that indexes arrays, which `generate` needs
    # Whether a matmul of 16-bit arrays may ask for a float32 result. The other plugins add in
    # float32 too, and then round.
    wide_matmul: bool = False
    fused_ops: str | None = None  # a module with `sdpa`, `rms_norm` and `layer_norm`

    @property
    def install_command(self) -> str:
        return "pip install " + " ".join(f'"{requirement}"' for requirement in self.requires)


_FLAX = "flax>=0.12.8"  # jax-metal's flax, if it is left over, breaks on a newer jax
_JAX_0_11 = "jax>=0.11,<0.12", "jaxlib>=0.11,<0.12", _FLAX

# Where several are installed, the first that fits is used.
PLUGINS = {
    plugin.package: plugin
    for plugin in [
        Plugin(
            package="jax-graft",
            platform="mtl",
            requires=("jax-graft>=0.0.5", "jax>=0.10.2,<0.13", "jaxlib>=0.10.2,<0.13", _FLAX),
            macos=(26, 0),
            python=(3, 12),
            in_place=True,
        ),
        Plugin(
            package="jax-mps",
            platform="mps",
            requires=("jax-mps>=0.11.1,<0.12", *_JAX_0_11),
            macos=(14, 0),
            python=(3, 12),
            fused_ops="jax_plugins.mps.ops",
        ),
        Plugin(
            package="metaljax",
            platform="metal",
            requires=("metaljax>=0.11.9,<0.12", *_JAX_0_11),
            macos=(14, 0),
            python=(3, 12),
        ),
        Plugin(
            package="jax-metal",
            platform="METAL",
            requires=("jax-metal==0.1.1", "jax==0.5.0", "jaxlib==0.5.0", "flax==0.10.4"),
            macos=(14, 4),
            python=(3, 11),
            environment=(("ENABLE_PJRT_COMPATIBILITY", "1"),),
            bfloat16=False,
            loops=False,
            wide_matmul=True,
        ),
    ]
}

# A CPU imitates this plugin, where `--backend metal` is asked for and there is no Mac.
STAND_IN = PLUGINS["jax-metal"]
