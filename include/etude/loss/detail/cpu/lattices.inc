// The forward-backward algorithm for one utterance.

/// CTC's states at a frame: blank u comes before token u, and blank U after the last. Lanes run along u.
struct CtcLattice {
  ETUDE_KERNEL explicit CtcLattice(const LatticeTask& given)
      : task(given),
        width(whole_vectors(task.tokens + 1)),
        p_blank(task.frames, kLanes),
        p_token(task.frames, width),
        blanks(task.frames + 1, width),
        tokens(task.frames + 1, width),
        skips(1, width) {
    for (std::int64_t u = 0; u < width; ++u) {
      skips.set(0, u, u > 0 && u < task.tokens && task.labels[u] != task.labels[u - 1]);
    }
  }

  /// Gives whether the table is free of NaN.
  ETUDE_KERNEL bool read_table() {
    const Buffer<float> picked(width, -kHuge);
    Ints invalid{};
    for (std::int64_t t = 0; t < task.frames; ++t) {
      const float* row = task.table + (t * task.stride);
      for (std::int64_t u = 0; u < task.tokens; ++u) {
        picked.data[u] = row[task.labels[u]];
      }
      p_blank.put(t, 0, from_log(Floats{} + row[0], invalid));
      for (std::int64_t u = 0; u < width; u += kLanes) {
        p_token.put(t, u, from_log(load(picked.data + u), invalid));
      }
    }
    return !any_lane(invalid);
  }

  /// Row t + 1 gets the probability of being in each state after frame t. Returns the transcript's probability.
  ETUDE_KERNEL Scaled forward() {
    for (std::int64_t u = 0; u < width; ++u) {
      blanks.set(0, u, u == 0);
      tokens.set(0, u, false);
    }
    for (std::int64_t t = 0; t < task.frames; ++t) {
      for (std::int64_t u = 0; u < width; u += kLanes) {
        const Scaled blank = blanks.at(t, u);
        const Scaled before = tokens.at(t, u - 1);
        const Scaled to_token = plus(plus(tokens.at(t, u), blank), times(before, skips.at(0, u)));
        blanks.put(t + 1, u, normalized(times(plus(blank, before), p_blank.at(t, 0))));
        tokens.put(t + 1, u, normalized(times(to_token, p_token.at(t, u))));
      }
    }
    return normalized(plus(blanks.spread(task.frames, task.tokens), tokens.spread(task.frames, task.tokens - 1)));
  }

  /// Only one row of backward probabilities is needed at a time: each cell is read before it is overwritten.
  ETUDE_KERNEL void backward(const Scaled& total) const {
    const Scaled share = reciprocal(total);
    Grid later_blanks(1, width);
    Grid later_tokens(1, width);
    for (std::int64_t u = 0; u < width; ++u) {
      later_blanks.set(0, u, u == task.tokens);
      later_tokens.set(0, u, false);
    }
    const Buffer<float> taken(width, 0);
    for (std::int64_t t = task.frames - 1; t >= 0; --t) {
      Floats on_blanks{};
      for (std::int64_t u = 0; u < width; u += kLanes) {
        const Scaled token = later_tokens.at(0, u);
        const Scaled after_blank = plus(later_blanks.at(0, u), token);
        const Scaled after_token =
            plus(plus(token, later_blanks.at(0, u + 1)), times(later_tokens.at(0, u + 1), skips.at(0, u + 1)));
        on_blanks += to_floats(times(times(blanks.at(t + 1, u), after_blank), share));
        store(taken.data + u, to_floats(times(times(tokens.at(t + 1, u), after_token), share)));
        later_blanks.put(0, u, normalized(times(after_blank, p_blank.at(t, 0))));
        later_tokens.put(0, u, normalized(times(after_token, p_token.at(t, u))));
      }
      float* row = task.occupancy + (t * task.stride);
      row[0] = sum_in_order(on_blanks);
      for (std::int64_t u = 0; u < task.tokens; ++u) {
        row[task.labels[u]] += taken.data[u];
      }
    }
  }

  LatticeTask task;
  std::int64_t width;
  Grid p_blank, p_token, blanks, tokens;
  /// 1 where token u may follow token u - 1 with no blank between them.
  Grid skips;
};

