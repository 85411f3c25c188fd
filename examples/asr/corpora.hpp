// How etude-asr opens corpora, with the optional libraries that it was built with.
#pragma once

#include <filesystem>
#include <iostream>
#include <vector>

#include "etude/data/corpus.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/report/printable.hpp"
#include "etude/report/progress_bar.hpp"
#include "etude/speech/audio.hpp"

#ifdef ETUDE_WITH_ARCHIVE
#include "etude/data/shards.hpp"
#endif
#ifdef ETUDE_WITH_HDF5
#include "etude/data/hdf5.hpp"
#endif
#ifdef ETUDE_WITH_PARQUET
#include "etude/data/parquet.hpp"
#endif

namespace asr {

inline etude::CorpusOptions with_readers(etude::CorpusOptions options) {
#ifdef ETUDE_WITH_ARCHIVE
  options.list_tar = etude::list_tar;
#endif
#ifdef ETUDE_WITH_HDF5
  options.open_hdf5 = etude::open_hdf5;
#endif
#ifdef ETUDE_WITH_PARQUET
  options.parquet = etude::parquet_reader();
#endif
  options.seconds_of = etude::seconds_of;
  return options;
}

/// A line for each utterance that a corpus leaves out.
inline std::string lines_on(const std::vector<etude::Reject>& rejects) {
  std::string lines;
  for (const etude::Reject& reject : rejects) {
    lines += c10::str(reject.key, reject.count > 1 ? c10::str(" and ", reject.count - 1, " more are") : " is",
                      " left out: ", reject.reason, "\n");
  }
  return etude::printable(lines);
}

/// Visits the utterances of a corpus of any form, and names those that it leaves out. It is an error if an utterance is
/// unreadable.
inline void for_each_utterance(const std::filesystem::path& path, const etude::CorpusOptions& options,
                               const std::function<void(const etude::Utterance&)>& visit) {
  if (!options.use_features && !etude::needs_index(path)) {
    const etude::Manifest manifest = etude::read_manifest(path, {.require_target = options.require_target,
                                                                 .seconds_of = nullptr,
                                                                 .on_progress = options.on_progress,
                                                                 .text_columns = options.text_columns});
    std::cerr << lines_on(manifest.rejects);
    std::ranges::for_each(manifest.utterances, std::cref(visit));
    return;
  }
  const etude::Corpus corpus(path, with_readers(options));
  if (const std::vector<etude::Reject>& bad = corpus.unreadable(); !bad.empty()) {
    throw etude::InputError("'" + bad.front().key + "' is unreadable: " + bad.front().reason);
  }
  std::cerr << lines_on(corpus.rejects());
  corpus.for_each(visit);
}

}  // namespace asr
