// The definitions for etude/data/features.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "etude/data/features.hpp"
#include "etude/formats/detail/stored_matrix.hpp"

namespace etude {

namespace detail {

inline at::Tensor read_values(const InputFile& file, std::uint64_t offset, at::IntArrayRef shape, MatrixCoding coding) {
  constexpr std::array dtypes{at::kHalf, at::kFloat, at::kDouble, at::kByte, at::kShort, at::kByte};
  const at::Tensor values = torch::empty(shape, dtypes.at(static_cast<std::size_t>(coding)));
  file.read_into(values.data_ptr(), offset, values.nbytes());
  return (coding == MatrixCoding::uint16 ? values.to(at::kInt).bitwise_and(0xffff) : values).to(at::kFloat);
}

/// A column's bytes 0, 64, 192 and 255 stand for its percentiles 0, 25, 75 and 100, with straight lines between them.
inline at::Tensor from_percentiles(const InputFile& file, const StoredMatrix& matrix, const at::Tensor& bytes) {
  const at::Tensor marks =
      read_values(file, matrix.data - (8 * matrix.columns), {bytes.size(1), 4}, MatrixCoding::uint16).t() *
          (matrix.range / 65535) +
      matrix.minimum;
  return marks[0] + (marks[1] - marks[0]) * bytes.clamp_max(64) / 64 +
         (marks[2] - marks[1]) * (bytes - 64).clamp(0, 128) / 128 +
         (marks[3] - marks[2]) * (bytes - 192).clamp_min(0) / 63;
}

inline at::Tensor read_rows(const InputFile& file, const StoredMatrix& matrix, std::int64_t first, std::int64_t count) {
  const auto columns = static_cast<std::int64_t>(matrix.columns);
  at::Tensor values =
      matrix.column_major
          ? read_values(file, matrix.data, {columns, static_cast<std::int64_t>(matrix.rows)}, matrix.coding)
                .t()
                .narrow(0, first, count)
                .contiguous()
          : read_values(file, matrix.data + (first * columns * matrix.value_bytes()), {count, columns}, matrix.coding);
  if (matrix.coding == MatrixCoding::percentiles) {
    return from_percentiles(file, matrix, values);
  }
  if (matrix.coding == MatrixCoding::uint8 || matrix.coding == MatrixCoding::uint16) {
    return values * (matrix.range / (matrix.coding == MatrixCoding::uint8 ? 255.0F : 65535.0F)) + matrix.minimum;
  }
  return values;
}

/// Power grows with the square of the samples, which Kaldi takes as 16-bit numbers.
inline at::Tensor on_kaldi_scale(const InputFile& file, const at::Tensor& filterbanks) {
  constexpr double loudest = 8;  // white noise at full scale has a mean below this
  if (filterbanks.mean().item<double>() > loudest) {
    file.fail(
        "its values are too large for Lhotse's filterbanks, and seem to be Kaldi's: name Kaldi's feats.scp, or set "
        R"(the "type" of the cuts' features to "kaldi")");
  }
  return filterbanks + 2 * std::log(32768.0);
}

}  // namespace detail

ETUDE_INLINE at::Tensor read_features(const Utterance& utterance) {
  const detail::InputFile file(utterance.audio_path(), utterance.offset, utterance.bytes);
  const std::uint64_t wanted = utterance.num_frames;
  const detail::StoredMatrix matrix =
      utterance.kind == SourceKind::raw_features
          ? detail::checked(
                file, {.rows = wanted, .columns = file.size() / sizeof(float) / std::max<std::uint64_t>(1, wanted)})
          : detail::stored_matrix(file);
  const std::uint64_t left = matrix.rows - std::min<std::uint64_t>(matrix.rows, utterance.first_frame);
  if (left == 0 || wanted > left + 1) {
    file.fail(
        detail::concat("it has ", matrix.rows, " frames, and ends before the utterance does: correct the manifest"));
  }
  at::Tensor features =
      detail::read_rows(file, matrix, utterance.first_frame, wanted > 0 ? std::min(wanted, left) : left);
  if (!features.isfinite().all().item<bool>()) {
    file.fail("it has values that are not finite: compute the features again");
  }
  if (utterance.unit_scale) {
    features = detail::on_kaldi_scale(file, features);
  }
  // Rounding may ask for one frame more than there is, and Lhotse then repeats the last.
  return wanted > left ? torch::cat({features, features.narrow(0, -1, 1)}) : features;
}

}  // namespace etude
