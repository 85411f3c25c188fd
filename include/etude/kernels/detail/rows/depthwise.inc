// A depthwise convolution over time, on rows that are frames, with the gate before it.

/// out = x x sigmoid(x's second half) x the frame's mask. Either factor may be absent.
ETUDE_KERNEL void gate(const GateTask& given, std::int64_t row, std::int64_t /*part*/) {
  const GateTask task = given;
  const Row x = row_of(task.x, row, task.width);
  const Row gates = row_of(task.x, row, task.width, task.glu ? task.width : 0);
  const Row out = floats_of(task.out, row, task.width);
  const float factor = task.frame_mask != nullptr ? task.frame_mask[row] : 1;
  for (std::int64_t i = 0; i < task.width; i += kLanes) {
    store(out, i, (task.glu ? load(x, i) * sigmoid(load(gates, i)) : load(x, i)) * factor);
  }
}

/// `out` is the result's gradient.
ETUDE_KERNEL void glu_backward(const GateTask& given, std::int64_t row, std::int64_t /*part*/) {
  const GateTask task = given;
  for (std::int64_t i = 0; i < task.width; i += kLanes) {
    const Floats open = sigmoid(load(row_of(task.x, row, task.width, task.width), i));
    const Floats gradient = load(floats_of(task.out, row, task.width), i) * open;
    store(row_of(task.x_grad, row, task.width), i, gradient);
    store(row_of(task.x_grad, row, task.width, task.width), i,
          gradient * load(row_of(task.x, row, task.width), i) * (1 - open));
  }
}

/// The taps of one output frame that fall inside its utterance, and the input row that tap 0 would read.
struct Taps {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t first_row;
};

ETUDE_VECTOR_OP Taps taps_of(const DepthwiseTask& task, std::int64_t row) {
  const std::int64_t first = (row % task.out_frames) - task.padding;
  return {most(0, -first), least(task.taps, task.frames - first), (row / task.out_frames * task.frames) + first};
}

/// With the taps reversed, it also gives the input's gradient.
ETUDE_KERNEL void depthwise(const DepthwiseTask& given, std::int64_t row, std::int64_t /*part*/) {
  const DepthwiseTask task = given;
  const Taps taps = taps_of(task, row);
  const float factor = task.frame_mask != nullptr ? task.frame_mask[row] : 1;
  for (std::int64_t i = 0; i < task.width; i += kLanes) {
    Floats sum = load_or(floats_of(task.bias, 0, task.width), i, 0);
    for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
      sum += load(floats_of(task.x, taps.first_row + tap, task.width), i) *
             load(floats_of(task.weight, tap, task.width), i);
    }
    store(row_of(task.out, row, task.width), i, sum * factor);
  }
}

/// `out` is the result's gradient. `weight` and `bias` get each part's sums.
ETUDE_KERNEL void depthwise_weight_backward(const DepthwiseTask& given, std::int64_t row, std::int64_t part) {
  const DepthwiseTask task = given;
  const Taps taps = taps_of(task, row);
  for (std::int64_t i = 0; i < task.width; i += kLanes) {
    const Floats gradient = load(floats_of(task.out, row, task.width), i);
    add_if_present(floats_of(task.bias, part, task.width), i, gradient);
    for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
      add_if_present(floats_of(task.weight, (part * task.taps) + tap, task.width), i,
                     gradient * load(floats_of(task.x, taps.first_row + tap, task.width), i));
    }
  }
}
