// Slabs: how quantized weights are stored. jaxllm/quantized.py says what the numbers mean.
//
// A panel is a run of slabs, each with one block of input features of kLanes output features:
//
//   scales [kLanes], and any floor scales
//   for each group of the block:
//     for each plane, 32-bit words [bits, kLanes]
//     any factors [runs, kLanes], and any floors [kLanes]
#pragma once

#include "dot.h"
#include "panel.h"

namespace jaxllm {
namespace {

template <int Low, int High, int Zero, int Runs = 0, bool Floors = false>
struct Format {
  static constexpr int kBits = Low + High;
  static constexpr bool kFloors = Floors;
  static constexpr int kRuns = greater(Runs, 1);  // parts of a group that are scaled apart
  static constexpr int kGroups = Runs ? 8 : 1;    // in a slab
  static constexpr bool kFlipped = kSignedCodes && kBits == 8;
  static constexpr int kZero = kFlipped ? 0 : Zero;

  static constexpr int kHeadBytes = (1 + Floors) * kLanes * sizeof(Float16);
  static constexpr int kCodeBytes = kBits * kLanes * 4;
  static constexpr int kGroupBytes = kCodeBytes + (Runs + Floors) * kLanes;
  static constexpr int kSlabBytes = kHeadBytes + kGroups * kGroupBytes;

  // One group of one panel. A `part` is a register's share of the lanes.
  struct Group {
    const char *slab, *bytes;

    INLINE Group(const char* panel, int64_t index)
        : slab(panel + index / kGroups * kSlabBytes),
          bytes(slab + kHeadBytes + index % kGroups * kGroupBytes) {}

    template <int Q>
    INLINE Ints codes(int part) const {
      Words codes = field<Low, Q, 0>(bytes, part);
      if constexpr (High > 0) codes |= field<High, Q, Low>(bytes + Low * kLanes * 4, part);
      return (Ints)(kFlipped ? codes ^ 0x80808080 : codes);
    }
    INLINE Floats scale(int run, int part) const {
      return Runs ? head(0, part) * factor(run, part) : head(0, part);
    }
    INLINE Floats floor(int part) const { return head(1, part) * factor(Runs, part); }

    // A plane's bits of quad Q, moved to bit `To` of each byte.
    template <int Bits, int Q, int To>
    static INLINE Words field(const char* plane, int part) {
      constexpr int kFrom = Q / Bits * Bits;
      const Words words = read<Words>(plane + (Q % Bits * kLanes + part * kWidth) * 4);
      const Words moved = words >> greater(kFrom - To, 0) << greater(To - kFrom, 0);
      return moved & (0x01010101u * ((1 << Bits) - 1) << To);
    }
    INLINE Floats head(int row, int part) const {
      return load_part<kLanes>(row, part, reinterpret_cast<const Float16*>(slab));
    }
    INLINE Floats factor(int row, int part) const {
      return widen_codes(read<Bytes>(bytes + kCodeBytes + row * kLanes + part * kWidth));
    }
  };

  static int64_t panel_bytes(int64_t features) {
    return ceil_div(features, kGroups * kGroup) * kSlabBytes;
  }
};

using Q8_0 = Format<8, 0, 128>;
using Q4_0 = Format<4, 0, 8>;
using Q5_0 = Format<4, 1, 16>;
using Q4_K = Format<4, 0, 0, 1, true>;
using Q5_K = Format<4, 1, 0, 1, true>;
using Q6_K = Format<4, 2, 32, 2>;

// Calls `f` with the weight's format, which the size of its slabs gives away.
template <class F>
INLINE void with_format(const Weight& weight, F f) {
  switch (weight.slab_bytes) {
    case Q8_0::kSlabBytes: return f(Q8_0{});
    case Q4_0::kSlabBytes: return f(Q4_0{});
    case Q5_0::kSlabBytes: return f(Q5_0{});
    case Q4_K::kSlabBytes: return f(Q4_K{});
    case Q5_K::kSlabBytes: return f(Q5_K{});
    case Q6_K::kSlabBytes: return f(Q6_K{});
  }
}

}  // namespace
}  // namespace jaxllm
