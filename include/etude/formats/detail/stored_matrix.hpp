// Matrices of features as Kaldi and NumPy store them.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// How a matrix's values are coded.
enum class MatrixCoding : std::uint8_t {
  float16,
  float32,
  float64,
  uint8,        ///< Kaldi's CM3: 255 even steps over `range`
  uint16,       ///< Kaldi's CM2: 65,535 such steps
  percentiles,  ///< Kaldi's CM: four percentiles for each column, and then a byte for each value
};

/// A matrix's header. The offsets count from the start of the InputFile.
struct StoredMatrix {
  MatrixCoding coding = MatrixCoding::float32;
  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
  std::uint64_t data = 0;
  bool column_major = false;
  float minimum = 0;
  float range = 0;

  std::uint64_t value_bytes() const { return std::array{2, 4, 8, 1, 2, 1}.at(static_cast<std::size_t>(coding)); }
  std::uint64_t end() const { return data + (rows * columns * value_bytes()); }
};

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
inline constexpr std::string_view kKaldiMagic{"\0B", 2};

/// The sizes come from a header, so they are checked against the file before anything is allocated.
inline StoredMatrix checked(const InputFile& file, const StoredMatrix& matrix) {
  constexpr std::uint64_t most = std::uint64_t{1} << 28U;
  file.expect(matrix.rows <= most && matrix.columns <= most, "the matrix's header");
  if (matrix.rows == 0 || matrix.columns == 0) {
    file.fail("the matrix is empty: compute the features again");
  }
  file.expect(matrix.end() <= file.size(), "the matrix");
  return matrix;
}

inline StoredMatrix kaldi_matrix(const InputFile& file, std::uint64_t at) {
  const std::string head = file.read_up_to(at, 22);
  const std::string type = head.substr(2, head.find(' ') - 2);
  const bool plain = type == "FM" || type == "DM";
  if (!plain && type != "CM" && type != "CM2" && type != "CM3") {
    file.fail(concat("what Kaldi has stored at byte ", at, " is no matrix: name the scp file of the features"));
  }
  const std::size_t sizes = type.size() + 3;
  const std::size_t length = sizes + (plain ? 10 : 16);
  file.expect(head.size() >= length, "the matrix's header");
  if (plain) {  // each size has a byte before it that gives its width
    return checked(file, {.coding = type == "FM" ? MatrixCoding::float32 : MatrixCoding::float64,
                          .rows = number_at<std::uint32_t>(head, sizes + 1),
                          .columns = number_at<std::uint32_t>(head, sizes + 6),
                          .data = at + length});
  }
  StoredMatrix matrix{.coding = type == "CM2" ? MatrixCoding::uint16 : MatrixCoding::uint8,
                      .rows = number_at<std::uint32_t>(head, sizes + 8),
                      .columns = number_at<std::uint32_t>(head, sizes + 12),
                      .data = at + length,
                      .minimum = number_at<float>(head, sizes),
                      .range = number_at<float>(head, sizes + 4)};
  if (type == "CM") {
    matrix.coding = MatrixCoding::percentiles;
    matrix.column_major = true;
    matrix.data += 8 * matrix.columns;
  }
  return checked(file, matrix);
}

/// The header is the text of a Python dictionary, which NumPy always writes in one form.
inline StoredMatrix npy_matrix(const InputFile& file, std::uint64_t at) {
  const std::string head = file.read(at, 12, "its header");
  const bool wide = head[6] != 1;
  const std::uint64_t length = wide ? number_at<std::uint32_t>(head, 8) : number_at<std::uint16_t>(head, 8);
  file.expect(length <= 0xffff, "its header");
  const std::uint64_t start = at + (wide ? 12 : 10);
  std::string text = file.read(start, length, "its header");
  std::erase(text, ' ');
  const auto value_of = [&](const std::string& key) {
    const std::size_t found = text.find("'" + key + "':");
    file.expect(found != std::string::npos, "its header");
    return std::string_view(text).substr(found + key.size() + 3);
  };
  StoredMatrix matrix{.data = start + length, .column_major = value_of("fortran_order").starts_with("True")};
  const std::string_view type = value_of("descr").substr(0, 5);
  if (type == "'<f2'" || type == "'<f8'") {
    matrix.coding = type == "'<f2'" ? MatrixCoding::float16 : MatrixCoding::float64;
  } else if (type != "'<f4'") {
    file.fail("its values are not little-endian floats: save it again with astype('float32')");
  }
  std::string_view shape = value_of("shape");
  for (const auto& [before, size] : {std::pair{'(', &matrix.rows}, {',', &matrix.columns}}) {
    const char* first = shape.starts_with(before) ? &shape.front() + 1 : nullptr;
    const auto [stop, fault] = std::from_chars(first, first != nullptr ? &shape.back() : nullptr, *size);
    shape = fault == std::errc() ? shape.substr(stop - first + 1) : "";
  }
  if (!shape.starts_with(')')) {
    file.fail("its shape is not [frames, values]: save it in that shape");
  }
  return checked(file, matrix);
}

/// The matrix of either kind that starts at byte `at`.
inline StoredMatrix stored_matrix(const InputFile& file, std::uint64_t at = 0) {
  const std::string magic = file.read(at, kNpyMagic.size(), "the matrix");
  if (magic != kNpyMagic && !magic.starts_with(kKaldiMagic)) {
    file.fail("it is neither a NumPy file nor a binary matrix of Kaldi's: save the features as one of those");
  }
  return magic == kNpyMagic ? npy_matrix(file, at) : kaldi_matrix(file, at);
}

}  // namespace etude::detail
