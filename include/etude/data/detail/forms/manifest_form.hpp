// Manifests whose audio or features are outside tar files. A text file that no other form claims is one of these.
#pragma once

#include <array>

#include "etude/data/detail/forms/corpus_form.hpp"

namespace etude::detail {

class ManifestForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override {
    std::array names{"wav.scp", "wav.scp.gz", "feats.scp", "feats.scp.gz"};
    std::ranges::rotate(names, names.begin() + (found_.use_features ? 2 : 0));
    for (const char* name : names) {
      if (found_.stamps.watch(folder / name)) {
        return {folder / name};
      }
    }
    return {};
  }

  void read(const CorpusFile& file, IndexBuilder& builder) override {
    if (!rows_) {
      rows_ = builder.row_reader([this, &builder](Utterance utterance) { add(std::move(utterance), builder); },
                                 builder.options().require_target);
    }
    read_one(file.path, rows_->manifest, rows_->cuts, /*may_add=*/true);
    submit(builder);
  }

 private:
  void add(Utterance utterance, IndexBuilder& builder) {
    if (utterance.bytes == kInSharShard) {
      throw InputError(utterance.where() +
                       ": the cut's data is in a shard of Lhotse's Shar: name the folder that has " +
                       "the files cuts.*.jsonl.gz, with their tar files");
    }
    waiting_.push_back(std::move(utterance));
    if (waiting_.size() == kManifestPartSize) {
      submit(builder);
    }
  }

  void submit(IndexBuilder& builder) {
    builder.submit([&options = builder.options(), utterances = std::exchange(waiting_, {})]() mutable {
      PartEncoder part(options, /*is_shard=*/false);
      for (Utterance& utterance : utterances) {
        part.add(std::move(utterance));
      }
      return part.finish();
    });
  }

  std::vector<Utterance> waiting_;
};

}  // namespace etude::detail
