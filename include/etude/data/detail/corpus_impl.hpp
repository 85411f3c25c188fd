// The definitions for etude/data/corpus.hpp.
#pragma once

#include <algorithm>
#include <cstring>

#include "etude/data/corpus.hpp"
#include "etude/data/detail/forms/corpus_files.hpp"
#include "etude/data/detail/index/index_location.hpp"
#include "etude/data/detail/index/shared_file.hpp"
#include "etude/data/read_manifest.hpp"

namespace etude {

namespace detail {

/// So many records are read in one call.
inline constexpr std::size_t kRecordBlock = 4096;

inline bool is_pattern(const std::filesystem::path& path) {
  return is_parquet_wildcard(path) || expand_pattern(path).front() != path.string();
}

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
    const bool reads_no_more =
        !options.seconds_of ||
        (summary.has_measured_any_format &&
         (summary.has_used_ffmpeg || open_media.load() == nullptr || options.reader_version == 1));
    return summary.stamps.are_current() && (summary.unreadable.empty() || reads_no_more);
  };
  const auto make = [&](const std::filesystem::path& path) {
    CorpusFiles(corpus, options.use_features).write_index(corpus, options, path);
  };
  // A mistyped path should leave no folder for an index behind.
  if (std::error_code code; !std::filesystem::exists(corpus, code) && !is_pattern(corpus)) {
    throw InputError("cannot open " + corpus.string() + ": No such file or directory; check the path");
  }
  if (!open_or_make(index_folders(corpus, options), index_name(corpus, options), options.on_progress, try_open, make)) {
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

}  // namespace detail

ETUDE_INLINE Corpus::Corpus(const std::filesystem::path& path, CorpusOptions options)
    : path_(path),
      options_(std::move(options)),
      index_(detail::open_index(detail::corpus_path(path), options_)),
      left_out_(index_->table().size()),
      rejects_(index_->summary().rejects) {}

ETUDE_INLINE Corpus::Corpus(const Manifest& manifest, std::filesystem::path path)
    : path_(std::move(path)),
      index_(std::make_shared<const detail::IndexFile>(manifest)),
      left_out_(manifest.size()),
      rejects_(index_->summary().rejects) {}

ETUDE_INLINE std::int64_t Corpus::source_len(std::size_t index) const {
  return source_lens_ ? source_lens_.get()[index] : index_->table()[index].source_len;
}

ETUDE_INLINE std::int64_t Corpus::target_len(std::size_t index) const {
  return target_lens_ ? target_lens_.get()[index] : index_->table()[index].target_len;
}

ETUDE_INLINE Utterance Corpus::with_lengths(std::size_t index, Utterance utterance) const {
  utterance.source_len = source_len(index);
  utterance.target_len = target_len(index);
  if (utterance.is_packed) {
    utterance.parquet = options_.parquet;
  }
  return utterance;
}

ETUDE_INLINE const std::filesystem::path& Corpus::index_path() const { return index_->path(); }

ETUDE_INLINE const std::vector<Reject>& Corpus::unreadable() const { return index_->summary().unreadable; }

ETUDE_INLINE Utterance Corpus::operator[](std::size_t index) const {
  detail::require_option(index < size(), "an utterance's place", index, "below the corpus's size");
  return with_lengths(index, index_->at(index));
}

ETUDE_INLINE double Corpus::hours() const {
  std::uint64_t frames = 0;
  for (std::size_t i = 0; i < size(); ++i) {
    frames += left_out_[i] ? 0 : source_len(i);
  }
  return static_cast<double>(frames) / frames_per_hour_;
}

ETUDE_INLINE void Corpus::for_each(const std::function<void(const Utterance&)>& visit, std::size_t at_most) const {
  const std::size_t count = std::min(at_most, size());
  const std::size_t block = count == size() ? detail::kRecordBlock : 1;
  ProgressTask task(options_.on_progress, "reading " + path_.filename().string());
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t first = done * size() / count;
    index_->read(first, std::min(size(), first + block), [&](std::size_t index, Utterance utterance) {
      if (!left_out_[index]) {
        visit(with_lengths(index, std::move(utterance)));
      }
    });
    task.advance(static_cast<std::int64_t>(std::min(block, count - done)), static_cast<std::int64_t>(count));
  }
}

