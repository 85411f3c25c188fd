// The definitions for etude/speech/windows.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <ranges>
#include <utility>

#include "etude/speech/detail/quiet_cut.hpp"
#include "etude/speech/windows.hpp"

namespace etude {

namespace detail {

inline WindowOptions check(const WindowOptions& o) {
  require_option(o.whole > 0 && o.whole <= 86400, "a whole recording's seconds", o.whole, "above 0, and at most a day");
  require_option(o.longest > 0 && o.longest <= o.whole, "the longest window", o.longest,
                 "above 0, and at most `whole`");
  require_option(o.shortest > 0 && o.shortest <= o.longest, "the shortest window", o.shortest,
                 "above 0, and at most `longest`");
  return o;
}

inline std::int64_t samples_of(double seconds, int rate) {
  return std::max<std::int64_t>(1, std::llround(seconds * rate));
}

/// The first window of more than `longest` frames. What is left is long enough for a model to run on.
inline std::int64_t first_window(const at::Tensor& frames, double per_second, std::int64_t shortest,
                                 std::int64_t longest) {
  const std::int64_t margin = std::min<std::int64_t>(std::llround(per_second), longest / 4);
  const std::int64_t seen = std::min(frames.size(0), longest + margin);
  return quiet_cut(frames.narrow(0, 0, seen), per_second, std::min(shortest, seen - margin), seen - margin);
}

}  // namespace detail

inline WindowOptions WindowOptions::with_length(std::optional<double> seconds) const {
  return seconds ? WindowOptions{*seconds, std::min(shortest, *seconds * 2 / 3), *seconds} : *this;
}

inline WindowOptions WindowOptions::fitted(const Frontend& frontend, std::int64_t max_frames) const {
  const int rate = frontend.sample_rate();
  const std::int64_t wanted = detail::samples_of(detail::check(*this).whole, rate);
  std::int64_t fitting = 1;
  for (std::int64_t beyond = std::min(wanted, frontend.max_samples()) + 1; beyond - fitting > 1;) {
    const std::int64_t middle = (fitting + beyond) / 2;
    (frontend.num_frames(middle) <= max_frames ? fitting : beyond) = middle;
  }
  const double seconds = fitting < wanted ? static_cast<double>(fitting) / rate : whole;
  return seconds < longest ? with_length(seconds) : WindowOptions{seconds, shortest, longest};
}

inline AudioWindows::AudioWindows(Source source, int rate, const WindowOptions& options)
    : source_(std::move(source)), rate_(rate), options_(detail::check(options)) {}

inline AudioWindows::AudioWindows(const Utterance& utterance, int rate, const WindowOptions& options)
    : AudioWindows([reader = std::make_shared<detail::AudioBlocks>(utterance, rate)] { return reader->next(); }, rate,
                   options) {}

inline void AudioWindows::fill(std::int64_t samples) {
  while (source_ && std::ssize(held_) <= samples) {
    const std::vector<float> block = source_();
    held_.insert(held_.end(), block.begin(), block.end());
    if (block.empty()) {
      source_ = nullptr;
    }
  }
}

inline std::optional<std::vector<float>> AudioWindows::next() {
  if (is_over_) {
    return std::nullopt;
  }
  const std::int64_t longest = detail::samples_of(options_.longest, rate_);
  const std::int64_t uncut = is_long_ ? longest : detail::samples_of(options_.whole, rate_);
  fill(uncut + rate_);
  if (std::ssize(held_) <= uncut) {
    is_over_ = true;
    return std::move(held_);
  }
  is_long_ = true;
  const auto end = held_.begin() + detail::first_window(torch::from_blob(held_.data(), {std::ssize(held_), 1}), rate_,
                                                        detail::samples_of(options_.shortest, rate_), longest);
  std::vector<float> window(held_.begin(), end);
  held_.erase(held_.begin(), end);
  return window;
}

inline std::vector<at::Tensor> feature_windows(const at::Tensor& features, const Frontend& frontend,
                                               const WindowOptions& options) {
  const auto frames_in = [&](double seconds) {
    return std::max<std::int64_t>(1, frontend.num_frames(detail::samples_of(seconds, frontend.sample_rate())));
  };
  if (features.size(0) <= frames_in(detail::check(options).whole)) {
    return {features};
  }
  const std::int64_t longest = frames_in(options.longest);
  const double per_second = static_cast<double>(longest) / options.longest;
  std::vector<at::Tensor> windows{features};
  while (windows.back().size(0) > longest) {
    const at::Tensor rest = windows.back();
    const std::int64_t cut = detail::first_window(rest, per_second, frames_in(options.shortest), longest);
    windows.back() = rest.slice(0, 0, cut);
    windows.push_back(rest.slice(0, cut));
  }
  return windows;
}

}  // namespace etude
