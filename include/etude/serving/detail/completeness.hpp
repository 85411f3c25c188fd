// Decides whether the served files are the model that was trained, and have taken all that inference needs.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/serving/detail/placement.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude::detail {

class Completeness {
 public:
  explicit Completeness(const TunedWeights& weights) : weights_(weights) {}

  void add(const std::filesystem::path& served, const Placement& placement) {
    if (placement.found.empty()) {
      throw InputError(concat(served.string(), " holds none of the weights that the training started from: ", kFix));
    }
    files_.push_back(served.string());
    found_by_file_.push_back(placement.found);
    found_.insert(placement.found.begin(), placement.found.end());
    for (const auto& [size, tensor] : placement.unmatched) {
      unmatched_.emplace(size, concat("'", tensor, "' in ", served.string()));
    }
  }

  /// The trained weights that the files may lack, and do. Throws InputError for any other that they lack.
  std::vector<std::string> left_out() const {
    const std::set<std::string> served = served_branches();
    const auto is_served = [&](const std::string& branch) { return served.contains(branch); };
    std::vector<std::string> optional;
    std::vector<std::string> lacking;
    for (const TunedWeight& weight : weights_) {
      if (found_.contains(weight.name)) {
        continue;
      }
      require_no_stranger(weight);
      if (weight.changed) {
        (std::ranges::any_of(weight.branches, is_served) ? lacking : optional).push_back(weight.name);
      }
    }
    require_placed(lacking, list_of(files_));
    for (std::size_t file = 0; file < files_.size(); ++file) {
      require_placed(lacking_in_whole(found_by_file_[file]), files_[file]);
    }
    return optional;
  }

 private:
  static constexpr const char* kFix = "give the model that was exported from those same weights";

  static void require_placed(const std::vector<std::string>& lacking, const std::string& files) {
    if (!lacking.empty()) {
      throw InputError(concat("cannot place the trained ", list_of(lacking, 8), ", which inference uses, in ", files,
                              ": ", kFix, ", and all its files at once"));
    }
  }

  /// A file with every matrix that the files have is a whole model, so no other file can make up for what it lacks.
  std::vector<std::string> lacking_in_whole(const std::set<std::string>& own) const {
    std::vector<std::string> lacking;
    for (const TunedWeight& weight : weights_) {
      if (!found_.contains(weight.name) || own.contains(weight.name) || weight.branches.empty()) {
        continue;
      }
      if (weight.before.dim() > 1) {
        return {};
      }
      if (weight.changed) {
        lacking.push_back(weight.name);
      }
    }
    return lacking;
  }

  /// Other values in a weight's place are another model's, even if training has left that weight alone.
  void require_no_stranger(const TunedWeight& weight) const {
    const auto stranger = unmatched_.find(weight.before.numel());
    if (stranger != unmatched_.end() && weight.before.dim() > 1 && !weight.is_buffer && !weight.branches.empty()) {
      throw InputError(concat("no served tensor holds the '", weight.name, "' that the training started from, and ",
                              stranger->second, " has that size and other values: ", kFix));
    }
  }

  /// A branch is absent if the files have none of the weights that it alone reads. Some branch must be served.
  std::set<std::string> served_branches() const {
    std::set<std::string> all;
    std::map<std::string, bool> has_own;
    for (const TunedWeight& weight : weights_) {
      all.insert(weight.branches.begin(), weight.branches.end());
      if (weight.branches.size() == 1) {
        has_own[*weight.branches.begin()] |= found_.contains(weight.name) && is_telling(weight);
      }
    }
    std::set<std::string> served = all;
    std::erase_if(served, [&](const std::string& branch) { return has_own.contains(branch) && !has_own.at(branch); });
    return served.empty() ? all : served;
  }

  /// A norm's initial ones or zeros are in any file.
  static bool is_telling(const TunedWeight& weight) {
    const at::Tensor values = weight.before.flatten();
    return values.numel() > 1 && !values.eq(values[0]).all().item<bool>();
  }

  const TunedWeights& weights_;
  std::vector<std::string> files_;
  std::vector<std::set<std::string>> found_by_file_;
  std::set<std::string> found_;
  std::multimap<std::int64_t, std::string> unmatched_;
};

}  // namespace etude::detail
