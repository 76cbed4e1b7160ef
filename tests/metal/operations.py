"""The operations that each Metal plugin implements. Names without a dialect are StableHLO's.

The lists are from the sources of jax-mps 0.10.11 and of metaljax.
"""

_BOTH = """
    abs add after_all all_reduce and atan2 bitcast_convert broadcast_in_dim case cbrt ceil
    chlo.top_k cholesky clamp compare complex composite concatenate constant convert convolution
    cosine count_leading_zeros create_token custom_call divide dot_general dynamic_slice
    dynamic_update_slice exponential exponential_minus_one fft floor func.call func.return
    gather imag iota is_finite log log_plus_one logistic maximum minimum multiply negate not
    optimization_barrier or pad partition_id popcnt power real reduce reduce_precision
    reduce_window remainder reshape return reverse rng_bit_generator round_nearest_afz
    round_nearest_even rsqrt scatter select select_and_scatter shift_left shift_right_arithmetic
    shift_right_logical sign sine slice sort sqrt subtract tan tanh transpose triangular_solve
    while xor
"""
_METALJAX = """
    all_gather all_to_all broadcast chlo.erf chlo.erf_inv chlo.erfc chlo.square
    collective_broadcast collective_permute dot erf erf_inv erfc func.func if reduce_scatter
    replica_id
"""

SHARED = set(_BOTH.split())
# Apple publishes no full list, and jax-graft none, so they are held to what both others have.
IMPLEMENTED = {
    "jax-metal": SHARED,
    "jax-graft": SHARED,
    "jax-mps": SHARED,
    "metaljax": SHARED | set(_METALJAX.split()),
}
