// The weights-only files, which are made from committed checkpoints and can always be made again.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/used_weights.hpp"
#include "etude/formats/detail/zip.hpp"
#include "etude/formats/pt_writer.hpp"

namespace etude::detail {

/// The mean of one tensor over the checkpoints, summed in fp64. A counter, mask or table of integers has no meaningful
/// mean, so it comes from the first, as does a buffer that forward has resized between saves.
inline at::Tensor mean_of(const std::vector<UsedWeights>& sources, const std::string& name) {
  at::Tensor first = sources.front().read(name);
  if (sources.size() == 1 || !(first.is_floating_point() || first.is_complex())) {
    return first;
  }
  const at::Tensor sum = first.to(first.is_complex() ? at::kComplexDouble : at::kDouble, false, /*copy=*/true);
  for (auto source = sources.begin() + 1; source != sources.end(); ++source) {
    const at::Tensor next = source->read(name);
    if (next.sizes() != first.sizes()) {
      return first;
    }
    sum.add_(next);
  }
  return sum.div_(std::ssize(sources)).to(first.dtype());
}

inline std::string export_mark(const std::filesystem::path& path) { return "etude/" + path.filename().string(); }

/// Whether `export_weights` wrote this file under this name, as opposed to a user.
inline bool is_own_export(const std::filesystem::path& path) {
  try {
    const InputFile file(path);
    return ZipDirectory(file).find(export_mark(path)).has_value();
  } catch (const InputError&) {
    return false;
  }
}

/// Writes the mean of the sources, holding one tensor of one of them at a time.
inline void export_weights(const std::filesystem::path& path, const std::vector<UsedWeights>& sources,
                           const std::vector<std::string>& excludes) {
  replace_file(path, [&](const File& file) {
    PtWriter writer(file);
    for (const auto& entry : sources.front().names()) {
      if (!any_matches(excludes, entry.first)) {
        writer.add(entry.first, entry.second, [&] { return mean_of(sources, entry.first); });
      }
    }
    writer.mark(export_mark(path));
    writer.finish();
  });
}

}  // namespace etude::detail
