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

// Each `read_options` leaves the section open for other readers.

/// Reads a whole section, over the given defaults. Throws InputError for an unknown key or a bad value.
template <class Options>
Options options_from(Section section, Options options = {}) {
  read_options(section, options);
  section.finish();
  return options;
}

/// Sets the fields of EarlyStopping whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, EarlyStopping& options);
/// Sets the fields of RunningAverage whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, RunningAverage& options);
/// Sets the fields of GraphOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, GraphOptions& options);
/// Sets the fields of GradNoise whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, GradNoise& options);
/// Sets the fields of FitOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, FitOptions& options);
/// Sets the fields of LossScalerOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, LossScalerOptions& options);
/// Sets the fields of AmpOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, AmpOptions& options);
/// Sets the fields of SamplerOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, SamplerOptions& options);
/// Sets the fields of LengthLimits whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, LengthLimits& options);
/// Sets the fields of LoaderOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, LoaderOptions& options);
/// Sets the fields of JsonOptions whose keys are in the section. Throws InputError for a value that it refuses.
inline void read_options(Section& section, JsonOptions& options) { section.read("dir", options.dir); }
/// Sets the fields of ProfilerOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, ProfilerOptions& options);
/// Sets the fields of TensorBoardOptions whose keys are in the section. Throws InputError for a value that it refuses.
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

/// Lets `json.get<etude::FitOptions>()` and the like work. Throws InputError for an unknown key or a bad value.
template <class Options>
  requires requires(Section& section, Options& options) { read_options(section, options); }
void from_json(const nlohmann::json& values, Options& options) {
  options = options_from(Section({.values = values}), options);
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/options_impl.hpp"
#endif
