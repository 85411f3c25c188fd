// One call to `fit` or `validate`, as all ranks make it: it ends on all of them, or fails on all of them.
#pragma once

#include <c10/core/InferenceMode.h>

#include <exception>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "etude/loop/bind/components.hpp"
#include "etude/loop/guard/script_executor.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// Owns the strategy, which has to outlive a failure of the loop, to make the module whole again.
class CollectiveCall {
 public:
  explicit CollectiveCall(const Components& components)
      : components_(components),
        communicator_(components.world),
        backend_(backend_of(components.world)),
        logger_(components.world, components.hooks) {
    if (backend_ != nullptr) {
      backend_->enter();
    }
  }

  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;

  ~CollectiveCall() {
    strategy_.reset();
    if (backend_ != nullptr) {
      backend_->leave();
    }
  }

  RankZeroLogger& logger() { return logger_; }

  /// Runs `work`. If it throws on any rank, it throws on all, and the module is made whole again as far as it can be.
  template <class Work>
  auto run(const Work& work) {
    try {
      auto result = work();
      logger_.all_gather_object(nullptr, Topic::end);
      flush();
      return result;
    } catch (...) {
      clean_up(std::current_exception());
      throw;
    }
  }

  Strategy& adopt(std::unique_ptr<Strategy> strategy) {
    strategy_ = std::move(strategy);
    if (!strategy_) {
      throw Error("the parallel policy's make_strategy has returned null: return a Strategy");
    }
    if (strategy_->traits().weights_move) {
      no_fusion_.emplace(components_);
    }
    return *strategy_;
  }

  /// Collective. Makes the module an ordinary one again, if a strategy has it.
  void finish_strategy() {
    if (strategy_) {
      communicator_.barrier(Topic::weights);  // a rank that has failed tells the other ranks here
      strategy_->finish();
      no_fusion_.reset();
    }
  }

 private:
  void flush() const {
    if (backend_ != nullptr) {
      backend_->flush();
    }
  }

  void clean_up(const std::exception_ptr& failure) const noexcept {
    try {
      if (backend_ != nullptr) {
        backend_->broadcast_failure(failure);
      }
      const std::vector<nlohmann::json> begun =
          communicator_.all_gather_object(strategy_ ? strategy_->begun_collectives() : nullptr, Topic::end);
      if (strategy_) {
        strategy_->catch_up(begun);
        strategy_->finish();
      }
      flush();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
    try {
      components_.hooks.on_fit_failure(failure);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the same
    }
  }

  c10::InferenceMode trainable_{false};  // a host that serves models may call from inside InferenceMode
  const Components& components_;
  Communicator communicator_;
  CommBackend* backend_;
  RankZeroLogger logger_;
  std::unique_ptr<Strategy> strategy_;
  std::optional<ScriptSettings<NoScriptFusion>> no_fusion_;
};

}  // namespace etude::detail
