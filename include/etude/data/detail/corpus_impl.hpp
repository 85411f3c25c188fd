// The definitions for etude/data/corpus.hpp.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/corpus.hpp"
#include "etude/data/detail/index/index_builder.hpp"
#include "etude/data/detail/index/index_location.hpp"
#include "etude/data/detail/index/shared_file.hpp"
#include "etude/data/read_manifest.hpp"

namespace etude {

namespace detail {

/// So many records are read in one call.
inline constexpr std::size_t kRecordBlock = 4096;

inline std::shared_ptr<const IndexFile> open_index(const std::filesystem::path& corpus, const CorpusOptions& options) {
  require_option(options.num_workers >= 0 && options.num_workers <= 1024, "num_workers", options.num_workers,
                 "from 0 to 1024");
  std::shared_ptr<const IndexFile> index;
  const auto try_open = [&](const std::filesystem::path& path) {
    try {
      index = std::make_shared<const IndexFile>(path);
    } catch (const InputError&) {
      return false;
    }
    const IndexSummary& summary = index->summary();
    return summary.stamps.are_current() &&
           (summary.unreadable.empty() || summary.has_measured_any_format || !options.seconds_of);
  };
  const auto make = [&](const std::filesystem::path& path) {
    IndexBuilder(corpus, CorpusFiles(corpus, options.use_features), options, path).build();
  };
  // A slip in the path should leave no folder for an index behind.
  if (std::error_code code;
      !std::filesystem::exists(corpus, code) && expand_pattern(corpus).front() == corpus.string()) {
    throw InputError("cannot open " + corpus.string() + ": No such file or directory; check the path");
  }
  if (!SharedFile(index_folders(corpus, options), index_name(corpus, options), options.on_progress)
           .open_or_make(try_open, make)) {
    throw InputError(corpus.string() + " has changed while it was being indexed: start again once it has been written");
  }
  return index;
}

/// Whether any of a manifest's rows names features, or a place in an archive.
inline bool names_stored_data(const std::filesystem::path& path) {
  try {
    return std::ranges::any_of(
        read_manifest(path, {.require_target = false, .seconds_of = nullptr}).utterances,
        [](const Utterance& u) { return extension_of(u.source) == "npy" || archive_place(u.source); });
  } catch (const NeedsIndex&) {
    return true;
  }
}

/// The places of the utterances that are `unfit`, as `put_number` writes them.
inline std::string find_unfit(const IndexFile& index, const std::function<bool(const Utterance&)>& unfit,
                              const CorpusOptions& options) {
  const std::size_t size = index.table().size();
  ProgressTask task(options.on_progress, "filtering the transcripts");
  std::string all;
  OrderedJobs<std::string> jobs(options.num_workers, [&](const std::string& places) { all += places; });
  for (std::size_t first = 0; first < size; first += kRecordBlock) {
    task.update(static_cast<std::int64_t>(first), static_cast<double>(first) / static_cast<double>(size));
    jobs.submit([&, first] {
      std::string places;
      index.read(first, std::min(size, first + kRecordBlock), [&](std::size_t place, const Utterance& utterance) {
        if (unfit(utterance)) {
          put_number(places, place);
        }
      });
      return places;
    });
  }
  jobs.finish();
  return all;
}

}  // namespace detail

ETUDE_INLINE Corpus::Corpus(const std::filesystem::path& path, CorpusOptions options)
    : path_(path),
      options_(std::move(options)),
      index_(detail::open_index(detail::corpus_path(path), options_)),
      left_out_(index_->table().size()),
      rejects_(index_->summary().rejects) {}

ETUDE_INLINE const std::filesystem::path& Corpus::index_path() const { return index_->path(); }

ETUDE_INLINE const std::vector<Reject>& Corpus::unreadable() const { return index_->summary().unreadable; }

ETUDE_INLINE Utterance Corpus::operator[](std::size_t index) const {
  detail::require_option(index < size(), "an utterance's place", index, "below the corpus's size");
  return index_->at(index);
}

ETUDE_INLINE double Corpus::hours() const {
  std::uint64_t frames = 0;
  for (std::size_t i = 0; i < size(); ++i) {
    frames += left_out_[i] ? 0 : index_->table()[i].source_len;
  }
  return static_cast<double>(frames) / 360000;
}

ETUDE_INLINE void Corpus::for_each(const std::function<void(const Utterance&)>& visit, std::size_t at_most) const {
  const std::size_t count = std::min(at_most, size());
  const std::size_t block = count == size() ? detail::kRecordBlock : 1;
  ProgressTask task(options_.on_progress, "reading " + path_.filename().string());
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t first = done * size() / count;
    index_->read(first, std::min(size(), first + block), [&](std::size_t index, const Utterance& utterance) {
      if (!left_out_[index]) {
        visit(utterance);
      }
    });
    task.advance(static_cast<std::int64_t>(std::min(block, count - done)), static_cast<std::int64_t>(count));
  }
}

