// Reads each recording before training, to find the bad recordings and the true lengths.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "etude/speech/dataset_options.hpp"
#include "etude/speech/detail/feature_cache.hpp"

namespace etude::detail {

/// Whether so many frames of 10 ms are more than the front end takes, at the slowest speed.
inline bool is_too_long(std::int64_t source_len, const Frontend& frontend, const std::vector<double>& speeds) {
  const double most = static_cast<double>(frontend.max_samples()) * (speeds.empty() ? 1 : std::ranges::min(speeds));
  return static_cast<double>(source_len * frontend.sample_rate()) / 100 > most;
}

class RecordingChecker {
 public:
  RecordingChecker(const Frontend& frontend, const SpeechDatasetOptions& options)
      : frontend_(frontend), options_(options) {}

  /// Gives the corpus its recordings' own lengths, and marks the unreadable recordings. An index file keeps the
  /// lengths. Each start reads the unreadable and the first short recordings again, since they may have been mended.
  void check(Corpus& corpus) {
    const auto coded_length = [this](const Utterance& utterance) -> std::uint32_t {
      const Finding found = examine(utterance);
      return found.fault.empty() ? found.length + (found.shortfall.empty() ? 0 : kShort) : 0;
    };
    const Corpus::Column column =
        corpus.column("checking the recordings of " + corpus.path().filename().string(), coded_length, cache_name());
    const std::span<std::uint32_t> lengths(column.get(), corpus.size());
    std::int64_t to_read_again = 1000;
    const auto record = [&](const std::pair<std::size_t, Finding>& result) {
      const std::size_t place = result.first;
      const Finding& found = result.second;
      if (lengths[place] > kShort && lengths[place] != kShort + found.length) {
        to_read_again = std::ssize(lengths);  // one short recording has changed, so any other may have too
      }
      lengths[place] = found.length;
      if (!found.fault.empty()) {
        corpus.faults_[place] = {corpus[place].key, found.fault};
        count_unreadable(found.fault);
      } else if (!found.shortfall.empty()) {
        short_.add([&] { return found.shortfall; });
      }
    };
    for (const Reject& reject : corpus.unreadable()) {
      count_unreadable(concat("'", reject.key, "' is unreadable: ", reject.reason));
    }
    OrderedPool<std::pair<std::size_t, Finding>> pool(options_.data.loader.num_workers);
    std::int64_t trusted_short = 0;
    for (std::size_t place = 0; place < lengths.size(); ++place) {
      if (lengths[place] == 0 || (lengths[place] >= kShort && to_read_again-- > 0)) {
        pool.submit([this, &corpus, place] { return std::pair(place, examine(corpus[place])); }, record);
      } else if (lengths[place] >= kShort) {
        lengths[place] -= kShort;
        ++trusted_short;
      }
    }
    pool.drain(record);
    short_.count += trusted_short;
    corpus.source_lens_ = column;
    if (options_.count_frontend_frames) {
      corpus.frames_per_hour_ = static_cast<double>(frontend_.num_frames(std::int64_t{3600} * frontend_.sample_rate()));
    } else if (frontend_.max_samples() < std::numeric_limits<std::int64_t>::max()) {
      find_long(corpus);
    }
  }

  /// The warnings about all corpora that have been checked. `name` is the data set's.
  std::vector<Notice> warnings(const std::string& name) const {
    std::vector<Notice> all;
    const auto warn = [&](const Cases& cases, const char* problem, const char* fix) {
      if (const std::int64_t more = cases.count - std::ssize(cases.first); cases.count > 0) {
        all.push_back(
            {.kind = NoticeKind::warning,
             .message = concat(name, ": ", cases.count, " of the recordings are ", problem, ": ", list_of(cases.first),
                               more > 0 ? concat(" and ", more, " more") : "", ". ", fix)});
      }
    };
    warn(short_, "shorter than the manifest says, so they may lack a part of what their transcripts have",
         "Copy them again, or correct the manifest's lengths");
    warn(long_, "longer than the model takes, so training leaves them out and validation cuts them",
         "Split them into shorter utterances");
    return all;
  }

