// Reads gzipped files.
#pragma once

#include <array>
#include <filesystem>
#include <streambuf>

#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/zlib.hpp"

namespace etude::detail {

class GzipBuffer final : public std::streambuf {
 public:
  /// Text shrinks by 5 to 30 times, and a file that is built to fill the memory by 1,000.
  static constexpr std::int64_t kMaxRatio = 200;
  static constexpr std::int64_t kFreeBytes = std::int64_t{64} << 20U;

  explicit GzipBuffer(const std::filesystem::path& path)
      : name_(path.string()), file_(zlib<void*(const char*, const char*)>("gzopen")(path.c_str(), "rbe")) {
    if (file_ == nullptr) {
      throw InputError("cannot open " + name_ + ": check the path");
    }
  }

  GzipBuffer(const GzipBuffer&) = delete;
  GzipBuffer& operator=(const GzipBuffer&) = delete;
  ~GzipBuffer() override { zlib<int(void*)>("gzclose")(file_); }

  /// How much of the file has been read.
  std::int64_t packed_bytes() const { return zlib<off_t(void*)>("gzoffset")(file_); }

 protected:
  int_type underflow() override {
    const int count = zlib<int(void*, void*, unsigned)>("gzread")(file_, block_.data(), block_.size());
    int fault = 0;
    zlib<const char*(void*, int*)>("gzerror")(file_, &fault);
    if (count < 0 || fault != 0) {
      throw Damaged(name_ + " is a gzip file that is damaged or cut short: copy or compress it again");
    }
    unpacked_ += count;
    if (unpacked_ > kFreeBytes + (kMaxRatio * packed_bytes())) {
      throw InputError(
          concat(name_, " unpacks to over ", kMaxRatio, " times its size: if it is real, gunzip it first"));
    }
    setg(block_.data(), block_.data(), block_.data() + count);
    return count > 0 ? traits_type::to_int_type(block_[0]) : traits_type::eof();
  }

 private:
  template <class Function>
  Function* zlib(const char* name) const {
    auto* function = zlib_function<Function>(name);
    if (function == nullptr) {
      throw InputError(name_ + " is gzipped, and libz.so.1 is not installed: install zlib, or gunzip the file");
    }
    return function;
  }

  std::string name_;
  void* file_;
  std::int64_t unpacked_ = 0;
  std::array<char, 1U << 16U> block_{};
};

}  // namespace etude::detail