ETUDE_INLINE void Corpus::leave_out(const std::string& reason, const std::function<bool(std::size_t)>& unfit) {
  detail::RejectList list(rejects_);
  for (std::size_t i = 0; i < size(); ++i) {
    if (!left_out_[i] && unfit(i)) {
      left_out_[i] = true;
      list.add(reason, [&] { return index_->at(i).key; });
    }
  }
}

ETUDE_INLINE void Corpus::reject_by_length(const std::string& reason,
                                           const std::function<bool(std::int64_t, std::int64_t)>& unfit) {
  leave_out(reason, [&unfit, table = index_->table()](std::size_t i) {
    return unfit(table[i].source_len, table[i].target_len);
  });
}

ETUDE_INLINE void Corpus::limit_lengths(const LengthLimits& limits) {
  for (const auto& [reason, unfit] : detail::tests_of(limits)) {
    reject_by_length(reason, unfit);
  }
}

ETUDE_INLINE void Corpus::reject_if(const std::string& reason, const std::function<bool(const Utterance&)>& unfit,
                                    const std::string& cache_name) {
  const auto find = [&] { return detail::find_unfit(*index_, unfit, options_); };
  const std::string places = cache_name.empty() ? find() : cached("reject_if " + cache_name, find);
  std::vector<bool> found(size());
  for (detail::RecordReader in(places); !in.at_end();) {
    found.at(in.number()) = true;
  }
  leave_out(reason, [&](std::size_t i) { return static_cast<bool>(found[i]); });
}

ETUDE_INLINE std::string Corpus::cached(const std::string& name, const std::function<std::string()>& make) const {
  // The file is a checksum of the index's id and the text, and then the text.
  const auto checksum_of = [&](const std::string& text) {
    return detail::Checksum().add(index_->id()).add(text).text();
  };
  std::string text;
  const auto try_open = [&](const std::filesystem::path& path) {
    try {
      const detail::InputFile file(path);
      const std::string checksum = file.read(0, 16, "its checksum");
      text = file.read(checksum.size(), file.size() - checksum.size(), "its text");
      return checksum == checksum_of(text);
    } catch (const InputError&) {
      return false;
    }
  };
  const auto write = [&](const std::filesystem::path& path) {
    const std::string made = make();
    detail::File(path, O_WRONLY | O_CREAT | O_EXCL).write(checksum_of(made) + made);
  };
  const std::string file_name = index_path().stem().string() + "." + detail::Checksum().add(name).text() + ".cache";
  const detail::SharedFile file(detail::index_folders(detail::corpus_path(path_), options_), file_name,
                                options_.on_progress);
  return file.open_or_make(try_open, write) ? text : make();
}

ETUDE_INLINE bool needs_index(const std::filesystem::path& path, double manifest_mb) {
  std::error_code code;
  const std::filesystem::file_status status = std::filesystem::status(path, code);
  if (std::filesystem::exists(status) ? std::filesystem::is_other(status)
                                      : detail::expand_pattern(path).front() == path.string()) {
    return false;  // a pipe can only be read once, and read_manifest says what is wrong with a missing file
  }
  const detail::CorpusFiles found(path);
  double bytes = 0;
  for (const detail::CorpusFile& file : found.files) {
    if (file.form != detail::CorpusForm::manifest || detail::is_kaldi_file(file.path, "feats.scp")) {
      return true;
    }
    bytes += static_cast<double>(std::filesystem::file_size(file.path)) * (file.path.extension() == ".gz" ? 10 : 1);
  }
  if (found.has_pattern || bytes > manifest_mb * 1e6) {
    return true;
  }
  return std::ranges::any_of(found.files,
                             [](const detail::CorpusFile& file) { return detail::names_stored_data(file.path); });
}

}  // namespace etude
