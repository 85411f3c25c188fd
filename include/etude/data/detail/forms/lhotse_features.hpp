// Where the features of Lhotse's cuts are stored.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>

#include "etude/data/detail/forms/json_rows.hpp"
#include "etude/data/detail/forms/kaldi.hpp"

namespace etude::detail {

/// One matrix, and the stretch of its recording that it covers.
struct CutFeatures {
  Utterance matrix;
  double start = 0;
  double duration = 0;
  double sampling_rate = 0;
  double frame_shift = 0;
  /// Known for raw features only.
  std::uint64_t rows = 0;

  /// Sets the rows that an utterance's `start` and `duration` come to.
  void select_rows(Utterance& utterance) const {
    utterance.first_frame = frames_of(std::max(0.0, utterance.start - start));
    utterance.num_frames = std::max(1U, frames_of(utterance.duration.value_or(duration)));
    if (utterance.kind == SourceKind::raw_features) {
      const std::uint64_t row_bytes = matrix.bytes / rows;
      const std::uint64_t first = std::min<std::uint64_t>(utterance.first_frame, rows - 1);
      const std::uint64_t count = std::min<std::uint64_t>(utterance.num_frames, rows - first);
      if (count + 1 < utterance.num_frames) {
        throw InputError(concat(utterance.where(), ": the features have ", rows,
                                " frames, and end before the utterance does: ", "compute them again"));
      }
      utterance.offset += first * row_bytes;
      utterance.bytes = count * row_bytes;
      utterance.first_frame = 0;
      utterance.num_frames = count;
    }
  }

 private:
  /// Lhotse rounds to samples, and then to the nearest frame.
  std::uint32_t frames_of(double seconds) const {
    const double hop = std::nearbyint(frame_shift * sampling_rate);
    const double frames = std::floor((std::nearbyint(seconds * sampling_rate) + std::floor(hop / 2)) / hop);
    return static_cast<std::uint32_t>(std::min(frames, 4e9));
  }
};

class LhotseStores {
 public:
  /// Takes the "features" of a cut.
  CutFeatures take(JsonRow& cut, const std::string& id, const IndexSink& index) {
    JsonRow row = cut.object("features");
    CutFeatures features{.matrix = {.kind = SourceKind::features},
                         .start = row.number("start").value_or(0),
                         .duration = row.number("duration").value_or(0),
                         .sampling_rate = row.number("sampling_rate").value_or(0),
                         .frame_shift = row.number("frame_shift").value_or(0)};
    if (features.frame_shift * features.sampling_rate < 1) {
      row.fail(R"(the features have no "frame_shift" and "sampling_rate": compute them again)");
    }
    const std::string store = row.text("storage_type");
    if (store != "shar" && store != "numpy_files" && store != "kaldiio" && store != "numpy_hdf5") {
      row.fail("the features are stored as '" + store + "', which only Python reads. Convert them with `lhotse " +
               "copy-feats -t numpy_files CUTS.jsonl.gz NEW_CUTS.jsonl.gz NEW_FOLDER`");
    }
    const std::string path = row.text("storage_path");
    const std::string key = row.text("storage_key");
    Utterance& matrix = features.matrix;
    matrix.source = path;
    // `lhotse kaldi import` points into Kaldi's own archives, and gives them the type of Lhotse's default extractor.
    const bool imported = store == "kaldiio" && !path.ends_with(".scp");
    const std::string type = row.has("type") ? row.text("type") : "";
    matrix.unit_scale = index.options->reader_version > 1 && !imported &&
                        (type == "kaldi-fbank" || type == "kaldifeat-fbank" || type == "fbank");
    if (store == "shar") {
      matrix.source = id;
      matrix.bytes = kInSharShard;
    } else if (store == "numpy_files") {
      matrix.source += "/" + key;
    } else if (store == "numpy_hdf5") {
      locate_in_hdf5(row, key, index, features);
    } else if (path.ends_with(".scp")) {
      matrix.source = look_up(row, row.complete({.source = path}).audio_path(), key, index);
    }
    return features;
  }

 private:
  void locate_in_hdf5(const JsonRow& row, const std::string& key, const IndexSink& index, CutFeatures& features) {
    if (!index.options->open_hdf5) {
      row.fail(
          "the features are in an HDF5 file, which needs that library: include etude/data/hdf5.hpp and set the "
          "option open_hdf5, or build etude-asr where HDF5 is installed");
    }
    const std::filesystem::path path = row.complete({.source = features.matrix.source}).audio_path();
    try {
      if (path != hdf5_path_) {
        index.watch(path);
        hdf5_ = index.options->open_hdf5(path);
        hdf5_path_ = path;
      }
      const RawMatrix found = hdf5_(key);
      features.matrix.kind = SourceKind::raw_features;
      features.matrix.offset = found.offset;
      features.matrix.bytes = found.rows * found.columns * sizeof(float);
      features.rows = found.rows;
    } catch (const InputError& error) {
      row.fail(error.what());
    }
  }

  std::string look_up(const JsonRow& row, const std::filesystem::path& scp, const std::string& key,
                      const IndexSink& index) {
    if (!tables_.contains(scp)) {
      index.watch(scp);
    }
    const KaldiTable::Row* found = tables_.try_emplace(scp, scp, "features").first->second.find(key);
    if (found == nullptr) {
      row.fail(concat("'", key, "' is not in ", scp.string(), ": compute the features again"));
    }
    return found->value;
  }

  std::map<std::filesystem::path, KaldiTable> tables_;
  std::filesystem::path hdf5_path_;
  Hdf5Lookup hdf5_;
};

}  // namespace etude::detail
