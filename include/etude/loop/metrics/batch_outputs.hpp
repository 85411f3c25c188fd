// The outputs of some batches, checked as they come and summed once they have reached the host.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/batch_info.hpp"
#include "etude/core/detail/device.hpp"
#include "etude/core/error.hpp"
#include "etude/loop/metrics/meter.hpp"
#include "etude/loop/metrics/readback.hpp"
#include "etude/policy/detail/rank_checks.hpp"

namespace etude::detail {

inline void require_scalar(const Number& number, const std::string& what, const BatchInfo& info) {
  if (number.is_tensor() && !number.tensor().defined()) {
    throw Error(concat("the model returned no ", what, " for ", info.describe(), ": set it in the StepOutput"));
  }
  if (number.is_tensor() && number.tensor().numel() != 1) {
    throw Error(concat("the model's ", what, " for ", info.describe(), " has shape ", number.tensor().sizes(),
                       ", but it must be one number: reduce it, as with .mean() or .sum()"));
  }
}

inline double checked_weight(double weight, const BatchInfo& info) {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(concat("the model's weight for ", info.describe(), " is ", weight,
                       ": return the number of utterances, tokens or frames that the loss is a mean over"));
  }
  return weight;
}

/// The step's weight, unless reading it would wait for a device.
inline std::optional<double> known_weight(const StepOutput& output, const BatchInfo& info) {
  require_scalar(output.weight, "weight", info);
  if (output.weight.is_tensor() && is_asynchronous(output.weight.tensor().device())) {
    return std::nullopt;
  }
  return checked_weight(output.weight.value(), info);
}

inline void require_term_weights(const BatchInfo& info) {
  for (const auto& [name, weight] : info.term_weights) {
    if (!std::isfinite(weight) || weight < 0) {
      throw Error(concat("term_weights gives '", name, "' the weight ", weight, " for ", info.describe(),
                         ": return the number of utterances, tokens or frames that the term is a mean over"));
    }
  }
}

/// Checks a step's terms against the weights that the model gave for them.
inline void require_terms(const StepOutput& output, const BatchInfo& info) {
  require_term_weights(info);
  if (output.loss.defined() && !output.terms.empty()) {
    throw Error(concat("the model has returned both a loss and terms for ", info.describe(),
                       ": make that loss one of the terms"));
  }
  for (const auto& [name, term] : output.terms) {
    if (!info.term_weights.contains(name)) {
      throw Error(
          concat("the term '", name, "' has no weight for ", info.describe(),
                 ": give the model `std::map<std::string, double> "
                 "term_weights(const Batch&) const`, and name each term there, with 0 where it does not count"));
    }
    if (name == "loss" || !std::isfinite(term.scale)) {
      throw Error(concat("the term '", name, "' has the scale ", term.scale,
                         ": give it a finite one, and a name other than 'loss'"));
    }
    if (name == kWholeLoss && term.loss.defined()) {
      require_scalar(term.loss, "loss", info);
    } else if (name != kWholeLoss && info.term_weights.at(name) > 0) {
      require_scalar(term.loss, "term '" + name + "'", info);
    }
  }
}

class BatchOutputs {
 public:
  explicit BatchOutputs(at::Device device) : numbers_(device) {}

  /// Records a batch that was not run.
  void add(BatchInfo info) { batches_.push_back({.info = std::move(info), .weight = numbers_.add(0)}); }

  void add(BatchInfo info, const StepOutput& output) {
    const std::optional<double> weight = known_weight(output, info);
    Entry entry{.weight = numbers_.add(weight ? Number(*weight) : output.weight)};
    if (output.loss.defined()) {
      entry.figures.push_back(figure("loss", output.loss, info));
    }
    require_terms(output, info);
    for (const auto& [name, term] : output.terms) {
      if (name == kWholeLoss && term.loss.defined()) {
        entry.figures.push_back(figure("loss", term.loss, info));
      } else if (name != kWholeLoss && info.term_weights.at(name) > 0) {
        entry.terms.push_back({name, numbers_.add(term.loss), term.scale});
      }
    }
    const bool has_loss = output.loss.defined() || !output.terms.empty();
    const bool by_terms = !output.terms.contains(kWholeLoss);
    for (const auto& [name, stat] : output.stats) {
      if (!stat.value().is_tensor() || stat.value().tensor().defined()) {
        const bool taken = (name == "loss" && has_loss) || (by_terms && info.term_weights.contains(name));
        entry.figures.push_back(figure(taken ? "stats/" + name : name, stat, info));
      }
    }
    entry.info = std::move(info);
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
      checked_weight(numbers_[batch.weight], batch.info);
    }
  }

  /// The sums, after `wait`. `keep(name, info)` is asked about each value that is not finite.
  template <class Keep>
  Meter sum(const Keep& keep) const {
    Meter meter;
    for (const Entry& batch : batches_) {
      const double weight = numbers_[batch.weight];
      meter.weight += weight;
      meter.utterances += batch.info.utterances.value_or(std::llround(weight));
      meter.frames += batch.info.frames;
      meter.padded_frames += batch.info.padded_frames;
      meter.add_hours(batch.info.hours);
      for (const Term& term : batch.terms) {
        const double own = batch.info.term_weights.at(term.name);
        if (const double sum = numbers_[term.value] * own; std::isfinite(sum) || keep(term.name, batch.info)) {
          meter.means[term.name].add({sum, own});
          meter.scaled_terms[term.name].add({term.scale * sum, own});
        }
      }
      for (const Figure& figure : batch.figures) {
        const double value = numbers_[figure.value];
        const Mean part =
            figure.denominator ? Mean{value, numbers_[*figure.denominator]} : Mean{value * weight, weight};
        if ((figure.denominator || weight != 0) && (std::isfinite(part.sum) || keep(figure.name, batch.info))) {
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
      text += (text.empty() ? "" : "; ") + batch.info.describe();
    }
    return text;
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> keys;
    for (const Entry& batch : batches_) {
      keys.insert(keys.end(), batch.info.keys.begin(), batch.info.keys.end());
    }
    return keys;
  }

  std::vector<Reject> unreadable() const {
    std::vector<Reject> all;
    for (const Entry& batch : batches_) {
      all.insert(all.end(), batch.info.unreadable.begin(), batch.info.unreadable.end());
    }
    return all;
  }

 private:
  struct Figure {
    std::string name{};
    Readback::Slot value = 0;
    std::optional<Readback::Slot> denominator{};
  };

  struct Term {
    std::string name{};
    Readback::Slot value = 0;
    double scale = 1;
  };

  struct Entry {
    BatchInfo info{};
    Readback::Slot weight = 0;
    std::vector<Figure> figures{};
    std::vector<Term> terms{};
  };

  Figure figure(const std::string& name, const Stat& stat, const BatchInfo& info) {
    require_scalar(stat.value(), name, info);
    Figure figure{.name = name, .value = numbers_.add(stat.value())};
    if (const auto& denominator = stat.denominator()) {
      require_scalar(*denominator, "denominator of " + name, info);
      figure.denominator = numbers_.add(*denominator);
    }
    return figure;
  }

  Readback numbers_;
  std::vector<Entry> batches_;
};

}  // namespace etude::detail
