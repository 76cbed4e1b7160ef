// Arm's matrix instructions, which add the product of two rows and two columns to a 2x2 block.
//
// An operand has one row, or one column, in each half of its register. A block holds its first
// row's two sums and then its second row's, and neither row affects the other.
#pragma once

#include "../dot.h"
#include "../tile.h"

namespace jaxllm {
namespace {

// These are in assembly, since not every compiler's header has the intrinsics.
INLINE void add_bfloat16_block(Floats& block, Words rows, Words columns) {
  asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(block) : "w"(rows), "w"(columns));
}

INLINE void add_int8_block(Ints& block, Words rows, Words columns) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(block) : "w"(rows), "w"(columns));
}

// Rounds four terms of each of two rows to bfloat16.
INLINE Words bfloat16_rows(Floats first, Floats second) {
  Words rows;
  asm("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(rows) : "w"(first), "w"(second));
  return rows;
}

// Weights are stored with a word for each of four columns. Two such registers, of consecutive
// terms, give the operands of two blocks.
INLINE void pair_columns(Words earlier, Words later, Words* columns) {
  columns[0] = (Words)vzip1q_u32((uint32x4_t)earlier, (uint32x4_t)later);
  columns[1] = (Words)vzip2q_u32((uint32x4_t)earlier, (uint32x4_t)later);
}

// The first halves of two registers side by side, or with `second` their second halves.
INLINE Floats join_halves(Floats a, Floats b, bool second) {
  const auto x = (uint64x2_t)a, y = (uint64x2_t)b;
  return (Floats)(second ? vzip2q_u64(x, y) : vzip1q_u64(x, y));
}

// Writes two blocks that lie side by side into two rows of kLanes sums.
INLINE void store_blocks(float* sums, Floats left, Floats right) {
  UNROLL for (int r = 0; r < 2; ++r) {
    vst1q_f32(sums + r * kLanes, (float32x4_t)join_halves(left, right, r));
  }
}

}  // namespace
}  // namespace jaxllm
