// Erases the types of a data source and of its batches.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <stop_token>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "etude/core/detail/batch_info.hpp"
#include "etude/core/detail/checksum.hpp"
#include "etude/core/named_data.hpp"
#include "etude/core/run_plan.hpp"
#include "etude/loop/bind/cursor.hpp"
#include "etude/loop/bind/model_calls.hpp"
#include "etude/loop/bind/terms_or_sum.hpp"

namespace etude::detail {

/// Stands in for validation data that was not given.
using NoData = std::tuple<>;

/// What can be known about a source before a batch is drawn from it.
struct DatasetInfo {
  /// "the training data", or "the validation data" with its name if it has one.
  std::string label{};
  /// Whether the source is sure to give no batch.
  bool empty = false;
  std::vector<Reject> rejects{};
  Facts fingerprint{};
  DataSharding sharding = DataSharding::round_robin;
  /// The shards and utterances that were found unreadable when the source was opened.
  std::vector<Reject> unreadable{};
  /// Whether the source has `restore_order`, on any rank.
  bool restores_order = false;
};

/// A batch as its source has given it.
struct HostBatch {
  BatchInfo info{};
  /// Whether drawing the next batch leaves this batch's memory alone.
  bool owns_memory = false;
  /// Moves the batch to a device, and gives the function that runs the model on the moved batch. With `copy`, tensors
  /// that are on the device already are copied too. Empty if there is no batch.
  std::function<std::function<StepOutput()>(at::Device, bool copy)> move_to{};
};

/// Refers to a source and to the model, for the length of one call to the trainer.
struct DataSource {
  using BeforeDraw = std::function<void(std::int64_t)>;
  /// Gives the next batch, or nothing at the end.
  using Next = std::function<std::optional<HostBatch>()>;

