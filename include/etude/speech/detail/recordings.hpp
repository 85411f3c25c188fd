// What the two ways in which a SpeechDataset holds its utterances have in common.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "etude/data/features.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/detail/batch_maker.hpp"
#include "etude/speech/frontend.hpp"

namespace etude::detail {

/// SpeechDataset's methods.
class Recordings {
 public:
  virtual ~Recordings() = default;

  virtual const std::vector<WeightedCorpus>& corpora() const = 0;
  virtual void for_each(const std::function<void(const Utterance&)>& visit, std::size_t at_most) const = 0;
  virtual Cmvn cmvn() const = 0;
  virtual std::vector<Notice> notices() const = 0;
  virtual SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const = 0;
  virtual Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const = 0;
};

/// Calls `read`, and starts the message of any InputError with the manifest's line.
template <class Read>
auto naming_line(const Utterance& utterance, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError((utterance.file ? utterance.where() + ": " : "") + error.what());
  }
}

/// The same for a loader, which can go on without the utterance.
template <class Read>
auto or_unreadable(std::size_t index, const Utterance& utterance, const Read& read) {
  try {
    return naming_line(utterance, read);
  } catch (const InputError& error) {
    throw UnreadableUtterance(index, utterance.key, error.what());
  }
}

/// Whether so many frames of 10 ms are more than the front end takes, at the slowest speed.
inline bool is_too_long(std::int64_t source_len, const Frontend& frontend, const std::vector<double>& speeds) {
  const double most = static_cast<double>(frontend.max_samples()) * (speeds.empty() ? 1 : std::ranges::min(speeds));
  return static_cast<double>(source_len * frontend.sample_rate()) / 100 > most;
}

/// The sums behind a Cmvn.
class FeatureStatistics {
 public:
  void add(const at::Tensor& features) {
    frames_ += features.size(0);
    const at::Tensor exact = features.to(at::kDouble);
    sums_ = sums_ + torch::stack({exact.sum(0), exact.square().sum(0)});
  }

  void note_fault(const std::string& fault) { first_fault_ = first_fault_.empty() ? fault : first_fault_; }

  Cmvn cmvn() const {
    if (frames_ == 0) {
      throw InputError("no training recording can be read. The first: " + first_fault_);
    }
    const auto listed = [](const at::Tensor& tensor) {
      const at::Tensor values = tensor.to(at::kFloat);
      return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
    };
    const at::Tensor mean = sums_[0] / frames_;
    return {listed(mean), listed((sums_[1] / frames_ - mean.square()).clamp_min(1e-4).sqrt())};
  }

 private:
  std::string first_fault_;
  std::int64_t frames_ = 0;
  at::Tensor sums_ = torch::zeros({}, at::kDouble);  // of the values, and of their squares
};

}  // namespace etude::detail
