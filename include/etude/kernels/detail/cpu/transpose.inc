// Transposes matrices in the CPU's registers.

/// Interleaves one half of a's lanes with the same half of b's.
template <std::size_t kFirst, std::size_t... kLane>
ETUDE_VECTOR_OP Floats interleaved(Floats a, Floats b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + (kLane / 2) + (kLane % 2 * kLanes))...);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not compiled for this instruction set
struct Square {
  Floats rows[kLanes];
};
// NOLINTEND(modernize-avoid-c-arrays)

/// Each round moves one bit of the row's number into the column's.
template <std::int64_t kLeft = kLanes>
ETUDE_VECTOR_OP Square transposed(const Square& square) {
  if constexpr (kLeft == 1) {
    return square;
  } else {
    Square next;
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kLanes / 2; ++i) {
      const Floats a = square.rows[i];
      const Floats b = square.rows[i + (kLanes / 2)];
      next.rows[2 * i] = interleaved<0>(a, b, std::make_index_sequence<kLanes>{});
      next.rows[(2 * i) + 1] = interleaved<kLanes / 2>(a, b, std::make_index_sequence<kLanes>{});
    }
    return transposed<kLeft / 2>(next);
  }
}

/// One square, or what is left of one at an edge.
ETUDE_VECTOR_OP void transpose_square(const Array& to, const Array& from, std::int64_t row, std::int64_t column,
                                      std::int64_t rows, std::int64_t columns) {
  Square square;
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < kLanes; ++i) {
    square.rows[i] = load(row_of(from, row + least(i, rows - 1), columns, column), 0);
  }
  square = transposed(square);
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < kLanes; ++i) {
    if (i < columns) {
      store(row_of(to, column + i, rows, row), 0, square.rows[i]);
    }
  }
}

template <Dtype kDtype>
ETUDE_KERNEL void transpose_whole_square(const Array& to, const Array& from, std::int64_t row, std::int64_t column) {
  transpose_square({to.data, to.stride, kDtype}, {from.data, from.stride, kDtype}, row, column, kLanes, kLanes);
}

/// `from` is [rows, columns], and `to` is [columns, rows].
ETUDE_KERNEL void transpose(const Array& to, const Array& from, std::int64_t rows, std::int64_t columns) {
  const bool has_squares = to.dtype == from.dtype && to.dtype != Dtype::float16 && least(rows, columns) >= kLanes;
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    for (std::int64_t row = 0; row < rows; row += kLanes) {
      // At an edge, a whole square that overlaps the one before is quicker than a part of one.
      if (has_squares && to.dtype == Dtype::float32) {
        transpose_whole_square<Dtype::float32>(to, from, least(row, rows - kLanes), least(column, columns - kLanes));
      } else if (has_squares) {
        transpose_whole_square<Dtype::bfloat16>(to, from, least(row, rows - kLanes), least(column, columns - kLanes));
      } else {
        transpose_square(to, from, row, column, least(kLanes, rows - row), least(kLanes, columns - column));
      }
    }
  }
}
