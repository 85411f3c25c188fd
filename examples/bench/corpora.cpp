// Indexed corpora: starting on a large manifest, and reading shards.
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>

#include <fstream>

#include "bench/contest.hpp"
#include "etude/data/shards.hpp"
#include "etude/speech/dataset.hpp"
#include "etude/speech/fbank.hpp"
#include "etude/testing/temp_dir.hpp"
#include "support/resident.hpp"

namespace bench {
namespace {

constexpr int kCorpusRanks = 4;
constexpr etude::SamplerOptions kCorpusBatching{.batch_type = etude::BatchType::length, .batch_size = 25000};

void write_noise(const std::filesystem::path& path, std::int64_t frames) {
  SF_INFO info{};
  info.samplerate = 16000;
  info.channels = 1;
  info.format = SF_FORMAT_WAV | SF_FORMAT_PCM_16;
  const torch::Tensor samples = torch::rand({160 * frames}) - 0.5;
  const std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file(sf_open(path.c_str(), SFM_WRITE, &info), sf_close);
  sf_writef_float(file.get(), samples.data_ptr<float>(), samples.numel());
}

/// 6,000 recordings of 2 to 15 s in WeNet's form, in shards of 20 to 220. Gives their lengths.
std::vector<std::int64_t> write_noise_shards(const std::filesystem::path& dir) {
  std::filesystem::create_directories(dir);
  etude::Rng rng(1);
  std::vector<std::int64_t> lengths;
  while (lengths.size() < 6000) {
    const std::unique_ptr<archive, int (*)(archive*)> tar(archive_write_new(), archive_write_free);
    archive_write_set_format_ustar(tar.get());
    archive_write_open_filename(tar.get(), (dir / c10::str(lengths.size(), ".tar")).c_str());
    const auto add = [&](const std::string& name, const std::string& content) {
      const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
      archive_entry_set_pathname(entry.get(), name.c_str());
      archive_entry_set_filetype(entry.get(), AE_IFREG);
      archive_entry_set_size(entry.get(), std::ssize(content));
      archive_write_header(tar.get(), entry.get());
      archive_write_data(tar.get(), content.data(), content.size());
    };
    for (std::int64_t left = rng.integer(20, 220); left > 0 && lengths.size() < 6000; --left) {
      write_noise(dir / "one.wav", lengths.emplace_back(rng.integer(200, 1500)));
      add(c10::str(lengths.size(), ".txt"), "A SENTENCE OF ABOUT THE LENGTH THAT READ SPEECH HAS IN MOST CORPORA");
      add(c10::str(lengths.size(), ".wav"), (std::ostringstream() << std::ifstream(dir / "one.wav").rdbuf()).str());
    }
  }
  return lengths;
}

/// The samples of every `stride`th batch of an epoch, read and decoded on this thread.
std::int64_t decode_epoch(const etude::CorpusSampler& sampler, int first = 0, int stride = 1) {
  const etude::Loader loader(sampler, [&](const etude::Indices& indices, etude::Rng&) {
    std::int64_t samples = 0;
    for (const std::size_t index : indices) {
      samples += std::ssize(etude::read_audio(sampler[index], 16000));
    }
    return samples;
  });
  std::int64_t all = 0;
  for (auto stream = loader.stream(first, stride); const auto samples = stream.next();) {
    all += *samples;
  }
  return all;
}

/// Gives the shards' size.
double drop_from_page_cache(const std::filesystem::path& dir) {
  double bytes = 0;
  for (const auto& item : std::filesystem::directory_iterator(dir)) {
    const int file = ::open(item.path().c_str(), O_RDONLY | O_CLOEXEC);
    ::fdatasync(file);
    ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    ::close(file);
    bytes += item.path().extension() == ".tar" ? static_cast<double>(item.file_size()) : 0;
  }
  return bytes;
}

}  // namespace

nlohmann::json open_corpus(const std::string& variant, const std::filesystem::path& path) {
  if (variant == "index") {
    const etude::testing::TempDir dir;
    const etude::Corpus corpus(path, {.index_dir = dir.path()});
    return {{"index_mb", static_cast<double>(std::filesystem::file_size(corpus.index_path())) / 1e6},
            {"peak_mb", support::memory_figure("VmHWM") / 1e6}};
  }
  if (variant == "check") {  // the first start on an index, which reads each recording
    for (const auto& item : std::filesystem::directory_iterator(etude::Corpus(path).index_path().parent_path())) {
      if (item.path().extension() == ".cache" &&
          item.path().filename().string().starts_with(path.filename().string())) {
        std::filesystem::remove(item.path());
      }
    }
  }
  const etude::World world = etude::World::from_env({.device = torch::kCPU});
  torch::set_num_threads(1);
  const std::int64_t workers = variant == "check" ? 4 : 1;
  const etude::SpeechDataset dataset(path, std::make_shared<etude::Fbank>(),
                                     {.data = {.sampler = kCorpusBatching, .loader = {.num_workers = workers}}});
  const auto encode = [](const etude::Utterance& u) { return etude::TokenIds(u.target.begin(), u.target.end()); };
  const auto loader = dataset.for_training({.encode = encode, .name = "bytes"});
  const std::int64_t batches = loader.size_if_known().value();  // which the trainer asks for
  const std::int64_t passed = variant == "resume" ? batches * 9 / 10 : 0;
  loader.stream(passed + world.rank(), world.size()).next().value();
  // The ranks share the files that they map: the libraries and the index.
  const double shared = support::memory_figure("RssFile");
  return {{"machine_mb", (shared + (world.size() * (support::memory_figure("VmHWM") - shared))) / 1e6}};
}

nlohmann::ordered_json large_corpora(const Settings& settings) {
  const etude::testing::TempDir dir;
  std::filesystem::create_directories(dir / "corpora/speech/train/audio");
  const auto source_of = [&](int /*id*/, std::int64_t frames) {
    return dir / c10::str("corpora/speech/train/audio/", frames / 100, ".wav");
  };
  for (int frames = 200; frames <= 1500; frames += 100) {
    write_noise(source_of(0, frames), frames + 50);
  }
  std::vector<Contender> contenders;
  for (const int millions : {1, 10}) {
    const std::filesystem::path path = write_large_manifest(dir.path(), millions, source_of);
    const etude::Corpus indexed(path);
    for (const std::string variant : {"index", "check", "start", "resume"}) {
      // Each round starts its processes anew, and that is part of its time.
      contenders.push_back({c10::str(millions, "M, ", variant), [=] {
                              const support::Stopwatch watch;
                              const Contender ranks = own(settings, variant, {"corpus", variant, path},
                                                          variant == "index" || variant == "check" ? 1 : kCorpusRanks);
                              nlohmann::json figures = ranks.round();
                              figures["ms"] = 1000 * watch.seconds();
                              return figures;
                            }});
    }
  }
  return contest(contenders, std::min(settings.rounds, 3), /*echo=*/true);
}

nlohmann::ordered_json shard_reads(const Settings& /*settings*/) {
  const etude::testing::TempDir dir;
  const std::vector<std::int64_t> lengths = write_noise_shards(dir / "shards");
  const etude::CorpusSampler sampler(etude::Corpus(dir / "shards", {.list_tar = etude::list_tar}), kCorpusBatching);
  double asked_for = 0;
  double from_storage = 0;
  for (int rank = 0; rank < kCorpusRanks; ++rank) {  // each with an empty cache, as on machines of their own
    const double size = drop_from_page_cache(dir / "shards");
    const double asked_before = support::process_figure("io", "rchar");
    const double given_before = support::process_figure("io", "read_bytes");
    decode_epoch(sampler, rank, kCorpusRanks);
    asked_for += (support::process_figure("io", "rchar") - asked_before) / size;
    from_storage += (support::process_figure("io", "read_bytes") - given_before) / size;
  }
  return {{"read by 4 ranks, over the size", {{"asked_for", asked_for}, {"from_storage", from_storage}}},
          {"padding in percent",
           {{"shards", 100 * sampler.plan().padding()},
            {"manifest", 100 * etude::BatchSampler(lengths, kCorpusBatching).plan().padding()}}}};
}

nlohmann::ordered_json shard_decoding(const Settings& settings) {
  if (settings.python.empty()) {
    throw etude::InputError("shard-decoding needs --python, with webdataset and lhotse");
  }
  const etude::testing::TempDir dir;
  std::vector<Contender> contenders;
  for (const std::string format : {"wav", "flac"}) {
    for (const std::string toolkit : {"webdataset", "shar"}) {
      const std::filesystem::path folder = dir / c10::str(toolkit, "-", format);
      const Contender theirs = peer(settings, c10::str(toolkit, ", ", format), {"shards", toolkit, format, folder});
      const etude::Corpus corpus(folder, {.list_tar = etude::list_tar});
      contenders.push_back({"etude on " + theirs.name, [corpus] {
                              const support::Stopwatch watch;
                              const std::int64_t samples = decode_epoch({corpus, kCorpusBatching});
                              return nlohmann::json{{"ms", 1000 * watch.seconds()}, {"samples", samples}};
                            }});
      contenders.push_back(theirs);
    }
  }
  return contest(contenders, settings.rounds);
}

}  // namespace bench
