// Vector arithmetic.
//
// A lattice's probabilities span far more than a float does. Logarithms would cost an exp and a log for each sum, and
// in fp32 they lose three digits over 3,000 frames. So each probability has an integer exponent of its own.

ETUDE_VECTOR_OP std::int64_t whole_vectors(std::int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

ETUDE_VECTOR_OP bool any_lane(Ints values) {
  std::int32_t all = 0;
  for (std::int64_t i = 0; i < kLanes; ++i) {
    all |= values[i];
  }
  return all != 0;
}

ETUDE_VECTOR_OP float sum_in_order(Floats values) {
  float sum = 0;
  for (std::int64_t i = 0; i < kLanes; ++i) {
    sum += values[i];
  }
  return sum;
}

/// mantissa x 2 ^ exponent. The mantissa is positive and near 1.
struct Scaled {
  Floats mantissa;
  Ints exponent;
};

/// For an exponent from -126 to 127.
ETUDE_VECTOR_OP Floats power_of_two(Ints exponent) { return __builtin_bit_cast(Floats, (exponent + 127) << 23); }

ETUDE_VECTOR_OP Scaled times(const Scaled& a, const Scaled& b) {
  return {a.mantissa * b.mantissa, larger(a.exponent + b.exponent, Ints{} + kZeroExponent)};
}

ETUDE_VECTOR_OP Scaled plus(const Scaled& a, const Scaled& b) {
  const Ints exponent = larger(a.exponent, b.exponent);
  const Ints negligible = Ints{} - 60;
  return {(a.mantissa * power_of_two(larger(a.exponent - exponent, negligible))) +
              (b.mantissa * power_of_two(larger(b.exponent - exponent, negligible))),
          exponent};
}

ETUDE_VECTOR_OP Scaled reciprocal(const Scaled& a) { return {1 / a.mantissa, -a.exponent}; }

/// The same number, with a mantissa from 1 to 2.
ETUDE_VECTOR_OP Scaled normalized(const Scaled& a) {
  const Ints bits = bits_of(a.mantissa);
  return {__builtin_bit_cast(Floats, (bits & 0x7fffff) | 0x3f800000), a.exponent + (bits >> 23) - 127};
}

/// For a probability. A tiny probability becomes 0, since denormal numbers would slow the matrix products that follow.
ETUDE_VECTOR_OP Floats to_floats(const Scaled& a) {
  const Ints least = Ints{} - 44;
  return a.exponent > least ? a.mantissa * power_of_two(larger(a.exponent, least)) : Floats{};
}

/// exp(x) for x from -1e8 to about 0, as 2 ^ n times a Taylor series in what is left of x.
ETUDE_VECTOR_OP Scaled scaled_exp(Floats x) {
  const Ints n = __builtin_convertvector((x * std::numbers::log2e_v<float>)-0.5F, Ints);
  const Floats whole = __builtin_convertvector(n, Floats);
  // ln 2 is split so that the first product is exact. The bounds matter only where x has no digit after its point.
  Floats rest = (x - (whole * (355.0F / 512))) + (whole * 2.12194440e-4F);
  rest = -larger(-larger(rest, Floats{} - 1), Floats{} - 1);
  Floats series = (rest * (1.0F / 5040)) + (1.0F / 720);
  series = (series * rest) + (1.0F / 120);
  series = (series * rest) + (1.0F / 24);
  series = (series * rest) + (1.0F / 6);
  series = (series * rest) + 0.5F;
  return {(((series * rest) + 1) * rest) + 1, n};
}

ETUDE_VECTOR_OP Floats exp_or_zero(Floats x) { return to_floats(scaled_exp(larger(x, Floats{} - 100))); }

/// Sets the lanes of `invalid` that hold NaN.
ETUDE_VECTOR_OP Scaled from_log(Floats x, Ints& invalid) {
  invalid |= is_nan(x);
  const Floats least = Floats{} + kLeastLogProb;
  const Scaled power = scaled_exp(larger(x, least));
  return {power.mantissa, x > least ? power.exponent : Ints{} + kZeroExponent};
}

/// Rows of Scaled numbers. Columns -1 and `width` can be read, and are 0.
class Grid {
 public:
  ETUDE_KERNEL Grid(std::int64_t rows, std::int64_t width)
      : stride_(width + 1), mantissas_((rows * stride_) + 1), exponents_((rows * stride_) + 1) {
    for (std::int64_t row = 0; row <= rows; ++row) {
      set(row, -1, false);
    }
  }

  /// Makes one cell 1 or 0.
  ETUDE_VECTOR_OP void set(std::int64_t row, std::int64_t column, bool one) {
    mantissas_.data[place(row, column)] = 1;
    exponents_.data[place(row, column)] = one ? 0 : kZeroExponent;
  }

  ETUDE_VECTOR_OP Scaled at(std::int64_t row, std::int64_t column) const {
    Ints exponent;
    __builtin_memcpy(&exponent, exponents_.data + place(row, column), sizeof(exponent));
    return {load(mantissas_.data + place(row, column)), exponent};
  }

  /// One cell, in every lane.
  ETUDE_VECTOR_OP Scaled spread(std::int64_t row, std::int64_t column) const {
    return {Floats{} + mantissas_.data[place(row, column)], Ints{} + exponents_.data[place(row, column)]};
  }

  ETUDE_VECTOR_OP void put(std::int64_t row, std::int64_t column, const Scaled& values) {
    store(mantissas_.data + place(row, column), values.mantissa);
    __builtin_memcpy(exponents_.data + place(row, column), &values.exponent, sizeof(values.exponent));
  }

 private:
  ETUDE_VECTOR_OP std::int64_t place(std::int64_t row, std::int64_t column) const {
    return (row * stride_) + column + 1;
  }

  std::int64_t stride_;
  Buffer<float> mantissas_;
  Buffer<std::int32_t> exponents_;
};
