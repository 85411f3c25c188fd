// The loop's options from FunASR's `train_conf`, with its defaults.
#pragma once

#include <algorithm>

#include "etude/config/options.hpp"
#include "etude/report/wandb_reporter.hpp"

namespace etude {
namespace detail {

/// An interval that FunASR counts in batches, rounded up to whole updates. Zero or less turns it off.
std::int64_t in_updates(std::int64_t batches, const FitOptions& options);

/// ESPnet's `[valid, <metric>, min or max]`, or that without its last item.
std::vector<std::string> criterion_at(Section& section, const std::string& key, std::size_t items);

}  // namespace detail

/// FitOptions from `train_conf`, whose intervals count batches. They are rounded up to whole updates. Throws InputError
/// for a bad value.
FitOptions fit_options_from(Section& train_conf, std::uint64_t seed);

/// The precision that `train_conf` asks for with `use_bf16` or `use_fp16`; fp32 with neither. Throws InputError for a
/// bad value.
AmpPolicy amp_from(Section& train_conf);

/// `use_wandb` and the keys beside it. Throws InputError for a bad value.
WandbOptions wandb_options_from(Section& train_conf, const std::filesystem::path& output_dir);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/train_conf_impl.hpp"
#endif
