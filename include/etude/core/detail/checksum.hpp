// A 64-bit checksum: XXH64 with seed 0, so that `xxhsum` can confirm it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iomanip>
#include <string>
#include <string_view>

#include "etude/core/detail/bytes.hpp"
#include "etude/core/detail/text.hpp"

namespace etude::detail {

class Checksum {
 public:
  Checksum& add(std::string_view bytes) {
    total_ += bytes.size();
    if (!tail_.empty()) {
      const std::size_t taken = std::min(bytes.size(), kStripe - tail_.size());
      tail_.append(bytes.substr(0, taken));
      bytes.remove_prefix(taken);
      tail_.erase(0, absorb(tail_));
    }
    tail_.append(bytes.substr(absorb(bytes)));
    return *this;
  }

  /// 16 hexadecimal digits.
  std::string text() const { return concat(&std::hex, std::setfill('0'), std::setw(16), value()); }

 private:
  static constexpr std::size_t kStripe = 32;
  static constexpr std::uint64_t kP1 = 0x9E3779B185EBCA87ULL;
  static constexpr std::uint64_t kP2 = 0xC2B2AE3D27D4EB4FULL;
  static constexpr std::uint64_t kP3 = 0x165667B19E3779F9ULL;
  static constexpr std::uint64_t kP4 = 0x85EBCA77C2B2AE63ULL;
  static constexpr std::uint64_t kP5 = 0x27D4EB2F165667C5ULL;

  static std::uint64_t mix(std::uint64_t lane, std::uint64_t word) { return std::rotl(lane + (word * kP2), 31) * kP1; }

  /// Takes in the whole stripes, and gives their length.
  std::size_t absorb(std::string_view bytes) {
    auto [a, b, c, d] = lanes_;
    std::size_t done = 0;
    for (; done + kStripe <= bytes.size(); done += kStripe) {
      a = mix(a, number_at<std::uint64_t>(bytes, done));
      b = mix(b, number_at<std::uint64_t>(bytes, done + 8));
      c = mix(c, number_at<std::uint64_t>(bytes, done + 16));
      d = mix(d, number_at<std::uint64_t>(bytes, done + 24));
    }
    lanes_ = {a, b, c, d};
    return done;
  }

  std::uint64_t value() const {
    std::uint64_t hash = kP5;
    if (total_ >= kStripe) {
      hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) + std::rotl(lanes_[3], 18);
      for (const std::uint64_t lane : lanes_) {
        hash = ((hash ^ mix(0, lane)) * kP1) + kP4;
      }
    }
    hash += total_;
    std::string_view rest = tail_;
    for (; rest.size() >= 8; rest.remove_prefix(8)) {
      hash = (std::rotl(hash ^ mix(0, number_at<std::uint64_t>(rest)), 27) * kP1) + kP4;
    }
    for (; rest.size() >= 4; rest.remove_prefix(4)) {
      hash = (std::rotl(hash ^ (number_at<std::uint32_t>(rest) * kP1), 23) * kP2) + kP3;
    }
    for (const char byte : rest) {
      hash = std::rotl(hash ^ (static_cast<unsigned char>(byte) * kP5), 11) * kP1;
    }
    hash = (hash ^ (hash >> 33U)) * kP2;
    hash = (hash ^ (hash >> 29U)) * kP3;
    return hash ^ (hash >> 32U);
  }

  std::array<std::uint64_t, 4> lanes_{kP1 + kP2, kP2, 0, 0 - kP1};
  std::uint64_t total_ = 0;
  std::string tail_;
};

}  // namespace etude::detail
