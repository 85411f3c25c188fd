// A matrix product. A tile of the result stays in registers, and a block of b in the second-level cache.

inline constexpr std::int64_t kTileRows = 6;
inline constexpr std::int64_t kTileVectors = kLanes == 16 ? 4 : 2;  // only AVX-512 has 32 registers
inline constexpr std::int64_t kTileColumns = kTileVectors * kLanes;
inline constexpr std::int64_t kBlock = 256;  // of b's rows and columns
inline constexpr std::int64_t kBlockRows = 16 * kTileRows;

ETUDE_VECTOR_OP std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

ETUDE_VECTOR_OP Matrix from(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return {matrix.data + (row * matrix.row_stride) + (column * matrix.column_stride), matrix.row_stride,
          matrix.column_stride};
}

/// The part of a product that begins at this row and column, and is at most of this size.
ETUDE_VECTOR_OP Product part_of(const Product& p, std::int64_t row, std::int64_t column, std::int64_t rows,
                                std::int64_t columns) {
  return {least(rows, p.rows - row),
          least(columns, p.columns - column),
          p.depth,
          from(p.a, row, 0),
          from(p.b, 0, column),
          from(p.start, row, column),
          p.c + (row * p.c_stride) + column,
          p.c_stride};
}

/// Copies b as one [depth, kTileColumns] after another, with zeros beyond its last column.
ETUDE_KERNEL void pack(const Product& p, float* packed) {
  for (std::int64_t column = 0; column < p.columns; column += kTileColumns) {
    const std::int64_t count = least(kTileColumns, p.columns - column);
    float* panel = packed + (column * p.depth);
    if (count < kTileColumns) {
      __builtin_memset(panel, 0, p.depth * kTileColumns * sizeof(float));
    }
    for (std::int64_t k = 0; k < p.depth; ++k) {
      const float* row = from(p.b, k, column).data;
      if (p.b.column_stride == 1 && count == kTileColumns) {
        __builtin_memcpy(panel + (k * kTileColumns), row, kTileColumns * sizeof(float));
        continue;
      }
      for (std::int64_t j = 0; j < count; ++j) {
        panel[(k * kTileColumns) + j] = row[j * p.b.column_stride];
      }
    }
  }
}

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not compiled for this instruction set
ETUDE_KERNEL void multiply_tile(const Product& p, const float* panel) {
  const float* rows[kTileRows];
  Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < kTileRows; ++i) {
    rows[i] = from(p.a, least(i, p.rows - 1), 0).data;
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < kTileVectors; ++j) {
      sums[i][j] = Floats{};
      __builtin_prefetch(p.c + (least(i, p.rows - 1) * p.c_stride) + least(j * kLanes, p.columns), 1);
    }
  }
  for (std::int64_t k = 0, place = 0; k < p.depth; ++k, place += p.a.column_stride, panel += kTileColumns) {
#pragma GCC unroll 6
    for (std::int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kTileVectors; ++j) {
        sums[i][j] += rows[i][place] * load(panel + (j * kLanes));
      }
    }
  }
  float tile[kTileRows][kTileColumns];
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < kTileVectors; ++j) {
      store(tile[i] + (j * kLanes), sums[i][j]);
    }
  }
  for (std::int64_t i = 0; i < p.rows; ++i) {
    const float* start = from(p.start, i, 0).data;
    float* result = p.c + (i * p.c_stride);
    std::int64_t j = 0;
    for (; j + kLanes <= p.columns; j += kLanes) {
      store(result + j, load(start + j) + load(tile[i] + j));
    }
    for (; j < p.columns; ++j) {
      result[j] = start[j] + tile[i][j];
    }
  }
}
// NOLINTEND(modernize-avoid-c-arrays)

/// For a block whose b has been packed. `spare` has room for kBlockRows of a.
ETUDE_KERNEL void multiply_block(const Product& block, const float* packed, float* spare) {
  for (std::int64_t first = 0; first < block.rows; first += kBlockRows) {
    Product p = part_of(block, first, 0, kBlockRows, kBlock);
    if (p.a.column_stride != 1) {  // each step along such a row would be on another page of memory
      for (std::int64_t k = 0; k < p.depth; ++k) {
        __builtin_memcpy(spare + (k * kBlockRows), from(p.a, 0, k).data, p.rows * sizeof(float));
      }
      p.a = {spare, 1, kBlockRows};
    }
    for (std::int64_t row = 0; row < p.rows; row += kTileRows) {
      for (std::int64_t column = 0; column < p.columns; column += kTileColumns) {
        multiply_tile(part_of(p, row, column, kTileRows, kTileColumns), packed + (column * p.depth));
      }
    }
  }
}

/// The depth must be positive.
ETUDE_KERNEL void matmul(const Product& whole) {
  const Buffer<float> packed(kBlock * kBlock);
  const Buffer<float> spare(kBlock * kBlockRows);
  for (std::int64_t k = 0; k < whole.depth; k += kBlock) {
    Product slab = whole;
    slab.depth = least(kBlock, whole.depth - k);
    slab.a = from(whole.a, 0, k);
    slab.b = from(whole.b, k, 0);
    slab.start = k == 0 ? whole.start : Matrix{whole.c, whole.c_stride, 1};
    for (std::int64_t column = 0; column < whole.columns; column += kBlock) {
      const Product block = part_of(slab, 0, column, whole.rows, kBlock);
      pack(block, packed.data);
      multiply_block(block, packed.data, spare.data);
    }
  }
}