ETUDE_INLINE void Corpus::leave_out(const std::string& reason, const std::function<bool(std::size_t)>& unfit) {
  leave_out([&](std::size_t i) { return unfit(i) ? &reason : nullptr; });
}

ETUDE_INLINE void Corpus::leave_out(const std::function<const std::string*(std::size_t)>& reason_for) {
  detail::RejectList list(rejects_);
  for (std::size_t i = 0; i < size(); ++i) {
    if (const std::string* reason = left_out_[i] ? nullptr : reason_for(i)) {
      left_out_[i] = true;
      if (!faults_.contains(i)) {  // an unreadable utterance is reported as such
        list.add(*reason, [&] { return index_->at(i).key; });
      }
    }
  }
}

ETUDE_INLINE std::uint32_t Corpus::file_stamp(const Utterance& utterance) {
  if (utterance.bytes > 0 || utterance.recording) {
    return 0;
  }
  try {
    const std::string stamp = detail::stamp_of(utterance.audio_path());
    return stamp.empty() ? kNoFile : std::max(kNoFile + 1, detail::record_checksum(stamp));
  } catch (const InputError&) {
    return kNoFile;  // reading the utterance will say what is wrong
  }
}

ETUDE_INLINE void Corpus::require_unchanged(const Utterance& utterance) const {
  if (utterance.bytes == 0) {
    return;
  }
  const std::map<std::string, std::string>& stamps = index_->summary().stamps.by_path;
  const auto indexed =
      stamps.find(stamps.contains(utterance.source) ? utterance.source : utterance.audio_path().string());
  if (indexed == stamps.end()) {
    return;
  }
  // A file that has gone makes its utterances unreadable.
  if (const std::string now = detail::stamp_of(indexed->first); !now.empty() && now != indexed->second) {
    throw InputError(indexed->first +
                     " has changed during the run: start the run again, once the file has been written");
  }
}

ETUDE_INLINE const std::string& Corpus::content() const { return index_->summary().content; }

ETUDE_INLINE void Corpus::reject_by_length(const std::string& reason,
                                           const std::function<bool(std::int64_t, std::int64_t)>& unfit) {
  leave_out(reason, [&](std::size_t i) { return unfit(source_len(i), target_len(i)); });
}

ETUDE_INLINE void Corpus::limit_lengths(const LengthLimits& limits) {
  for (const auto& [reason, unfit] : limits.tests({})) {
    reject_by_length(reason, unfit);
  }
}

ETUDE_INLINE void Corpus::reject_if(const std::string& reason, const std::function<bool(const Utterance&)>& unfit,
                                    const std::string& cache_name) {
  const Column found = column("filtering the transcripts", unfit, cache_name.empty() ? "" : "reject_if " + cache_name);
  leave_out(reason, [&](std::size_t i) { return found.get()[i] != 0; });
}

ETUDE_INLINE void Corpus::visit_all(const std::string& task,
                                    const std::function<void(std::size_t, const Utterance&)>& visit) const {
  ProgressTask progress(options_.on_progress, task);
  const auto advance = [&](std::size_t count) {
    progress.advance(static_cast<std::int64_t>(count), static_cast<std::int64_t>(size()));
  };
  const std::size_t block = std::clamp<std::size_t>(size() / 64, 1, detail::kRecordBlock);
  detail::OrderedPool<std::size_t> pool(options_.num_workers);
  for (std::size_t first = 0; first < size(); first += block) {
    const auto visit_block = [this, &visit, first, end = std::min(size(), first + block)] {
      index_->read(first, end, [&](std::size_t index, Utterance utterance) {
        visit(index, with_lengths(index, std::move(utterance)));
      });
      return end - first;
    };
    pool.submit(visit_block, advance);
  }
  pool.drain(advance);
}

