// Small corpora in shards and archives.
#pragma once

#include <archive.h>
#include <archive_entry.h>

#include "etude/data/hdf5.hpp"
#include "etude/data/shards.hpp"
#include "etude/speech/dataset.hpp"
#include "support/tones.hpp"

namespace testing {

using Members = std::vector<std::pair<std::string, std::string>>;

inline etude::CorpusOptions all_readers() {
  return {
      .num_workers = 2, .list_tar = etude::list_tar, .open_hdf5 = etude::open_hdf5, .seconds_of = etude::seconds_of};
}

inline fs::path write_tar(const fs::path& path, const Members& members) {
  fs::create_directories(path.parent_path());
  const std::unique_ptr<archive, int (*)(archive*)> out(archive_write_new(), archive_write_free);
  archive_write_set_format_gnutar(out.get());
  REQUIRE(archive_write_open_filename(out.get(), path.c_str()) == ARCHIVE_OK);
  for (const auto& [name, content] : members) {
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), name.c_str());
    archive_entry_set_filetype(entry.get(), AE_IFREG);
    archive_entry_set_size(entry.get(), std::ssize(content));
    archive_write_header(out.get(), entry.get());
    archive_write_data(out.get(), content.data(), content.size());
  }
  return path;
}

/// A WAV file at 16 kHz of so many frames of 10 ms, whose noise follows from `seed`.
inline std::string wav_bytes(std::uint32_t frames, std::uint64_t seed = 0) {
  using etude::detail::little_endian;
  const std::uint32_t size = frames * 320;
  std::string bytes = "RIFF" + little_endian(size + 36) + "WAVEfmt " + little_endian(16) + little_endian(0x10001) +
                      little_endian(16000) + little_endian(32000) + little_endian(0x100002) + "data" +
                      little_endian(size);
  for (etude::Rng rng(seed); bytes.size() < size + 44;) {
    bytes += little_endian(rng.bits());
  }
  return bytes;
}

/// A .npy file of a matrix in fp32.
inline std::string npy_bytes(const Tensor& matrix) {
  std::string header =
      c10::str("{'descr': '<f4', 'fortran_order': False, 'shape': (", matrix.size(0), ", ", matrix.size(1), "), }");
  header.resize(117, ' ');
  const Tensor rows = matrix.contiguous();
  return std::string("\x93NUMPY\1\0\x76\0", 10) + header + "\n" +
         std::string(static_cast<const char*>(rows.const_data_ptr()), rows.nbytes());
}

/// A frame for each 10 ms, up to a second.
struct SecondOfFrames : etude::Frontend {
  int sample_rate() const override { return 16000; }
  std::int64_t output_size() const override { return 1; }
  std::int64_t num_frames(std::int64_t samples) const override { return samples / 160; }
  std::int64_t max_samples() const override { return 16000; }
  Tensor forward(std::vector<float> samples, etude::Rng& /*rng*/) const override {
    return torch::zeros({num_frames(std::ssize(samples)), 1});
  }
};

/// WeNet's shards with so many utterances each, and their list. The keys are "<name><shard>-<number>".
inline fs::path write_shards(const TempDir& dir, const std::string& name, const std::vector<int>& sizes,
                             std::int64_t most_frames = 20) {
  etude::Rng rng(sizes.size());
  std::string list;
  for (std::size_t shard = 0; shard < sizes.size(); ++shard) {
    Members members;
    for (int i = 0; i < sizes[shard]; ++i) {
      const std::string key = c10::str(name, shard, "-", i);
      members.emplace_back(key + ".txt", std::string(1 + (i % 2), 'a'));
      members.emplace_back(key + ".wav", wav_bytes(rng.integer(1 + (most_frames / 4), most_frames), rng.bits()));
    }
    list += write_tar(dir / c10::str(name, "/", shard, ".tar"), members).string() + "\n";
  }
  return dir.write(name + ".list", list);
}

/// A manifest whose audio is not there, with keys "<name><number>".
inline fs::path write_lengths(const TempDir& dir, const std::string& name, int count, std::int64_t longest = 500) {
  etude::Rng rng(count);
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += c10::str(R"({"key": ")", name, i, R"(", "source": "a.wav", "target": "A", "source_len": )",
                     rng.integer(longest / 5, longest), "}\n");
  }
  return dir.write(name + ".jsonl", text);
}

inline std::vector<std::string> keys_in(const etude::Corpus& corpus) {
  std::vector<std::string> keys;
  corpus.for_each([&](const etude::Utterance& utterance) { keys.push_back(utterance.key); });
  return keys;
}

/// "key: reason", a line each.
inline std::string faults_of(const etude::Corpus& corpus) {
  std::string text;
  for (const etude::Reject& reject : corpus.unreadable()) {
    text += reject.key + ": " + reject.reason + "\n";
  }
  return text;
}

}  // namespace testing
