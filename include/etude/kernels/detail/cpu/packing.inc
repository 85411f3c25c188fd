// Lays a product's operands out as oneDNN's tile kernel reads them, and takes its tiles back.
//
// The unit is a word of 32 bits: one float, or two bf16 numbers that are neighbours in the depth.

/// Rounds the floats of both vectors to bf16. Only this instruction needs AVX512-BF16, so it is written out.
ETUDE_VECTOR_OP Floats to_pairs(Floats first, Floats second) {
  Floats pairs;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

/// One operand as [lines, depth], where a line is a row of a or a column of b. What lies outside it reads as 0.
template <Dtype kSource, bool kNarrow>
struct Operand {
  static constexpr std::int64_t kPerWord = kNarrow ? 2 : 1;
  using Element = std::conditional_t<kSource == Dtype::float32, float, std::uint16_t>;

  const Element* data;
  /// The stride that is not 1.
  std::int64_t stride;
  std::int64_t lines;
  std::int64_t depth;

  /// Where the depth is contiguous: one line's words from `word` on.
  ETUDE_VECTOR_OP Floats along(std::int64_t line, std::int64_t word) const {
    const Element* from = data + (line * stride) + (word * kPerWord);
    const std::int64_t count = line < lines ? most(depth - (word * kPerWord), 0) : 0;
    if constexpr (!kNarrow) {
      return load_first(from, count);
    } else if constexpr (kSource == Dtype::bfloat16) {
      return __builtin_bit_cast(
          Floats, count >= 2 * kLanes ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16((1ULL << count) - 1, from));
    } else {
      return to_pairs(load_first(from, count), load_first(from + kLanes, most(count - kLanes, 0)));
    }
  }

  /// Where the lines are contiguous: one word of the lines from `line` on.
  ETUDE_VECTOR_OP Floats across(std::int64_t word, std::int64_t line) const {
    const Element* from = data + (word * kPerWord * stride) + line;
    const std::int64_t count = most(lines - line, 0);
    const auto even = load_first(from, word * kPerWord < depth ? count : 0);
    if constexpr (!kNarrow) {
      return even;
    } else {
      const auto odd = load_first(from + stride, (2 * word) + 1 < depth ? count : 0);
      if constexpr (kSource == Dtype::bfloat16) {
        return from_bits(to_ints(widened(even) | (widened(odd) << 16U)));
      } else {
        constexpr std::make_index_sequence<kLanes> kAll;
        return to_pairs(interleaved<0>(even, odd, kAll), interleaved<kLanes / 2>(even, odd, kAll));
      }
    }
  }
};

/// Packs a as [lines, stride] words.
template <class Source>
ETUDE_VECTOR_OP void pack_a(const Source a, bool depth_is_contiguous, const Packed to) {
  for (std::int64_t line = 0; depth_is_contiguous && line < to.lines; ++line) {
    for (std::int64_t word = 0; word < to.words; word += kLanes) {
      store(to.data + (line * to.stride) + word, a.along(line, word));
    }
  }
  for (std::int64_t word = 0; !depth_is_contiguous && word < to.words; word += kLanes) {
    for (std::int64_t line = 0; line < to.lines; line += kLanes) {
      Square square;
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < kLanes; ++i) {
        square.rows[i] = a.across(word + i, line);
      }
      square = transposed(square);
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < kLanes; ++i) {
        store(to.data + ((line + i) * to.stride) + word, square.rows[i]);
      }
    }
  }
}

/// Packs b as panels of [words, kTileColumns], which are `stride` words apart.
template <class Source>
ETUDE_VECTOR_OP void pack_b(const Source b, bool depth_is_contiguous, const Packed to) {
  for (std::int64_t word = 0; !depth_is_contiguous && word < to.words; ++word) {
    for (std::int64_t line = 0; line < to.lines; line += kLanes) {
      store(to.data + (line / kTileColumns * to.stride) + (word * kTileColumns) + (line % kTileColumns),
            b.across(word, line));
    }
  }
  for (std::int64_t line = 0; depth_is_contiguous && line < to.lines; line += kLanes) {
    float* panel = to.data + (line / kTileColumns * to.stride) + (line % kTileColumns);
    for (std::int64_t word = 0; word < to.words; word += kLanes) {
      Square square;
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < kLanes; ++i) {
        square.rows[i] = b.along(line + i, word);
      }
      square = transposed(square);
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < kLanes; ++i) {
        store(panel + ((word + i) * kTileColumns), square.rows[i]);
      }
    }
  }
}

template <Dtype kSource, bool kNarrow>
ETUDE_KERNEL void pack_as(const Matrix& from, std::int64_t lines, std::int64_t depth, bool is_b, const Packed& to) {
  using Source = Operand<kSource, kNarrow>;
  const bool depth_is_contiguous = from.column_stride == 1;
  const Source source{static_cast<const Source::Element*>(from.data),
                      depth_is_contiguous ? from.row_stride : from.column_stride, lines, depth};
  if (is_b) {
    pack_b(source, depth_is_contiguous, to);
  } else {
    pack_a(source, depth_is_contiguous, to);
  }
}

/// `from` is [lines, depth].
ETUDE_KERNEL void pack(const Matrix& from, std::int64_t lines, std::int64_t depth, bool narrow, bool is_b,
                       const Packed& to) {
  if (!narrow) {
    pack_as<Dtype::float32, false>(from, lines, depth, is_b, to);
  } else if (from.dtype == Dtype::float32) {
    pack_as<Dtype::float32, true>(from, lines, depth, is_b, to);
  } else {
    pack_as<Dtype::bfloat16, true>(from, lines, depth, is_b, to);
  }
}

/// Writes a tile to its place in the result, with the bias, or adds the tile to what is there.
ETUDE_KERNEL void unpack(const Array tile, std::int64_t rows, std::int64_t columns, const Array to, const float* bias,
                         bool accumulate) {
  const bool has_bias = bias != nullptr && !accumulate;
  const bool by_pairs = to.dtype == Dtype::bfloat16 && columns % (2 * kLanes) == 0 && !accumulate;
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* sums = static_cast<const float*>(tile.data) + (row * tile.stride);
    const Row result = row_of(to, row, columns);
    for (std::int64_t i = 0; by_pairs && i < columns; i += 2 * kLanes) {
      const Floats first = has_bias ? load(sums + i) + load(bias + i) : load(sums + i);
      const Floats second = has_bias ? load(sums + i + kLanes) + load(bias + i + kLanes) : load(sums + i + kLanes);
      store(static_cast<float*>(result.data) + (i / 2), to_pairs(first, second));
    }
    for (std::int64_t i = 0; !by_pairs && i < columns; i += kLanes) {
      const Floats values = has_bias ? load(sums + i) + load_first(bias + i, columns - i) : load(sums + i);
      store(result, i, accumulate ? values + load(result, i) : values);
    }
  }
}
