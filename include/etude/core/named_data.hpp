// Validation sets with names.
#pragma once

#include <string>
#include <utility>

namespace etude {

/// A data source and its name. Refers to a source that was given as a variable, and owns a temporary source.
template <class Source>
struct NamedData {
  /// The set's name in reports and metrics.
  std::string name;
  /// The set's batches.
  Source source;
};

/// Names a validation set. `fit` and `validate` take one named set, or a `std::tuple` or `std::vector` of named sets,
/// and report each set apart. Ranking, early stopping and schedulers then take a metric as "<name>/<metric>"; a bare
/// name means the first set's metric.
template <class Source>
NamedData<Source> named(std::string name, Source&& source) {
  return {std::move(name), std::forward<Source>(source)};
}

}  // namespace etude