/// Row n holds the nodes of frame n - u and context u, none of which depends on another. Lanes run along u. An
/// alignment ends at context U of the frame after the last.
struct TransducerLattice {
  ETUDE_KERNEL explicit TransducerLattice(const LatticeTask& given)
      : task(given),
        width(whole_vectors(task.tokens + 1)),
        rows(task.frames + task.tokens),
        p_blank(rows, width),
        p_token(rows, width),
        reached(rows + 1, width) {}

  ETUDE_KERNEL std::int64_t first_of(std::int64_t n) const { return n < task.frames ? 0 : n - task.frames + 1; }
  ETUDE_KERNEL std::int64_t last_of(std::int64_t n) const { return n < task.tokens ? n : task.tokens; }
  ETUDE_KERNEL std::int64_t place(std::int64_t n, std::int64_t u) const { return ((n - u) * task.stride) + (2 * u); }

  ETUDE_KERNEL bool read_table() {
    const Buffer<float> blank(width, -kHuge);
    const Buffer<float> token(width, -kHuge);
    Ints invalid{};
    for (std::int64_t n = 0; n < rows; ++n) {
      for (std::int64_t u = first_of(n); u <= last_of(n); ++u) {
        blank.data[u] = task.table[place(n, u)];
        token.data[u] = u < task.tokens ? task.table[place(n, u) + 1] : -kHuge;
      }
      for (std::int64_t u = 0; u < width; u += kLanes) {
        p_blank.put(n, u, from_log(load(blank.data + u), invalid));
        p_token.put(n, u, from_log(load(token.data + u), invalid));
        store(blank.data + u, Floats{} - kHuge);
        store(token.data + u, Floats{} - kHuge);
      }
    }
    return !any_lane(invalid);
  }

  ETUDE_KERNEL Scaled forward() {
    for (std::int64_t u = 0; u < width; ++u) {
      reached.set(0, u, u == 0);
    }
    for (std::int64_t n = 0; n < rows; ++n) {
      for (std::int64_t u = 0; u < width; u += kLanes) {
        const Scaled by_token = times(reached.at(n, u - 1), p_token.at(n, u - 1));
        reached.put(n + 1, u, normalized(plus(times(reached.at(n, u), p_blank.at(n, u)), by_token)));
      }
    }
    return reached.spread(rows, task.tokens);
  }

  ETUDE_KERNEL void backward(const Scaled& total) const {
    const Scaled share = reciprocal(total);
    Grid later(1, width);
    for (std::int64_t u = 0; u < width; ++u) {
      later.set(0, u, u == task.tokens);
    }
    const Buffer<float> blank(width, 0);
    const Buffer<float> token(width, 0);
    for (std::int64_t n = rows - 1; n >= 0; --n) {
      for (std::int64_t u = 0; u < width; u += kLanes) {
        const Scaled by_blank = times(p_blank.at(n, u), later.at(0, u));
        const Scaled by_token = times(p_token.at(n, u), later.at(0, u + 1));
        const Scaled here = times(reached.at(n, u), share);
        store(blank.data + u, to_floats(times(here, by_blank)));
        store(token.data + u, to_floats(times(here, by_token)));
        later.put(0, u, normalized(plus(by_blank, by_token)));
      }
      for (std::int64_t u = first_of(n); u <= last_of(n); ++u) {
        task.occupancy[place(n, u)] = blank.data[u];
        task.occupancy[place(n, u) + 1] = token.data[u];
      }
    }
  }

  LatticeTask task;
  std::int64_t width;
  std::int64_t rows;
  Grid p_blank, p_token, reached;
};

template <class Lattice>
ETUDE_KERNEL float align(const LatticeTask& task) {
  Lattice lattice(task);
  if (!lattice.read_table()) {
    return kNan;
  }
  const Scaled total = lattice.forward();
  const double log_total = __builtin_log(total.mantissa[0]) + (total.exponent[0] * std::numbers::ln2);
  if (log_total < kLeastLogProb) {
    return kInfinity;
  }
  if (task.occupancy != nullptr) {
    lattice.backward(total);
  }
  return static_cast<float>(0 - log_total);
}
