// What each row kernel is given: plain structs, which a GPU could take as they are.
//
// A kernel is called for one `row`. The rows of one `part` run in turn, and add to that part's row of any column sums.
#pragma once

#include <cstdint>
#include <limits>
#include <numbers>

#include "etude/kernels/activation.hpp"

namespace etude::detail::kernels {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

enum class Dtype : std::uint8_t { float32, bfloat16, float16 };

/// Rows whose elements are adjacent. Without data, the array is absent.
struct Array {
  void* data = nullptr;
  std::int64_t stride = 0;
  Dtype dtype = Dtype::float32;
};

struct Row {
  void* data;
  std::int64_t size;
  Dtype dtype;
};

/// The odd factors of dropout's hash. Changing one changes every run.
inline constexpr std::uint32_t kHashFactor1 = 0x9e3779b1U;
inline constexpr std::uint32_t kHashFactor2 = 0x21f0aaadU;
inline constexpr std::uint32_t kHashFactor3 = 0x735a2d97U;

/// One call of dropout. An element is dropped if the upper 31 bits of its hash are below the threshold.
struct Mask {
  std::uint32_t key_low = 0;
  std::uint32_t key_high = 0;
  std::uint32_t threshold = 0;
  float scale = 1;
};

struct ActivationTask {
  std::int64_t width = 0;
  /// The last row ends with these.
  std::int64_t elements = 0;
  Activation activation = Activation::identity;
  /// That of all arrays but the bias and its gradients, which are fp32.
  Dtype dtype = Dtype::float32;
  Mask mask{};
  Array x{};
  Array bias{};
  Array out{};
  Array grad{};
  Array x_grad{};
  Array bias_grads{};
};

struct LayerNormTask {
  std::int64_t width = 0;
  Mask mask{};
  float scale = 1;
  float eps = 0;
  Array residual{};
  Array branch{};
  Array sum{};
  Array weight{};
  Array bias{};
  Array out{};
  /// Each row's mean, and the reciprocal of its deviation.
  float* statistics = nullptr;
  Array sum_grad{};
  Array weight_grads{};
  Array bias_grads{};
};

/// For some queries of one head. All its arrays are fp32.
struct SoftmaxTask {
  std::int64_t width = 0;
  std::int64_t first_query = 0;
  /// The index of the first weight, for the mask.
  std::int64_t first_element = 0;
  Mask mask{};
  float scale = 1;
  bool is_causal = false;
  Array scores{};
  Array shifted{};
  Array bias{};
  Array grad{};
  Array shifted_grad{};
};

struct GateTask {
  std::int64_t width = 0;
  bool glu = false;
  const float* frame_mask = nullptr;
  Array x{};
  /// In fp32.
  Array out{};
  Array x_grad{};
};

struct DepthwiseTask {
  std::int64_t width = 0;
  std::int64_t taps = 0;
  std::int64_t frames = 0;
  std::int64_t out_frames = 0;
  /// Before the first frame. It may be negative.
  std::int64_t padding = 0;
  const float* frame_mask = nullptr;
  /// These three are fp32. The weight has a row for each tap.
  Array x{};
  Array weight{};
  Array bias{};
  Array out{};
};

/// One direction of a convolution.
struct Axis {
  std::int64_t in = 1;
  std::int64_t out = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
};

/// A line is one height of one image, counted through the batch.
struct PatchTask {
  Axis down{};
  Axis across{};
  std::int64_t channels = 0;
  /// The output lines that the patches are for.
  std::int64_t first_line = 0;
  std::int64_t lines = 0;
  std::int64_t first_in_line = 0;
  /// A row for each pixel, with no gaps.
  Array image{};
  Array patches{};
};

}  // namespace etude::detail::kernels
