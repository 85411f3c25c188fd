// Compares a run with the checkpoint that it is to go on from.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/loop/resume/run_fingerprint.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// Whether the run may go on from a checkpoint, and with which warnings.
struct ResumeCheck {
  ResumeCheck(const RunFingerprint& now, const ModuleView& module, const SavedState& saved, bool allow_changed_data) {
    RunFingerprint before = saved.values().at("identity");
    std::map<std::string, Shape> without_place = saved.shapes("model");
    for (const NamedTensors& tensors : {module.all_parameters(), module.all_buffers()}) {
      for (const auto& [name, tensor] : tensors) {
        without_place.erase(name);
        if (!is_persistent(tensor)) {
          before.model.erase("'" + name + "'");  // it may have been marked since
        }
      }
    }
    if (!without_place.empty()) {
      warnings.push_back("the checkpoint has " + list_of(names_of(without_place), 5) +
                         ", which the run registered on " +
                         "its way, and which start afresh: register them in the model's constructor");
    }
    // In the process that saved it, a buffer that forward has resized has its later shape.
    for (const auto& [name, shape] : saved.shapes("model")) {
      const std::string key = "'" + name + "'";
      if (now.model.contains(key) && now.model.at(key).ends_with(concat(at::IntArrayRef(shape))) &&
          !before.model[key].ends_with(concat(at::IntArrayRef(shape)))) {
        before.model[key] = now.model.at(key);
      }
    }
    if (const auto changes = differences(before.model, now.model); !changes.empty()) {
      refuse_resume(saved, "in the model, " + list_of(changes, 5));
    }

    const bool without_paths = with_one_checksum(before.data, /*without_paths=*/true) != before.data;
    const Facts data_before = with_one_checksum(before.data, without_paths);
    const Facts data_now = with_one_checksum(now.data, without_paths);
    std::vector<std::string> changes = differences(data_before, data_now);
    if (changes.empty() && without_paths && before.data != now.data) {
      warnings.emplace_back(
          "the audio has other paths than at the checkpoint, with the same names, lengths and transcripts, so it is "
          "taken "
          "to have moved. If these are other recordings, give the manifest keys that say so");
    }
    if (before.ranks == now.ranks && before.accum_grad != now.accum_grad) {
      changes.push_back(concat("accum_grad was ", before.accum_grad, " and is ", now.accum_grad));
    } else if (before.ranks * before.accum_grad != now.ranks * now.accum_grad) {
      warnings.push_back(concat("an update now takes ", now.ranks * now.accum_grad, " batches instead of ",
                                before.ranks * before.accum_grad, ": to keep that, change accum_grad with the ranks"));
    }
    data_changed = !changes.empty();
    const Facts validation = validation_facts(data_now);
    validation_changed = !validation.empty() && validation != validation_facts(data_before);
    if (data_changed && !allow_changed_data) {
      refuse_resume(saved, list_of(changes),
                    "set allow_changed_data to keep the optimizer's state and start the epoch again; ");
    }
    for (const auto& changed : {changes, differences(before.settings, now.settings)}) {
      if (!changed.empty()) {
        warnings.push_back("changed since the checkpoint: " + list_of(changed));
      }
    }
  }

  /// A notice, if the run goes on with other learning rates than the checkpoint's.
  static std::optional<Notice> compare_rates(const std::vector<double>& now, const SavedState& saved) {
    const std::vector<double> before = saved.values().at("base_rates");
    if (before.size() != now.size()) {
      refuse_resume(saved, concat("the optimizer had ", before.size(), " groups and has ", now.size()));
    }
    if (before == now) {
      return std::nullopt;
    }
    return Notice{.message = concat("the run goes on with the learning rates ", at::ArrayRef(now),
                                    " in place of the checkpoint's ", at::ArrayRef(before), ", before scheduling")};
  }

  /// The facts that a validation's score depends on. Scores are weighted means, so the batching does not matter.
  static Facts validation_facts(Facts data) {
    std::erase_if(data, [](const auto& fact) {
      const std::string& name = fact.first;
      const auto batching = {" batch_type", " batch_size",  " sort_size",     " shuffle", " batch_size_sample_max",
                             " num_shapes", " open_shards", " shuffle_buffer"};
      return name == "the seed" || name.starts_with("the training data") ||
             std::ranges::any_of(batching, [&](const char* option) { return name.ends_with(option); });
    });
    return data;
  }

  [[noreturn]] static void refuse_resume(const SavedState& saved, const std::string& why, const std::string& way = "") {
    throw InputError(concat("cannot resume from ", saved.place(), ": ", why, ". Undo that; ", way,
                            "or go on from its weights alone, by training into a new folder with it as init_param ",
                            "(load_pretrained)"));
  }

  bool data_changed = false;
  bool validation_changed = false;
  std::vector<std::string> warnings{};
};

}  // namespace etude::detail