 private:
  /// In the kept lengths, this is added to the length of a short recording, and an unreadable recording has 0.
  static constexpr std::uint32_t kShort = 1U << 31U;

  struct Cases {
    std::int64_t count = 0;
    std::vector<std::string> first{};

    void add(const std::function<std::string()>& describe) {
      if (++count <= 5) {
        first.push_back(describe());
      }
    }
  };

  struct Finding {
    std::int64_t length;
    /// Why the recording cannot be read; empty if it can.
    std::string fault{};
    /// Set if the recording is well short of the manifest's length.
    std::string shortfall{};
  };

  Finding examine(const Utterance& utterance) const {
    // Until the header has been read, the length is one that suffices for the transcript.
    Finding found{utterance.source_len > 0 ? utterance.source_len : 1 + (8 * std::ssize(utterance.target))};
    at::Tensor stored;
    try {
      if (utterance.kind == SourceKind::audio) {
        naming_line(utterance, [&] { examine_audio(utterance, found); });
      } else {
        stored = naming_line(utterance, [&] { return read_features(utterance); });
      }
    } catch (const InputError& error) {
      found.fault = error.what();
    }
    if (stored.defined()) {  // features of another width are a fault of the settings, and so end the run
      const at::Tensor features = naming_line(utterance, [&] { return frontend_.from_features(stored); });
      // Lhotse's rows are chosen by times, and say how long a frame is. Any other frame counts as 10 ms.
      const bool has_times = utterance.duration && utterance.num_frames > 0;
      set_length(utterance, has_times ? utterance.source_len : stored.size(0), features.size(0), found);
    }
    found.length = std::min<std::int64_t>(found.length, kShort - 1);
    return found;
  }

  /// `length` counts 10 ms, and `frames` the front end's frames.
  void set_length(const Utterance& utterance, std::int64_t length, std::int64_t frames, Finding& found) const {
    found.length = options_.count_frontend_frames ? frames : std::max<std::int64_t>(length, 1);
    if (utterance.source_len > length + std::max<std::int64_t>(length / 50, utterance.rounded_duration ? 50 : 10)) {
      found.shortfall = concat(utterance.source, " (", length * 10, " ms of ", utterance.source_len * 10, ", at ",
                               utterance.where(), ")");
    }
  }

  void examine_audio(const Utterance& utterance, Finding& found) const {
    const SoundFile sound(utterance, /*load=*/false);
    const std::int64_t samples = samples_in(sound, utterance, frontend_.sample_rate());
    set_length(utterance, samples * 100 / frontend_.sample_rate(), frontend_.num_frames(samples), found);
    // Any bytes are valid 16-bit samples, so the header and the size of such a WAV file vouch for all of it.
    if (sound.info().format != (SF_FORMAT_WAV | SF_FORMAT_PCM_16) || sound.is_cut_short()) {
      read_audio(utterance, sound.info().samplerate);
    }
  }

  /// The name changes with all that a length depends on.
  std::string cache_name() const {
    const int rate = frontend_.sample_rate();
    Checksum frames;
    for (int samples = rate; options_.count_frontend_frames && samples < 2 * rate; ++samples) {
      frames.add(little_endian(frontend_.num_frames(samples)));
    }
    return concat("lengths ", rate, " ", frontend_.output_size(), " ", frames.text());
  }

  void count_unreadable(const std::string& fault) {
    if (++unreadable_ > options_.max_unreadable) {
      throw InputError(fault + ". To train without a few such, raise train_conf.max_unreadable");
    }
  }

  void find_long(const Corpus& corpus) {
    for (std::size_t place = 0; place < corpus.size(); ++place) {
      if (is_too_long(corpus.source_len(place), frontend_, {}) && !corpus.faults_.contains(place)) {
        long_.add([&] { return corpus[place].where(); });
      }
    }
  }

  const Frontend& frontend_;
  const SpeechDatasetOptions& options_;
  std::int64_t unreadable_ = 0;
  Cases short_;
  Cases long_;
};

}  // namespace etude::detail