  /// A validation set's name, if it has one.
  std::optional<std::string> name{};
  bool has_loss_terms = false;
  std::shared_ptr<InexactTerms> inexact_terms = std::make_shared<InexactTerms>();
  /// Gives the source's description, without the label.
  std::function<DatasetInfo()> describe{};
  /// Calls the source's `set_seed` and `set_epoch`, where the source has them.
  std::function<void(std::uint64_t seed, std::int64_t epoch, const BeforeDraw&)> set_epoch{};
  /// Calls the source's `set_batches_per_update`, where the source has that member.
  std::function<void(std::int64_t)> set_batches_per_update{};
  /// Calls the source's `restore_order`; empty if the source has no such member.
  std::function<void(const Facts&)> restore_order{};
  std::function<std::optional<std::int64_t>()> size{};
  std::function<DataSize()> data_size{};
  /// Starts a pass over batches `first`, `first + stride`, ... The pass may end early once a stop is requested.
  std::function<Next(std::int64_t first, std::int64_t stride, at::Device, const BeforeDraw&, const std::stop_token&)>
      open{};
};

/// As much as can be known of a source without drawing a batch from it.
template <class Source>
Facts fingerprint_of(Source& source) {
  if constexpr (requires { Facts(source.fingerprint()); }) {
    return source.fingerprint();
  } else if constexpr (requires { source.set_epoch(0); }) {
    return {};
  } else if constexpr (std::ranges::contiguous_range<Source>) {
    Checksum content;
    for (const auto& batch : source) {
      const BatchInfo info = info_of(batch);
      content.add(little_endian(info.utterances.value_or(0)));
      for (const std::string& key : info.keys) {
        content.add(key);
      }
      for (const Shape& shape : info.shapes) {
        content.add(concat(at::IntArrayRef(shape)));
      }
    }
    return {{"batches", concat(std::ranges::distance(source), " (checksum ", content.text(), ")")}};
  } else {
    return {{"batches", size_of(source) ? concat(*size_of(source)) : "uncounted"}};
  }
}

template <class Source>
DataSize data_size_of(Source& source) {
  if constexpr (requires {
                  { source.data_size() } -> std::convertible_to<DataSize>;
                }) {
    return source.data_size();
  } else if constexpr (std::ranges::contiguous_range<Source>) {
    std::int64_t utterances = 0;
    std::int64_t frames = 0;
    for (const auto& batch : source) {
      const BatchInfo info = info_of(batch);
      utterances += info.utterances.value_or(0);
      frames += info.frames;
    }
    if (utterances > 0) {
      return {utterances, frames > 0 ? std::optional(static_cast<double>(frames) / 360000) : std::nullopt,
              static_cast<double>(utterances) / static_cast<double>(std::ranges::distance(source))};
    }
  }
  return {};
}

template <class Batch, class RunModel>
HostBatch host_batch_of(Loaded<Batch> loaded, const std::function<TermWeights(const Batch&)>& weigh,
                        const RunModel& run_model, const std::shared_ptr<InexactTerms>& inexact_terms) {
  HostBatch host{.info = {.utterances = 0, .empty = true}, .owns_memory = loaded.owns_memory};
  if (loaded.batch) {
    host.info = info_of(*loaded.batch);
    host.info.term_weights = weigh ? weigh(*loaded.batch) : TermWeights{};
    const auto step = [run_model, weights = host.info.term_weights, inexact_terms](Batch& batch) {
      StepOutput output = run_model(batch);
      inexact_terms->note(choose_terms_or_sum(output, weights));
      return output;
    };
    host.move_to = [batch = std::make_shared<Batch>(std::move(*loaded.batch)), step](at::Device device, bool copy) {
      return std::function<StepOutput()>(
          [moved = std::make_shared<Batch>(detail::move_batch(std::move(*batch), device, copy)), step] {
            return step(*moved);
          });
    };
  }
  host.info.hours = std::move(loaded.hours);
  host.info.unreadable = std::move(loaded.unreadable);
  return host;
}

template <class M, class Given, class RunModel>
DataSource erase_source(M& model, Given& given, const RunModel& run_model) {
  auto& source = source_of(given);
  using Batch = BatchOf<std::remove_reference_t<decltype(source)>>;
  const std::function<TermWeights(const Batch&)> weigh = term_weights_of<Batch>(model);
  DataSource erased{.has_loss_terms = weigh != nullptr};
  erased.describe = [&source, sharding = sharding_of(given)] {
    DatasetInfo info{.rejects = rejects_of(source), .fingerprint = fingerprint_of(source), .sharding = sharding};
    if constexpr (requires { bool(source.has_no_batches()); }) {
      info.empty = source.has_no_batches();
      info.unreadable = source.unreadable();
    } else {
      // A source with set_epoch may not know its size before the first call.
      info.empty = size_of(source) == 0 && (!info.rejects.empty() || !requires { source.set_epoch(0); });
    }
    return info;
  };
  if constexpr (requires(const Facts& saved) { source.restore_order(saved); }) {
    erased.restore_order = [&source](const Facts& saved) { source.restore_order(saved); };
  }
  erased.size = [&source] { return size_of(source); };
  erased.data_size = [&source] { return data_size_of(source); };
  erased.open = [&source, weigh, run_model, inexact_terms = erased.inexact_terms](
                    std::int64_t first, std::int64_t stride, at::Device device,
                    const DataSource::BeforeDraw& before_draw, const std::stop_token& stop) {
    return DataSource::Next([cursor = open_cursor(source, first, stride, device, before_draw, stop), weigh, run_model,
                             inexact_terms]() -> std::optional<HostBatch> {
      std::optional<Loaded<Batch>> loaded = cursor();
      return loaded ? std::optional(host_batch_of(std::move(*loaded), weigh, run_model, inexact_terms)) : std::nullopt;
    });
  };
  return erased;
}

template <class Source>
void set_epoch_of(Source& source, std::uint64_t seed, std::int64_t epoch, const DataSource::BeforeDraw& before_draw) {
  if constexpr (requires { source.set_seed(seed); }) {
    source.set_seed(seed);
  }
  if constexpr (requires { source.set_epoch(epoch); }) {
    before_draw(-1);
    source.set_epoch(epoch);
  }
}

template <class M, class Given>
DataSource training_source(M& model, Given& given) {
  DataSource erased =
      erase_source(model, given, [&model](auto& batch) -> StepOutput { return train_step(model, batch); });
  erased.set_epoch = [&given](std::uint64_t seed, std::int64_t epoch, const DataSource::BeforeDraw& before_draw) {
    set_epoch_of(source_of(given), seed, epoch, before_draw);
  };
  if constexpr (requires { source_of(given).set_batches_per_update(1); }) {
    erased.set_batches_per_update = [&given](std::int64_t count) { source_of(given).set_batches_per_update(count); };
  }
  return erased;
}

template <class T>
inline constexpr bool is_named = false;
template <class Source>
inline constexpr bool is_named<NamedData<Source>> = true;

template <class T>
inline constexpr bool is_list_of_named = false;
template <class Source>
inline constexpr bool is_list_of_named<std::vector<NamedData<Source>>> = true;
template <class... Sources>
inline constexpr bool is_list_of_named<std::tuple<NamedData<Sources>...>> = true;

template <class M, class Given>
std::vector<DataSource> validation_sources(M& model, Given& given) {
  using Plain = std::remove_const_t<Given>;
  std::vector<DataSource> all;
  [[maybe_unused]] const auto add = [&](auto& set) {
    for (DataSource& source : validation_sources(model, set.source)) {
      source.name = set.name;
      all.push_back(std::move(source));
    }
  };
  if constexpr (is_named<Plain>) {
    add(given);
  } else if constexpr (is_list_of_named<Plain> && TupleLike<Plain>) {
    std::apply([&](auto&... sets) { (add(sets), ...); }, given);
  } else if constexpr (is_list_of_named<Plain>) {
    std::ranges::for_each(given, add);
  } else if constexpr (check_source<Given>()) {
    all.push_back(
        erase_source(model, given, [&model](auto& batch) -> StepOutput { return validation_step(model, batch); }));
  }
  return all;
}

}  // namespace etude::detail
