// The outputs of some batches, checked as they come and summed once they have reached the host.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/agreement.hpp"
#include "etude/core/batch_note.hpp"
#include "etude/core/device.hpp"
#include "etude/core/error.hpp"
#include "etude/core/meter.hpp"
#include "etude/loop/readback.hpp"

namespace etude::detail {

inline void require_scalar(const Number& number, const std::string& what, const BatchNote& note) {
  if (number.is_tensor() && !number.tensor().defined()) {
    throw Error(concat("the model returned no ", what, " for ", note.describe(), ": set it in the StepOutput"));
  }
  if (number.is_tensor() && number.tensor().numel() != 1) {
    throw Error(concat("the model's ", what, " for ", note.describe(), " has shape ", number.tensor().sizes(),
                       ", but it must be one number: reduce it, as with .mean() or .sum()"));
  }
}

inline double checked_weight(double weight, const BatchNote& note) {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(concat("the model's weight for ", note.describe(), " is ", weight,
                       ": return the number of utterances, tokens or frames that the loss is a mean over"));
  }
  return weight;
}

/// The step's weight, unless reading it would wait for a device.
inline std::optional<double> known_weight(const StepOutput& output, const BatchNote& note) {
  require_scalar(output.weight, "weight", note);
  if (output.weight.is_tensor() && is_asynchronous(output.weight.tensor().device())) {
    return std::nullopt;
  }
  return checked_weight(output.weight.value(), note);
}

class Tally {
 public:
  explicit Tally(at::Device device) : numbers_(device) {}

  /// Records a batch that was not run.
  void add(BatchNote note) { batches_.push_back({.note = std::move(note), .weight = numbers_.add(0)}); }

  void add(BatchNote note, const StepOutput& output) {
    const std::optional<double> weight = known_weight(output, note);
    Entry entry{.weight = numbers_.add(weight ? Number(*weight) : output.weight)};
    if (output.loss.defined()) {
      entry.figures.push_back(figure("loss", output.loss, note));
    }
    for (const auto& [name, stat] : output.stats) {
      if (!stat.value().is_tensor() || stat.value().tensor().defined()) {
        entry.figures.push_back(figure(name == "loss" && output.loss.defined() ? "stats/loss" : name, stat, note));
      }
    }
    entry.note = std::move(note);
    batches_.push_back(std::move(entry));
  }

  std::size_t size() const { return batches_.size(); }
  Readback& numbers() { return numbers_; }
  const Readback& numbers() const { return numbers_; }

  /// Waits for the numbers that were sent, and checks the weights that the host had not seen.
  void wait(const World& world) {
    numbers_.wait();
    require_intact(world);
    for (const Entry& batch : batches_) {
      checked_weight(numbers_[batch.weight], batch.note);
    }
  }

  /// The sums, after `wait`. `keep(name, note)` is asked about each value that is not finite.
  template <class Keep>
  Meter sum(const Keep& keep) const {
    Meter meter;
    for (const Entry& batch : batches_) {
      const double weight = numbers_[batch.weight];
      meter.weight += weight;
      meter.utterances += batch.note.utterances.value_or(std::llround(weight));
      meter.frames += batch.note.frames;
      meter.padded_frames += batch.note.padded_frames;
      for (const Figure& figure : batch.figures) {
        const double value = numbers_[figure.value];
        const Mean part =
            figure.denominator ? Mean{value, numbers_[*figure.denominator]} : Mean{value * weight, weight};
        if ((figure.denominator || weight != 0) && (std::isfinite(part.sum) || keep(figure.name, batch.note))) {
          meter.means[figure.name].add(part);
        }
      }
    }
    return meter;
  }

  /// "batch 3 (a, b); batch 4 (c)"
  std::string describe() const {
    std::string text;
    for (const Entry& batch : batches_) {
      text += (text.empty() ? "" : "; ") + batch.note.describe();
    }
    return text;
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> keys;
    for (const Entry& batch : batches_) {
      keys.insert(keys.end(), batch.note.keys.begin(), batch.note.keys.end());
    }
    return keys;
  }

  std::vector<Reject> unreadable() const {
    std::vector<Reject> all;
    for (const Entry& batch : batches_) {
      all.insert(all.end(), batch.note.unreadable.begin(), batch.note.unreadable.end());
    }
    return all;
  }

 private:
  struct Figure {
    std::string name{};
    Readback::Slot value = 0;
    std::optional<Readback::Slot> denominator{};
  };

  struct Entry {
    BatchNote note{};
    Readback::Slot weight = 0;
    std::vector<Figure> figures{};
  };

  Figure figure(const std::string& name, const Stat& stat, const BatchNote& note) {
    require_scalar(stat.value(), name, note);
    Figure figure{.name = name, .value = numbers_.add(stat.value())};
    if (const auto& denominator = stat.denominator()) {
      require_scalar(*denominator, "denominator of " + name, note);
      figure.denominator = numbers_.add(*denominator);
    }
    return figure;
  }

  Readback numbers_;
  std::vector<Entry> batches_;
};

}  // namespace etude::detail
