// The definitions for etude/data/read_manifest.hpp.
#pragma once

#include "etude/core/version.hpp"
#include "etude/data/detail/forms/manifest_file.hpp"
#include "etude/data/read_manifest.hpp"

namespace etude {

ETUDE_INLINE Manifest read_manifest(const std::filesystem::path& path, const ManifestOptions& options) {
  detail::require_option(options.slice >= 0 && options.slice < options.num_slices, "slice", options.slice,
                         "from 0 to num_slices - 1");
  detail::ManifestBuilder manifest(options);
  detail::LhotseReader cuts(manifest);
  const std::vector<std::filesystem::path> parts = detail::read_one(path, manifest, cuts, options.num_slices == 1);
  const std::int64_t count = std::ssize(parts);
  if (count > 0 && count < options.num_slices) {
    throw InputError(
        detail::concat(path.string(), " lists ", count, " manifests: lower data_split_num from ", options.num_slices));
  }
  for (std::int64_t i = options.slice * count / options.num_slices;
       i < (options.slice + 1) * count / options.num_slices; ++i) {
    if (!detail::read_one(parts[i], manifest, cuts, /*may_add=*/true).empty()) {
      throw InputError(
          detail::concat(path.string(), " lists ", parts[i].string(), ", which is a list too: join the two"));
    }
  }
  cuts.reject_unused_supervisions();
  return manifest.finish();
}

}  // namespace etude
