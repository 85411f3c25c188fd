// A matrix product on oneDNN's tile kernel, which LibTorch exports. MKL leaves AVX-512 unused on AMD's processors, and
// oneDNN's whole product would build a primitive for each new shape. A tile has few shapes.
#pragma once

#include <c10/util/BFloat16.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <utility>

#include "etude/kernels/detail/cpu/kernels.hpp"

// Their header needs oneDNN's, which not every LibTorch ships. They are null with a LibTorch that lacks them.
// NOLINTBEGIN(readability-redundant-declaration,readability-named-parameter)
namespace at::native::cpublas {
[[gnu::weak]] TORCH_API void brgemm(std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                                    bool, const float*, const float*, float*, bool);
[[gnu::weak]] TORCH_API void brgemm(std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                                    bool, const c10::BFloat16*, const c10::BFloat16*, float*, bool);
}  // namespace at::native::cpublas
// NOLINTEND(readability-redundant-declaration,readability-named-parameter)

namespace etude::detail::kernels {

/// c = a b + bias, or c += a b. a is [rows, depth], and b is [depth, columns].
struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  Matrix a;
  Matrix b;
  /// Its columns are adjacent.
  Matrix c;
  /// Whether a and b are rounded to bf16. Otherwise all three are fp32. The sums always are.
  bool narrow = false;
  bool accumulate = false;
  const float* bias = nullptr;

  Product part(std::int64_t row, std::int64_t column, std::int64_t height, std::int64_t width) const {
    return {std::min(height, rows - row),
            std::min(width, columns - column),
            depth,
            a.from(row, 0),
            b.from(0, column),
            c.from(row, column),
            narrow,
            accumulate,
            bias != nullptr ? bias + column : nullptr};
  }
};

inline std::int64_t round_up(std::int64_t size, std::int64_t unit) { return (size + unit - 1) / unit * unit; }

class Tiles {
 public:
  /// The depth that is summed at once, in words.
  static constexpr std::int64_t kMostWords = 1024;
  static constexpr std::int64_t kRows = 96;

  /// Whether this processor and this LibTorch can run them. All of AMD's with AVX-512 have bf16 too.
  static bool available() {
#ifdef __x86_64__
    static const bool works = instruction_set() == InstructionSet::avx512 && kHasBfloat16 &&
                              kBrgemm<float> != nullptr && kBrgemm<c10::BFloat16> != nullptr && has_onednn_tiles();
    return works;
#else
    return false;
#endif
  }

  /// On the calling thread. The depth must be positive.
  static void multiply(const Product& whole) {
    thread_local Tiles own;
    const std::int64_t per_word = whole.narrow ? 2 : 1;
    const std::int64_t slabs = round_up(whole.depth, kMostWords * per_word) / (kMostWords * per_word);
    const std::int64_t step = round_up((whole.depth + slabs - 1) / slabs, 16 * per_word);
    for (std::int64_t first = 0; first < whole.depth; first += step) {
      Product slab = whole;
      slab.depth = std::min(step, whole.depth - first);
      slab.a = whole.a.from(0, first);
      slab.b = whole.b.from(first, 0);
      slab.accumulate = whole.accumulate || first > 0;
      own.multiply_slab(slab);
    }
  }

 private:
  /// The room for the packed part of a, and for that of b.
  static constexpr std::int64_t kAWords = 512 * kMostWords;
  static constexpr std::int64_t kBWords = 256 * kMostWords;

  /// Rows of words that the tile kernel reads or writes.
  struct Words {
    float* data;
    std::int64_t stride;
  };

  /// How the slab under way is laid out.
  struct Layout {
    std::int64_t words = 0;
    /// That of a's packed rows.
    std::int64_t stride = 0;
    /// Whether the kernel works on the operand where it is. Waiting for memory then overlaps with the arithmetic.
    bool a_in_place = false;
    bool c_in_place = false;
    /// Whether a's packed rows stay for another block of b.
    bool keeps_a = false;
  };

  template <class T>
  static inline void (*const kBrgemm)(std::int64_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                                      std::int64_t, bool, const T*, const T*, float*,
                                      bool) = at::native::cpublas::brgemm;

  /// A LibTorch that was built without the tile kernel refuses bf16 pairs.
  static bool has_onednn_tiles() {
    const Buffer<float> zeros(4 * kTileColumns, 0);
    const Buffer<float> tile(6 * kTileColumns);
    try {
      multiply_tile({6, 16, 4}, {zeros.data, 4}, zeros.data, {tile.data, kTileColumns}, /*narrow=*/true,
                    /*adds=*/false);
    } catch (const std::exception&) {
      return false;
    }
    return true;
  }