ETUDE_INLINE Corpus::Column Corpus::column(const std::string& task,
                                           const std::function<std::uint32_t(const Utterance&)>& measure,
                                           const std::string& cache_name) const {
  const auto measure_all = [&] {
    std::string all(size() * sizeof(std::uint32_t), '\0');
    visit_all(task, [&](std::size_t index, const Utterance& utterance) {
      const std::uint32_t number = measure(utterance);
      std::memcpy(all.data() + (index * sizeof(number)), &number, sizeof(number));
    });
    return all;
  };
  return std::reinterpret_pointer_cast<std::uint32_t>(
      mapped(cache_name.empty() ? "" : "column " + cache_name, measure_all).first);
}

ETUDE_INLINE std::string Corpus::cached(const std::string& name, const std::function<std::string()>& make) const {
  const auto [text, bytes] = mapped(name, make);
  return {text.get(), bytes};
}

ETUDE_INLINE std::pair<std::shared_ptr<char>, std::size_t> Corpus::mapped(
    const std::string& name, const std::function<std::string()>& make,
    const std::function<bool(const std::shared_ptr<char>&)>& is_current) const {
  // The file is a checksum of the index's id and the text, and then the text.
  const auto checksum_of = [&](std::string_view text) { return detail::Checksum().add(index_->id()).add(text).text(); };
  std::pair<std::shared_ptr<char>, std::size_t> text;
  const auto try_open = [&](const std::filesystem::path& path) {
    try {
      const detail::InputFile file(path);
      const std::string checksum = file.read(0, 16, "its checksum");
      text = {detail::map_file(file, checksum.size(), PROT_READ | PROT_WRITE), file.size() - checksum.size()};
      if (checksum != checksum_of({text.first.get(), text.second})) {
        return false;
      }
    } catch (const InputError&) {
      return false;
    }
    return !is_current || is_current(text.first);
  };
  const auto write = [&](const std::filesystem::path& path) {
    const std::string made = make();
    detail::File(path, O_WRONLY | O_CREAT | O_EXCL).write(checksum_of(made) + made);
  };
  if (!name.empty() && !index_path().empty()) {
    const std::string file_name = index_path().stem().string() + "." + detail::Checksum().add(name).text() + ".cache";
    // The index may be a shared one, in an `index_dir` that this user cannot write to.
    std::vector<std::filesystem::path> folders = detail::index_folders(detail::corpus_path(path_), options_);
    if (!options_.index_dir.empty()) {
      folders.push_back(detail::index_folders(detail::corpus_path(path_), {}).back());
    }
    if (detail::open_or_make(folders, file_name, options_.on_progress, try_open, write)) {
      return text;
    }
  }
  const auto made = std::make_shared<std::string>(make());
  return {{made, made->data()}, made->size()};
}

ETUDE_INLINE bool needs_index(const std::filesystem::path& path, double manifest_mb) {
  std::error_code code;
  const std::filesystem::file_status status = std::filesystem::status(path, code);
  if (std::filesystem::exists(status) ? std::filesystem::is_other(status) : !detail::is_pattern(path)) {
    return false;  // a pipe can only be read once, and read_manifest says what is wrong with a missing file
  }
  const detail::CorpusFiles found(path);
  if (!found.are_plain()) {
    return true;
  }
  double bytes = 0;
  for (const detail::CorpusFile& file : found.files()) {
    bytes += static_cast<double>(std::filesystem::file_size(file.path)) * (file.path.extension() == ".gz" ? 10 : 1);
  }
  return bytes > manifest_mb * 1e6 ||
         std::ranges::any_of(found.files(), detail::names_stored_data, &detail::CorpusFile::path);
}

}  // namespace etude
