// What the row kernels share. Like them, it uses only the interface of lanes, loads and reductions.

ETUDE_VECTOR_OP std::int64_t least(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
ETUDE_VECTOR_OP std::int64_t most(std::int64_t a, std::int64_t b) { return a > b ? a : b; }

/// `size` elements of a row, from `first` on. The row of an absent array is absent too.
ETUDE_VECTOR_OP Row row_of(const Array& array, std::int64_t row, std::int64_t size, std::int64_t first = 0) {
  const std::int64_t bytes = ((row * array.stride) + first) * (array.dtype == Dtype::float32 ? 4 : 2);
  return {array.data == nullptr ? nullptr : static_cast<char*>(array.data) + bytes, size, array.dtype};
}

/// A row of an array that is always fp32, so that its loads need not ask.
ETUDE_VECTOR_OP Row floats_of(const Array& array, std::int64_t row, std::int64_t size, std::int64_t first = 0) {
  return row_of({array.data, array.stride, Dtype::float32}, row, size, first);
}

ETUDE_VECTOR_OP Floats load_or(const Row& row, std::int64_t column, float absent) {
  return row.data != nullptr ? load(row, column) : Floats{} + absent;
}

ETUDE_VECTOR_OP void store_if_present(const Row& row, std::int64_t column, Floats values) {
  if (row.data != nullptr) {
    store(row, column, values);
  }
}

ETUDE_VECTOR_OP void add_if_present(const Row& row, std::int64_t column, Floats values) {
  if (row.data != nullptr) {
    store(row, column, load(row, column) + values);
  }
}

/// Replaces the lanes past a row's end.
ETUDE_VECTOR_OP Floats within(std::int64_t size, std::int64_t column, Floats values, float outside) {
  return columns_from(column) < static_cast<std::int32_t>(size) ? values : Floats{} + outside;
}

/// exp(x) for x up to 0, as 2 ^ n times a Taylor series in what is left of x. NaN stays NaN. A tiny result is 0, since
/// denormal numbers would slow the matrix products that follow.
ETUDE_VECTOR_OP Floats exp_of_negative(Floats x) {
  const Ints n = truncated((larger(x, Floats{} - 60) * kLog2E) - 0.5F);
  const Floats whole = to_floats(n);
  const Floats rest = (x - (whole * (355.0F / 512))) + (whole * 2.12194440e-4F);  // ln 2, in two parts
  Floats series = (rest * (1.0F / 720)) + (1.0F / 120);
  series = (series * rest) + (1.0F / 24);
  series = (series * rest) + (1.0F / 6);
  series = (series * rest) + 0.5F;
  series = (((series * rest) + 1) * rest) + 1;
  return x < -60 ? Floats{} : series * from_bits((n + 127) << 23);
}

ETUDE_VECTOR_OP Floats magnitude(Floats x) { return from_bits(bits_of(x) & 0x7fffffff); }

ETUDE_VECTOR_OP Floats sigmoid(Floats x) {
  const Floats power = exp_of_negative(-magnitude(x));
  return (x < 0 ? power : Floats{} + 1) / (power + 1);
}

/// Multiplies the elements from `index` on by dropout's mask, which is a hash of the call's key and of each index.
ETUDE_VECTOR_OP Floats dropped(const Mask& mask, std::int64_t index, Floats values) {
  if (mask.threshold == 0) {
    return values;
  }
  Words hash =
      (to_words(columns_from(0)) * kHashFactor1) + ((static_cast<std::uint32_t>(index) * kHashFactor1) + mask.key_low);
  hash = ((hash ^ (hash >> 16U)) * kHashFactor2) + mask.key_high;
  hash = (hash ^ (hash >> 15U)) * kHashFactor3;
  hash = (hash ^ (hash >> 16U)) * kHashFactor1;
  return values * (hash >= 2 * mask.threshold ? Floats{} + mask.scale : Floats{});
}
