// The option structs from JSON. Each key is a field's name.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/amp/amp_policy.hpp"
#include "etude/config/section.hpp"
#include "etude/core/fit_options.hpp"
#include "etude/data/loader.hpp"
#include "etude/report/json_reporter.hpp"
#include "etude/report/profiler.hpp"
#include "etude/report/tensorboard_reporter.hpp"

namespace etude {

// Each `read_options` sets the fields whose keys are there, and leaves the section open for other readers.

/// Reads a whole section, over the given defaults.
template <class Options>
Options options_from(Section section, Options options = {}) {
  read_options(section, options);
  section.finish();
  return options;
}

void read_options(Section& section, EarlyStopping& options);
void read_options(Section& section, RunningAverage& options);
void read_options(Section& section, GraphOptions& options);
void read_options(Section& section, GradNoise& options);
void read_options(Section& section, FitOptions& options);
void read_options(Section& section, LossScalerOptions& options);
void read_options(Section& section, AmpOptions& options);
void read_options(Section& section, SamplerOptions& options);
void read_options(Section& section, LengthLimits& options);
void read_options(Section& section, LoaderOptions& options);
inline void read_options(Section& section, JsonOptions& options) { section.read("dir", options.dir); }
void read_options(Section& section, ProfilerOptions& options);
void read_options(Section& section, TensorBoardOptions& options);

namespace detail {

/// Reads a whole section into `options`, and builds a part from them.
template <class Part, class Options>
Part build_part(Section section, Options options) {
  read_options(section, options);
  section.finish();
  return section.checked([&] { return Part(options); });
}

}  // namespace detail

/// Lets `json.get<etude::FitOptions>()` and the like work.
template <class Options>
  requires requires(Section& section, Options& options) { read_options(section, options); }
void from_json(const nlohmann::json& values, Options& options) {
  options = options_from(Section({.values = values}), options);
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/config/options_impl.hpp"
#endif
