// Packs a matrix into panels (see panel.h), straight into their final memory.
#include "pack.h"

#include <algorithm>
#include <cstring>

#include "thread_pool.h"

namespace jaxllm {
namespace {

constexpr int64_t kPiece = 128;  // words of each row that are in the L1 cache together

// `from` may lie anywhere in a file, so it is read as bytes.
template <class Word>
void pack(const char* from, int64_t rows, int64_t row_bytes, int64_t panel_bytes, char* to) {
  constexpr int64_t kPieceBytes = kPiece * sizeof(Word);
  parallel_rows(ceil_div(rows, kLanes), row_bytes, [=](int64_t panel) {
    Word* words = reinterpret_cast<Word*>(to + panel * panel_bytes);
    for (int64_t at = 0; at < row_bytes; at += kPieceBytes, words += kPiece * kLanes) {
      const int64_t bytes = std::min(kPieceBytes, row_bytes - at);
      Word piece[kLanes][kPiece] = {};
      for (int64_t lane = 0, row = panel * kLanes; lane < kLanes && row < rows; ++lane, ++row) {
        std::memcpy(piece[lane], from + row * row_bytes + at, bytes);
      }
      for (int64_t k = 0, count = ceil_div(bytes, sizeof(Word)); k < count; ++k) {
        for (int lane = 0; lane < kLanes; ++lane) words[k * kLanes + lane] = piece[lane][k];
      }
    }
  });
}

}  // namespace

JAXLLM_EXPORT void jaxllm_pack(const char* from, int64_t rows, int64_t row_bytes,
                               int64_t word_bytes, int64_t panel_bytes, char* to) {
  (word_bytes == 2 ? pack<uint16_t> : pack<uint32_t>)(from, rows, row_bytes, panel_bytes, to);
}

}  // namespace jaxllm
