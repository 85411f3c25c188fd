// At stage 3, makes a unit's weights whole when an operator names them, and frees them soon after.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "etude/parallel/detail/zero/flat_param.hpp"

namespace etude::detail {

/// Keeps the two units used last, since a layer may span two, and the unit that is expected next.
class ParamGatherer final : public WeightAccessHook::Owner {
 public:
  /// `request` asks the ranks to agree on their needs, which leads to a call to `gather_agreed`.
  ParamGatherer(std::deque<FlatParam>& units, const NamedTensors& weights, bool prefetch, std::function<void()> request)
      : units_(units), weights_(weights), prefetch_(prefetch), request_(std::move(request)), wanted_(units.size()) {
    successors_.fill(std::vector<std::optional<std::size_t>>(units.size()));
    for (std::size_t unit = 0; unit < units.size(); ++unit) {
      if (units[unit].plan().on_demand) {
        WeightAccessHook::register_with(units[unit].storage(), *this, unit);
      }
    }
  }
  ParamGatherer(const ParamGatherer&) = delete;
  ParamGatherer& operator=(const ParamGatherer&) = delete;
  ~ParamGatherer() override { WeightAccessHook::unregister(*this); }

  void set_backward(bool on) { pass_ = on ? 1 : 0; }
  bool wants(std::size_t unit) const { return wanted_[unit] != 0; }
  std::string name_of(std::size_t unit) const override { return weights_[units_[unit].plan().indices.front()].first; }

  void need(std::span<const std::size_t> named) override {
    if (!recent_.empty() && units_[recent_.back()].present() &&
        std::ranges::all_of(named, [&](std::size_t unit) { return unit == recent_.back(); })) {
      return;
    }
    for (const std::size_t unit : named) {
      note_use(unit);
    }
    // The current operator's units were used last, so eviction never picks them.
    for (; recent_.size() > 2 && std::ranges::find(named, recent_.front()) == named.end(); recent_.pop_front()) {
      units_[recent_.front()].release();
    }
    expect(prefetch_ ? successors_[pass_][recent_.back()] : std::nullopt);
    std::ranges::fill(wanted_, 0);
    for (const std::size_t unit : named) {
      want(unit);
    }
    if (expected_) {
      want(*expected_);
    }
    if (std::ranges::count(wanted_, 1) > 0) {
      request_();
    }
    for (const std::size_t unit : named) {
      units_[unit].await();
    }
  }

  /// Takes part in gathering each unit for which `agreed(unit)` holds, and keeps the units that this rank needs.
  template <class Agreed>
  void gather_agreed(const Agreed& agreed) {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (agreed(unit)) {
        const bool keep = std::exchange(wanted_[unit], 0) != 0 || units_[unit].present();
        units_[unit].start_gather();
        if (!keep) {
          units_[unit].release();
        }
      }
    }
  }

  void release_all() {
    recent_.clear();
    expected_.reset();
    std::ranges::fill(wanted_, 0);
    for (FlatParam& unit : units_) {
      unit.release();
    }
  }

 private:
  void want(std::size_t unit) {
    if (!units_[unit].present()) {
      units_[unit].reserve();
      wanted_[unit] = 1;
    }
  }

  /// A unit's successor is the unit that was fetched next in the last pass in the same direction.
  void note_use(std::size_t unit) {
    if (std::erase(recent_, unit) == 0 && !recent_.empty()) {
      successors_[pass_][recent_.back()] = unit;
    }
    recent_.push_back(unit);
    if (expected_ == unit) {
      expected_.reset();
    }
  }

  void expect(std::optional<std::size_t> next) {
    if (!next || next == expected_ || std::ranges::find(recent_, *next) != recent_.end()) {
      return;
    }
    if (const auto mistaken = std::exchange(expected_, next)) {
      units_[*mistaken].release();
    }
  }

  std::deque<FlatParam>& units_;
  const NamedTensors& weights_;
  bool prefetch_;
  std::function<void()> request_;
  std::vector<std::uint8_t> wanted_;
  std::deque<std::size_t> recent_;
  std::optional<std::size_t> expected_;
  std::array<std::vector<std::optional<std::size_t>>, 2> successors_;  // in forward, and in backward
  std::size_t pass_ = 0;
};

}  // namespace etude::detail
