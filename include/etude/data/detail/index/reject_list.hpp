// Collects rejects without growing with the corpus.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "etude/core/report.hpp"

namespace etude::detail {

/// Names the first 1,000 rejects for each reason. The last named reject also counts the rest.
class RejectList {
 public:
  explicit RejectList(std::vector<Reject>& list) : list_(list) {}

  /// `key` is only called for a reject that is named.
  void add(const std::string& reason, const std::function<std::string()>& key) {
    constexpr std::int64_t most_named = 1000;
    Listed& listed = by_reason_[reason];
    if (listed.named++ < most_named) {
      listed.last = list_.size();
      list_.push_back({key(), reason});
    } else {
      ++list_[listed.last].count;
    }
  }

 private:
  struct Listed {
    std::int64_t named = 0;
    std::size_t last = 0;
  };

  std::vector<Reject>& list_;
  std::map<std::string, Listed> by_reason_;
};

}  // namespace etude::detail
