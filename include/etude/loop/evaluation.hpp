// One validation pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include "etude/core/random.hpp"
#include "etude/cuda/memory.hpp"
#include "etude/loop/feed.hpp"
#include "etude/loop/parts.hpp"
#include "etude/loop/tally.hpp"
#include "etude/loop/torch_state.hpp"

namespace etude::detail {

/// Holds the model in evaluation mode, without gradients, while it lives.
class Evaluation {
 public:
  Evaluation(const Parts& parts, std::uint64_t seed)
      : parts_(parts),
        device_(parts.world.device()),
        seed_(seed),
        torch_(device_, /*deterministic=*/false),
        mode_(parts.module, /*training=*/false),
        clock_(device_),
        tally_(device_) {}

  FeedPlan feed_plan() {
    return {.device = device_,
            .before_draw = [this](std::int64_t index) { torch_.seed(derive_seed(seed_, Draw::source, -1, index)); },
            .clock = &clock_};
  }

  void add(BatchNote note, Step step) {
    torch_.seed(derive_seed(seed_, Draw::validation, 0, note.index));
    clock_.enter(&Timing::forward);
    const StepOutput output = parts_.precision.forward(device_, step);
    clock_.enter(nullptr);
    tally_.add(std::move(note), output);
    ++batches_;
    if (tally_.size() == kBatchesPerRead) {
      read();
    }
  }

  Report finish() {
    if (batches_ == 0) {
      throw InputError("the validation data has no batches: check its filters, or train without it");
    }
    read();
    meter_.seconds = watch_.seconds();
    Report report = meter_.report(Span::valid);
    report.gpu_memory = gpu_memory(device_);
    return report;
  }

 private:
  static constexpr std::size_t kBatchesPerRead = 256;

  // A value that is not finite stays in the mean: leaving it out would flatter a broken model.
  void read() {
    tally_.numbers().send();
    tally_.numbers().wait();
    meter_.add(tally_.sum([&](const std::string& name, const BatchNote& note) {
      if (warned_.insert(name).second) {
        parts_.hooks.on_notice({.kind = NoticeKind::warning,
                                .message = concat("validation's '", name, "' is not finite for ", note.describe()),
                                .keys = note.keys});
      }
      return true;
    }));
    meter_.add({.timing = clock_.take()});
    tally_ = Tally(device_);
  }

  const Parts& parts_;
  at::Device device_;
  std::uint64_t seed_;
  TorchState torch_;
  ModeScope mode_;
  torch::NoGradGuard no_grad_;
  PhaseClock clock_;
  Stopwatch watch_;
  Tally tally_;
  Meter meter_;
  std::int64_t batches_ = 0;
  std::set<std::string> warned_;
};

}  // namespace etude::detail
