// The parallel policies from JSON, and from a config with FunASR's keys.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/deepspeed_merge.hpp"
#include "etude/config/detail/choices.hpp"
#include "etude/config/options.hpp"
#include "etude/parallel/ddp_policy.hpp"
#include "etude/parallel/fsdp_policy.hpp"

namespace etude {
namespace detail {

/// What the options of all parallel policies have.
template <class Options>
void read_parallel(Section& section, Options& options) {
  section.read("bucket_mb", options.bucket_mb);
  read_dtype(section, "reduce_dtype", options.reduce_dtype);
  read_dtype(section, "working_dtype", options.working_dtype);
  section.choose("uneven", options.uneven,
                 {{"train_on_all", Uneven::train_on_all}, {"stop_with_shortest", Uneven::stop_with_shortest}});
  section.read("share_buffers_each_update", options.share_buffers_each_update);
}

}  // namespace detail

/// Sets the fields of UnitOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, UnitOptions& options);

/// Sets the fields of DdpOptions whose keys are in the section. Throws InputError for a value that it refuses.
inline void read_options(Section& section, DdpOptions& options) { detail::read_parallel(section, options); }

/// Sets the fields of FsdpOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, FsdpOptions& options);

/// Sets the fields of DeepSpeedOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, DeepSpeedOptions& options);

/// The parallel policy that a config asks for with `use_deepspeed` and `deepspeed_config`, with `use_fsdp`, or with
/// neither. Its further options are in `parallel_conf`.
class ParallelChoice {
 public:
  /// Takes those keys out of the config, at its top or in `train_conf`, and merges a DeepSpeed file into it.
  /// `ranks` is as for `merge_deepspeed`. Throws InputError for an unknown key or a bad value.
  explicit ParallelChoice(Config& config, int ranks = 0);

  /// The policy that the config has chosen, on these ranks.
  AnyParallelPolicy policy_for(const World& world) const { return make_(world); }

 private:
  static void erase(nlohmann::json& object, const char* key) {
    if (object.is_object()) {
      object.erase(key);
    }
  }

  std::function<AnyParallelPolicy(const World&)> make_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/parallel_impl.hpp"
#endif
