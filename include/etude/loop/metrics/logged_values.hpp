// The values that callbacks pass to `Run::log`, on their way from the device.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/metrics/meter.hpp"
#include "etude/loop/metrics/readback.hpp"

namespace etude::detail {

class LoggedValues {
 public:
  explicit LoggedValues(at::Device device) : device_(device) {}

  void add(const std::string& name, const Number& value) {
    if (name.empty() || (value.is_tensor() && (!value.tensor().defined() || value.tensor().numel() != 1))) {
      throw Error("Run::log needs a name and one number, which '" + name + "' is not: reduce it, as with .mean()");
    }
    if (!queued_) {
      queued_.emplace(Values{Readback(device_)});
    }
    queued_->slots.emplace_back(name, queued_->numbers.add(value));
  }

  /// Starts the copy to the host. Also reads the values that the previous call sent, which are a whole update old.
  void send() {
    if (std::optional<Values> sent = std::exchange(sent_, std::exchange(queued_, std::nullopt))) {
      sent->numbers.wait();
      for (const auto& [name, slot] : sent->slots) {
        if (std::isfinite(sent->numbers[slot])) {  // one overflow would spoil the whole epoch's mean
          means_[name].add({sent->numbers[slot], 1});
        }
      }
    }
    if (sent_) {
      sent_->numbers.send();
    }
  }

  /// The means of the values added since the last call. This waits for the device, if any value was added.
  std::map<std::string, Mean> take() {
    send();
    send();
    return std::exchange(means_, {});
  }

 private:
  struct Values {
    Readback numbers;
    std::vector<std::pair<std::string, Readback::Slot>> slots{};
  };

  at::Device device_;
  std::optional<Values> queued_;
  std::optional<Values> sent_;
  std::map<std::string, Mean> means_;
};

}  // namespace etude::detail
