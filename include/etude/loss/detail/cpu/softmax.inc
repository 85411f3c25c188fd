// The softmax of one row of logits.

ETUDE_KERNEL void softmax(float* row, std::int64_t size, const std::int64_t* columns, std::int64_t count,
                          float* picked) {
  const std::int64_t whole = size - (size % kLanes);
  Floats tail = Floats{} - kInfinity;
  __builtin_memcpy(&tail, row + whole, (size - whole) * sizeof(float));
  Floats maxima = tail;
  for (std::int64_t i = 0; i < whole; i += kLanes) {
    maxima = larger(maxima, load(row + i));
  }
  const float most = largest_lane(maxima);
  for (std::int64_t i = 0; i < count; ++i) {
    picked[i] = row[columns[i]] - most;
  }

  Ints invalid = is_nan(tail - most);
  tail = exp_or_zero(tail - most);
  Floats sums = tail;
  for (std::int64_t i = 0; i < whole; i += kLanes) {
    const Floats shifted = load(row + i) - most;
    const Floats powers = exp_or_zero(shifted);
    invalid |= is_nan(shifted);
    sums += powers;
    store(row + i, powers);
  }
  const float sum = any_lane(invalid) ? kNan : sum_in_order(sums);
  const float share = 1 / sum;
  for (std::int64_t i = 0; i < whole; i += kLanes) {
    store(row + i, load(row + i) * share);
  }
  tail *= share;
  __builtin_memcpy(row + whole, &tail, (size - whole) * sizeof(float));
  const float log_sum = __builtin_logf(sum);
  for (std::int64_t i = 0; i < count; ++i) {
    picked[i] -= log_sum;
  }
}
