// Slabs: how quantized weights are stored. jaxllm/quantized.py says what the numbers mean.
//
// A panel is a run of slabs, each with one block of input features of kLanes output features:
//
//   its head: scales [kLanes], and any floor scales or zero points
//   for each group of the block:
//     for each plane, 32-bit words [bits, kLanes]
//     any factors [runs, kLanes], and any floors [runs, kLanes]
//
// What shapes the inner loop is a Format, which is compiled. The rest is a Layout, which is data.
#pragma once

#include "dot.h"
#include "panel.h"

namespace jaxllm {
namespace {

// A weight's Layout, as a kernel keeps it at hand.
struct Slabs {
  int64_t groups, slab_bytes, head_bytes, panel_bytes;
  int shift;  // from a group's index to its slab's
  ScaleType scale_type;
  bool has_zero_points;
  Words table;

  INLINE explicit Slabs(const Weight& weight)
      : groups(ceil_div(weight.in_features, kGroup)),
        slab_bytes(weight.layout->slab_bytes),
        head_bytes(weight.layout->head_bytes),
        panel_bytes(ceil_div(weight.in_features, weight.layout->block) * slab_bytes),
        shift(__builtin_ctz(weight.layout->block / kGroup)),
        scale_type(weight.layout->scale_type),
        has_zero_points(weight.layout->has_zero_points),
        table(repeat_table(weight.layout->table)) {}
};

enum Extras { kPlain = 0, kWithFloors = 1, kFloatFactors = 2 };

// With `EntryBits`, a code is an index into a table, whose entries have that many bits.
template <int Low, int High, int Runs, int EntryBits = 0, Extras With = kPlain>
struct Format {
  static constexpr int kBits = EntryBits ? EntryBits : Low + High;  // of what is multiplied
  static constexpr bool kFloors = With == kWithFloors;  // a zero point is a kind of floor
  static constexpr int kRuns = greater(Runs, 1);        // parts of a group that are scaled apart
  static constexpr bool kFlipped = kSignedCodes && kBits == 8;
  static constexpr bool kWideScales = With == kFloatFactors || (kFloors && !Runs);  // float32
  // The fewer bits a code has, the more quads can be added in 16 bits. A table's wide entries get
  // a long chain all the same, from activations that are rounded to suit it (see rounding.h).
  static constexpr bool kWraps = kPairsSaturate && EntryBits == 8;
  static constexpr int kChain = kWraps ? 4 : lesser(greater(1, 128 >> kBits), kQuads / kRuns);

  static constexpr int kCodeBytes = (Low + High) * kLanes * 4;
  static constexpr int kGroupBytes = kCodeBytes + Runs * (1 + kFloors) * kLanes;

  static int zero(const Layout& layout) { return layout.zero - (kFlipped ? 128 : 0); }

  // One group of one panel. A `part` is a register's share of the lanes.
  struct Group {
    const Slabs& slabs;
    const char *head, *bytes;

    INLINE Group(const Slabs& slabs, const char* panel, int64_t index)
        : slabs(slabs),
          head(panel + (index >> slabs.shift) * slabs.slab_bytes),
          bytes(panel + ((index >> slabs.shift) + 1) * slabs.head_bytes + index * kGroupBytes) {}

    template <int Q>
    INLINE Ints codes(int part) const {
      Words codes = field<Low, Q, 0>(bytes, part);
      if constexpr (High > 0) codes |= field<High, Q, Low>(bytes + Low * kLanes * 4, part);
      if constexpr (EntryBits > 0) return (Ints)look_up_bytes(flipped(slabs.table), codes);
      return (Ints)flipped(codes);
    }
    INLINE Floats scale(int run, int part) const {
      if constexpr (With == kFloatFactors) {
        return row<float>(head, 0, part) * row<Float8E4M3>(bytes + kCodeBytes, run, part);
      }
      if constexpr (Runs > 0) return row<Float16>(head, 0, part) * factor(run, part);
      if (slabs.scale_type == ScaleType::kFloat16) return row<Float16>(head, 0, part);
      if (slabs.scale_type == ScaleType::kFloat32) return row<float>(head, 0, part);
      if (slabs.scale_type == ScaleType::kBfloat16) {
        return (Floats)(extend(read<Shorts>(head + 2 * part * kWidth)) << 16);
      }
      return (Floats)(extend(sign_extend(read<Bytes>(head + part * kWidth))) << 24 >> 1);
    }
    // `scale` is that of the same run.
    INLINE Floats floor(int run, int part, Floats scale) const {
      if constexpr (Runs > 0) return row<Float16>(head, 1, part) * factor(Runs + run, part);
      if (!slabs.has_zero_points) return row<Float16>(head, 1, part);
      return scale * widen_codes(read<Bytes>(head + slabs.head_bytes - kLanes + part * kWidth));
    }

   private:
    // A plane's bits of quad Q, moved to bit `To` of each byte.
    template <int Bits, int Q, int To>
    static INLINE Words field(const char* plane, int part) {
      constexpr int kFrom = Q / Bits * Bits;
      const Words words = read<Words>(plane + (Q % Bits * kLanes + part * kWidth) * 4);
      const Words moved = words >> greater(kFrom - To, 0) << greater(To - kFrom, 0);
      return moved & (0x01010101u * ((1 << Bits) - 1) << To);
    }
    static INLINE Words flipped(Words codes) { return kFlipped ? codes ^ 0x80808080 : codes; }
    template <class T>
    static INLINE Floats row(const char* rows, int index, int part) {
      return load_part<kLanes>(index, part, reinterpret_cast<const T*>(rows));
    }
    INLINE Floats factor(int index, int part) const {
      return widen_codes(read<Bytes>(bytes + kCodeBytes + index * kLanes + part * kWidth));
    }
  };
};

using Q8_0 = Format<8, 0, 0>;
using Q4_0 = Format<4, 0, 0>;
using Q5_K = Format<4, 1, 1, 0, kWithFloors>;

// Calls `f` with the weight's Format. packing.py has the same list.
template <class F>
INLINE void with_format(const Weight& weight, F f) {
  switch (weight.layout->format) {
    case 0: return f(Q8_0{});
    case 1: return f(Format<8, 0, 0, 0, kWithFloors>{});    // INT8 with zero points
    case 2: return f(Format<4, 1, 0>{});                    // Q5_0
    case 3: return f(Format<4, 1, 0, 0, kWithFloors>{});    // Q5_1
    case 4: return f(Q4_0{});
    case 5: return f(Format<4, 0, 0, 0, kWithFloors>{});    // Q4_1, and INT4 with zero points
    case 6: return f(Format<2, 0, 0>{});                    // Q2_0, Q1_0 and the ternary types
    case 7: return f(Format<4, 2, 2>{});                    // Q6_K
    case 8: return f(Q5_K{});
    case 9: return f(Format<4, 0, 1, 0, kWithFloors>{});    // Q4_K
    case 10: return f(Format<2, 1, 2>{});                   // Q3_K
    case 11: return f(Format<2, 0, 2, 0, kWithFloors>{});   // Q2_K
    case 12: return f(Format<4, 0, 0, 8>{});                // IQ4_NL
    case 13: return f(Format<4, 0, 1, 8>{});                // IQ4_XS and the IQ3 types
    case 14: return f(Format<2, 1, 2, 7>{});                // the IQ2 and IQ1 types
    case 15: return f(Format<4, 0, 0, 5>{});                // MXFP4
    case 16: return f(Format<4, 0, 2, 5, kFloatFactors>{});  // NVFP4
  }
}

}  // namespace
}  // namespace jaxllm