  /// `sizes` has the rows, the columns and the words. LibTorch keeps the code for each shape of tile, so they are
  /// rounded up to a few.
  static void multiply_tile(const std::array<std::int64_t, 3>& sizes, Words a, const float* panel, Words c, bool narrow,
                            bool adds) {
    const std::int64_t columns = round_up(sizes[1], 16);
    for (std::int64_t left = round_up(sizes[0], 6); left > 0;) {
      const std::int64_t rows = left >= 24 ? left / 24 * 24 : left;
      if (narrow) {
        kBrgemm<c10::BFloat16>(rows, columns, 2 * sizes[2], 2 * a.stride, kTileColumns, c.stride, adds,
                               reinterpret_cast<const c10::BFloat16*>(a.data),
                               reinterpret_cast<const c10::BFloat16*>(panel), c.data, true);
      } else {
        kBrgemm<float>(rows, columns, sizes[2], a.stride, kTileColumns, c.stride, adds, a.data, panel, c.data, false);
      }
      a.data += rows * a.stride;
      c.data += rows * c.stride;
      left -= rows;
    }
  }

  Layout layout_for(const Product& p) {
    const std::int64_t per_word = p.narrow ? 2 : 1;
    const std::int64_t used = (p.depth + per_word - 1) / per_word;
    Layout layout{.words = round_up(used, used <= 64 ? 4 : 16)};
    layout.stride = round_up(layout.words, 32) + 16;  // one more vector keeps the rows from sharing a set of the cache
    layout.a_in_place = p.a.column_stride == 1 && (p.a.dtype == Dtype::bfloat16) == p.narrow &&
                        layout.words * per_word == p.depth && p.a.row_stride >= p.depth && p.a.row_stride % 16 == 0;
    layout.c_in_place = p.c.dtype == Dtype::float32 && p.c.row_stride % 16 == 0;
    // Each pair of strides has its own code too. A copy gives the same bits, so only the first pairs get theirs.
    const std::pair strides{layout.a_in_place ? p.a.row_stride : 0, layout.c_in_place ? p.c.row_stride : 0};
    if (std::max(strides.first, strides.second) > 1 << 20 || (strides_.size() == 256 && !strides_.contains(strides))) {
      return {layout.words, layout.stride};
    }
    strides_.insert(strides);
    return layout;
  }

  void multiply_slab(const Product& slab) {
    Layout layout = layout_for(slab);
    const std::int64_t panel = round_up(layout.words, 16) * kTileColumns;
    const std::int64_t columns = std::clamp<std::int64_t>(kBWords / 2 / panel, 4, 16) * kTileColumns;
    layout.keeps_a = !layout.a_in_place && slab.columns > columns;
    const std::int64_t rows = layout.keeps_a ? kAWords / layout.stride / kRows * kRows : slab.rows;
    for (std::int64_t row = 0; row < slab.rows; row += rows) {
      for (std::int64_t column = 0; column < slab.columns; column += columns) {
        multiply_block(slab.part(row, column, rows, columns), layout, /*has_a=*/layout.keeps_a && column > 0);
      }
    }
  }

#ifdef __x86_64__
  void multiply_block(const Product& block, const Layout& layout, bool has_a) const {
    const Packed b{b_.data, round_up(block.columns, 16), layout.words, round_up(layout.words, 16) * kTileColumns};
    avx512::pack(block.b.t(), block.columns, block.depth, block.narrow, /*is_b=*/true, b);
    for (std::int64_t row = 0; row < block.rows;) {
      const std::int64_t left = std::min(kRows, block.rows - row);
      const Product strip = block.part(row, 0, left > 6 ? left / 6 * 6 : left, block.columns);
      Words a{a_.data + (layout.keeps_a ? row * layout.stride : 0), layout.stride};
      if (layout.a_in_place && strip.rows % 6 == 0) {
        a = {static_cast<float*>(strip.a.data), strip.a.row_stride / (strip.narrow ? 2 : 1)};
      } else if (!has_a) {
        avx512::pack(strip.a, strip.rows, strip.depth, strip.narrow, /*is_b=*/false,
                     {a.data, round_up(strip.rows, 6), layout.words, a.stride});
      }
      for (std::int64_t column = 0; column < strip.columns; column += kTileColumns) {
        const Product p = strip.part(0, column, kRows, kTileColumns);
        const bool in_place = layout.c_in_place && p.rows % 6 == 0 && p.columns % 16 == 0;
        const Words c =
            in_place ? Words{static_cast<float*>(p.c.data), p.c.row_stride} : Words{tile_.data, kTileColumns};
        multiply_tile({p.rows, p.columns, layout.words}, a, b.data + (column / kTileColumns * b.stride), c, p.narrow,
                      in_place && p.accumulate);
        if (!in_place || (p.bias != nullptr && !p.accumulate)) {
          avx512::unpack({c.data, c.stride}, p.rows, p.columns, {p.c.data, p.c.row_stride, p.c.dtype}, p.bias,
                         p.accumulate);
        }
      }
      row += strip.rows;
    }
  }
#else
  static void multiply_block(const Product& /*block*/, const Layout& /*layout*/, bool /*has_a*/) {}
#endif

  /// A transposed operand is packed 16 rows at a time, so there is room for those after the last.
  Buffer<float> a_{kAWords + (16 * (kMostWords + 16))};
  Buffer<float> b_{kBWords};
  Buffer<float> tile_{kRows * kTileColumns};
  std::set<std::pair<std::int64_t, std::int64_t>> strides_;
};

}  // namespace etude::detail::kernels
