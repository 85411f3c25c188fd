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
#include "etude/loop/packing.hpp"
#include "etude/loop/tally.hpp"
#include "etude/loop/team.hpp"
#include "etude/loop/torch_state.hpp"

namespace etude::detail {

/// Holds the model in evaluation mode, without gradients, while it lives.
class Evaluation {
 public:
  Evaluation(Team& team, std::uint64_t seed, Dealing dealing)
      : team_(team),
        device_(team.world.device()),
        seed_(seed),
        dealing_(dealing),
        torch_(device_, /*deterministic=*/false),
        mode_(team.module, /*training=*/false),
        clock_(device_),
        tally_(device_) {}

  FeedPlan feed_plan() {
    FeedPlan plan = share_of(team_.world, dealing_, 0, 0);
    plan.before_draw = [this](std::int64_t index) { torch_.seed(derive_seed(seed_, Draw::source, -1, index)); };
    plan.clock = &clock_;
    return plan;
  }

  /// Gives `more`, whether this rank has another batch. The ranks meet now and then, so that one's failure is soon
  /// known, and so that one that is done does not take the others for stalled.
  bool goes_on(bool more) {
    if (!more || batches_ % kBatchesPerMeeting == 0) {
      while (!all_agree(team_.world, Topic::validation, !more) && !more) {
      }
    }
    return more;
  }

  void add(BatchNote note, Step step) {
    team_.unreadable.require_allowed(note.unreadable);
    unreadable_.insert(unreadable_.end(), note.unreadable.begin(), note.unreadable.end());
    if (note.empty) {
      return;
    }
    torch_.seed(derive_seed(seed_, Draw::validation, 0, note.index));
    clock_.enter(&Timing::forward);
    const StepOutput output = team_.precision.forward(device_, step);
    clock_.enter(nullptr);
    tally_.add(std::move(note), output);
    ++batches_;
    if (tally_.size() == kBatchesPerRead) {
      read();
    }
  }

  Report finish() {
    read();
    Meter total;
    std::int64_t batches = 0;
    for (const nlohmann::json& theirs :
         team_.mail.gather(Topic::validation, nlohmann::json::array({batches_, pack(meter_), pack(unreadable_)}))) {
      Meter part;
      unpack(theirs[1], part);
      total.add(part);
      unpack(theirs[2], unreadable_);
      team_.unreadable.add(team_.mail, unreadable_);
      batches += theirs[0].get<std::int64_t>();
    }
    if (batches == 0) {
      throw InputError("the validation data has no batches: check its filters, or train without it");
    }
    total.timing = meter_.timing;
    total.seconds = watch_.seconds();
    Report report = total.report(Span::valid);
    report.gpu_memory = gpu_memory(device_);
    return report;
  }

 private:
  static constexpr std::size_t kBatchesPerRead = 256;
  static constexpr std::int64_t kBatchesPerMeeting = 16;

  // A value that is not finite stays in the mean: leaving it out would flatter a broken model.
  void read() {
    tally_.numbers().send();
    tally_.wait(team_.world);
    meter_.add(tally_.sum([&](const std::string& name, const BatchNote& note) {
      if (warned_.insert(name).second) {
        team_.mail.tell({.kind = NoticeKind::warning,
                         .message = concat("validation's '", name, "' is not finite for ", note.describe()),
                         .keys = note.keys});
      }
      return true;
    }));
    meter_.add({.timing = clock_.take()});
    tally_ = Tally(device_);
  }

  Team& team_;
  at::Device device_;
  std::uint64_t seed_;
  Dealing dealing_;
  TorchState torch_;
  ModeScope mode_;
  torch::NoGradGuard no_grad_;
  PhaseClock clock_;
  Stopwatch watch_;
  Tally tally_;
  Meter meter_;
  std::int64_t batches_ = 0;
  std::vector<Reject> unreadable_;
  std::set<std::string> warned_;
};

}  // namespace etude::detail
