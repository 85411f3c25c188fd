// The CPU's loads and stores: a vector of floats from a row of any dtype and length, and back.

using Halves [[gnu::vector_size(kLanes * sizeof(std::uint16_t))]] = std::uint16_t;

template <class T>
using VectorOf = std::conditional_t<std::is_same_v<T, float>, Floats, Halves>;

#if ETUDE_LANES == 16
template <class T>
ETUDE_VECTOR_OP VectorOf<T> load_part(const T* from, std::int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_maskz_loadu_ps((1U << count) - 1, from);
  } else {
    return __builtin_bit_cast(Halves, _mm256_maskz_loadu_epi16((1U << count) - 1, from));
  }
}

ETUDE_VECTOR_OP void store_part(float* to, std::int64_t count, Floats values) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, values);
}

ETUDE_VECTOR_OP void store_part(std::uint16_t* to, std::int64_t count, Halves values) {
  _mm256_mask_storeu_epi16(to, (1U << count) - 1, __builtin_bit_cast(__m256i, values));
}

ETUDE_VECTOR_OP Words widened(Halves values) {
  return __builtin_bit_cast(Words, _mm512_cvtepu16_epi32(__builtin_bit_cast(__m256i, values)));
}

ETUDE_VECTOR_OP Halves narrowed(Words values) {
  return __builtin_bit_cast(Halves, _mm512_cvtepi32_epi16(__builtin_bit_cast(__m512i, values)));
}

ETUDE_VECTOR_OP Floats from_float16(Halves values) { return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, values)); }
ETUDE_VECTOR_OP Halves to_float16(Floats values) {
  return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
#else
template <class T>
ETUDE_VECTOR_OP VectorOf<T> load_part(const T* from, std::int64_t count) {
  VectorOf<T> part{};
  __builtin_memcpy(&part, from, count * sizeof(T));
  return part;
}

template <class T>
ETUDE_VECTOR_OP void store_part(T* to, std::int64_t count, VectorOf<T> values) {
  __builtin_memcpy(to, &values, count * sizeof(T));
}

ETUDE_VECTOR_OP Words widened(Halves values) { return __builtin_convertvector(values, Words); }
ETUDE_VECTOR_OP Halves narrowed(Words values) { return __builtin_convertvector(values, Halves); }
#endif

#if ETUDE_LANES == 8
ETUDE_VECTOR_OP Floats from_float16(Halves values) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, values)); }
ETUDE_VECTOR_OP Halves to_float16(Floats values) {
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#elif ETUDE_LANES == 4
ETUDE_KERNEL Floats from_float16(Halves values) {
  Floats wide{};
  for (std::int64_t i = 0; i < kLanes; ++i) {
    wide[i] = c10::Half(values[i], c10::Half::from_bits());
  }
  return wide;
}

ETUDE_KERNEL Halves to_float16(Floats values) {
  Halves narrow{};
  for (std::int64_t i = 0; i < kLanes; ++i) {
    narrow[i] = c10::Half(values[i]).x;
  }
  return narrow;
}
#endif

/// Rounds to the nearest, and a tie to the even one.
ETUDE_VECTOR_OP Halves to_bfloat16(Floats values) {
#if ETUDE_LANES == 16
  if (kHasBfloat16) {  // only this instruction needs AVX512-BF16, so it is written out
    Halves rounded;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));
    return rounded;
  }
#endif
  const Words bits = to_words(bits_of(values));
  return narrowed((is_nan(values) ? Words{} + 0x7fc00000U : bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

/// The first `count` lanes, which may be more than there are. The others are 0.
template <class T>
ETUDE_VECTOR_OP VectorOf<T> load_first(const T* from, std::int64_t count) {
  if (count < kLanes) [[unlikely]] {
    return load_part(from, count);
  }
  VectorOf<T> whole;
  __builtin_memcpy(&whole, from, sizeof(whole));
  return whole;
}

template <class T>
ETUDE_VECTOR_OP void store_first(T* to, std::int64_t count, VectorOf<T> values) {
  if (count < kLanes) [[unlikely]] {
    store_part(to, count, values);
    return;
  }
  __builtin_memcpy(to, &values, sizeof(values));
}

/// The lanes past the row's end are 0. `column` must be inside the row.
ETUDE_VECTOR_OP Floats load(const Row& row, std::int64_t column) {
  if (row.dtype == Dtype::float32) {
    return load_first(static_cast<const float*>(row.data) + column, row.size - column);
  }
  const Halves halves = load_first(static_cast<const std::uint16_t*>(row.data) + column, row.size - column);
  return row.dtype == Dtype::bfloat16 ? from_bits(to_ints(widened(halves) << 16U)) : from_float16(halves);
}

/// The lanes past the row's end are not written.
ETUDE_VECTOR_OP void store(const Row& row, std::int64_t column, Floats values) {
  if (row.dtype == Dtype::float32) {
    store_first(static_cast<float*>(row.data) + column, row.size - column, values);
    return;
  }
  store_first(static_cast<std::uint16_t*>(row.data) + column, row.size - column,
              row.dtype == Dtype::bfloat16 ? to_bfloat16(values) : to_float16(values));
}

/// For rows of one size, and of any dtypes.
ETUDE_VECTOR_OP void copy(const Row& to, const Row& from) {
  if (to.dtype == from.dtype && to.size > 2 * kLanes) {
    __builtin_memcpy(to.data, from.data, to.size * (to.dtype == Dtype::float32 ? 4 : 2));
    return;
  }
  for (std::int64_t i = 0; i < to.size; i += kLanes) {
    store(to, i, load(from, i));
  }
}
