// Validation: one pass over each validation set.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/cuda/memory.hpp"
#include "etude/core/detail/cuda/rnn_dropout.hpp"
#include "etude/core/detail/device_note.hpp"
#include "etude/core/random.hpp"
#include "etude/loop/bind/components.hpp"
#include "etude/loop/metrics/batch_outputs.hpp"
#include "etude/loop/metrics/unreadable.hpp"
#include "etude/loop/resume/packing.hpp"
#include "etude/loop/torch_state.hpp"
#include "etude/loop/update/batch_prefetcher.hpp"

namespace etude::detail {

/// One pass over one set. It holds the model in evaluation mode, without gradients, while it lives.
class Evaluator {
 public:
  Evaluator(const Components& components, RankZeroLogger& logger, const UnreadableUtterances& unreadable,
            std::uint64_t seed)
      : precision_(components.precision),
        communicator_(components.world),
        logger_(logger),
        unreadable_(unreadable),
        device_(components.world.device()),
        seed_(seed),
        stop_(components.stop),
        torch_(device_, /*deterministic=*/false),
        mode_(components.module, /*training=*/false),
        clock_(device_),
        outputs_(device_) {}

  /// Collective. The means over all ranks' batches; nothing if any rank has been asked to stop.
  std::optional<Report> run(const DataSource& source, const DatasetInfo& info,
                            const Hook<const TaskProgress&>& on_progress) {
    {
      ProgressTask task(communicator_.rank() == 0 ? ProgressCallback(std::cref(on_progress)) : nullptr,
                        "validating" + (source.name ? " " + *source.name : ""), "batches");
      const std::int64_t size = source.size().value_or(0);
      const auto seed_source = [this](std::int64_t index) { torch_.seed(derive_seed(seed_, Draw::source, -1, index)); };
      BatchPrefetcher batches(source, communicator_.world(),
                              {.sharding = info.sharding, .before_draw = seed_source, .stop = stop_}, clock_);
      while (goes_on(batches.more())) {
        evaluate(batches.take());
        task.advance(info.sharding == DataSharding::per_rank ? 1 : communicator_.size(), size);
      }
    }
    if (cancelled_) {
      return std::nullopt;
    }
    Report report = all_reduce(info);
    report.name = source.name.value_or("");
    return report;
  }

 private:
  static constexpr std::size_t kBatchesPerRead = 256;
  static constexpr std::int64_t kBatchesPerExchange = 16;

  /// Gives `more`, whether this rank has another batch. The ranks exchange this flag now and then, so that a rank's
  /// failure is soon known, and so that a finished rank does not take the other ranks for stalled.
  /// If a rank can be asked to stop, the ranks exchange before each batch, and all stop together.
  bool goes_on(bool more) {
    bool exchanges = !more || cancellable_ || batches_ % kBatchesPerExchange == 0;
    while (exchanges) {
      bool any_has_more = false;
      const nlohmann::json own = nlohmann::json::array({more, stop_.stop_possible(), stop_.stop_requested()});
      for (const nlohmann::json& theirs : communicator_.all_gather_object(own, Topic::validation)) {
        any_has_more = any_has_more || theirs[0].get<bool>();
        cancellable_ = cancellable_ || theirs[1].get<bool>();
        cancelled_ = cancelled_ || theirs[2].get<bool>();
      }
      exchanges = !more && any_has_more && !cancelled_;
    }
    return more && !cancelled_;
  }

  void evaluate(MicroBatch batch) {
    unreadable_.require_allowed(batch.info.unreadable);
    found_unreadable_.insert(found_unreadable_.end(), batch.info.unreadable.begin(), batch.info.unreadable.end());
    if (batch.info.empty) {
      return;
    }
    torch_.seed(derive_seed(seed_, Draw::validation, 0, batch.info.index));
    clock_.enter(&Timing::forward);
    const LayerwiseRnnDropout rnn_weights(device_);
    const StepOutput output = precision_.forward(device_, batch.forward);
    clock_.enter(nullptr);
    outputs_.add(std::move(batch.info), output);
    ++batches_;
    if (outputs_.size() == kBatchesPerRead) {
      read_outputs();
    }
  }

  // A value that is not finite stays in the mean: leaving it out would flatter a broken model.
  void read_outputs() {
    outputs_.numbers().send();
    outputs_.wait(communicator_.world());
    require_no_bad_input_on_device();
    meter_.add(outputs_.sum([&](const std::string& name, const BatchInfo& batch) {
      if (warned_.insert(name).second) {
        logger_.notify_from_rank({.kind = NoticeKind::warning,
                                  .message = concat("validation's '", name, "' is not finite for ", batch.describe()),
                                  .keys = batch.keys});
      }
      return true;
    }));
    meter_.add({.timing = clock_.take()});
    outputs_ = BatchOutputs(device_);
  }

  Report all_reduce(const DatasetInfo& info) {
    read_outputs();
    Meter total;
    std::int64_t batches = 0;
    const nlohmann::json own = nlohmann::json::array({batches_, pack(meter_), pack(found_unreadable_)});
    for (const nlohmann::json& theirs : logger_.all_gather_object(own, Topic::validation)) {
      Meter part;
      unpack(theirs[1], part);
      total.add(part);
      unpack(theirs[2], found_unreadable_);
      unreadable_.add(found_unreadable_);
      batches += theirs[0].get<std::int64_t>();
    }
    if (batches == 0) {
      throw InputError(info.label + " has no batches: check its filters, or train without it");
    }
    total.timing = meter_.timing;
    total.seconds = watch_.seconds();
    Report report = total.report(Span::valid);
    report.gpu_memory = gpu_memory(device_);
    return report;
  }

  const Precision& precision_;
  Communicator communicator_;
  RankZeroLogger& logger_;
  const UnreadableUtterances& unreadable_;
  at::Device device_;
  std::uint64_t seed_;
  std::stop_token stop_;
  bool cancellable_ = false;  // on any rank
  bool cancelled_ = false;
  TorchState torch_;
  ModeScope mode_;
  torch::NoGradGuard no_grad_;
  PhaseClock clock_;
  Stopwatch watch_;
  BatchOutputs outputs_;
  Meter meter_;
  std::int64_t batches_ = 0;
  std::vector<Reject> found_unreadable_;
  std::set<std::string> warned_;
};

/// Collective. One report for each validation set; none at all if any rank has been asked to stop.
inline std::vector<Report> evaluate_sets(const Components& components, const std::vector<DataSource>& sets,
                                         std::span<const DatasetInfo> infos, RankZeroLogger& logger,
                                         const UnreadableUtterances& unreadable, std::uint64_t seed) {
  std::vector<Report> reports;
  for (std::size_t set = 0; set < sets.size(); ++set) {
    Evaluator evaluator(components, logger, unreadable, seed);
    std::optional<Report> report = evaluator.run(sets[set], infos[set], components.hooks.on_progress);
    if (!report) {
      return {};
    }
    reports.push_back(std::move(*report));
  }
  return reports;
}

/// The report that ranking, early stopping and schedulers see: the first set's report, with each named set's metrics
/// added as "<name>/<metric>".
inline Report combined_report(const std::vector<Report>& sets) {
  Report combined = sets.front();
  combined.name.clear();
  for (const Report& set : sets) {
    for (const auto& [metric, value] : set.name.empty() ? Metrics{} : set.metrics) {
      combined.metrics[set.name + "/" + metric] = value;
    }
  }
  return combined;
}

}  // namespace etude::detail
