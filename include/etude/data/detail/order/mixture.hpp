// The corpora of a CorpusSampler, with their shares.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/corpus.hpp"
#include "etude/data/detail/index/index_file.hpp"
#include "etude/data/detail/order/any_sampler.hpp"

namespace etude::detail {

struct MixtureMember {
  Corpus corpus;
  /// The sampler's index of the corpus's first utterance.
  std::size_t base = 0;
  /// The frames of the utterances that are kept, and a checksum of the places that are left out.
  std::uint64_t frames = 0;
  std::string kept{};
  std::int64_t longest = 0;

  const IndexFile& index() const { return *corpus.index_; }
  bool keeps(std::size_t place) const { return !corpus.left_out_[place]; }
  std::int64_t source_len(std::size_t place) const { return corpus.source_len(place); }
  const std::map<std::size_t, Reject>& faults() const { return corpus.faults_; }
};

/// A mixture does not change once it is built.
class Mixture {
 public:
  Mixture(std::vector<WeightedCorpus> corpora, const SamplerOptions& batching, const EpochOptions& options)
      : packer_(batching), options_(check(options)) {
    require_option(!corpora.empty(), "the list of corpora", "empty", "one or more");
    choose_names(corpora);
    std::map<std::int64_t, std::int64_t> histogram;
    for (WeightedCorpus& given : corpora) {
      add(std::move(given.corpus), histogram);
    }
    if (!histogram.empty()) {
      packer_.choose_shapes(histogram);
    }
    choose_shares(corpora);
    require_filled_epochs();
  }

  const BatchPacker& packer() const { return packer_; }
  const EpochOptions& options() const { return options_; }
  const std::vector<MixtureMember>& members() const { return members_; }
  const std::vector<std::string>& names() const { return names_; }
  const std::vector<double>& shares() const { return shares_; }
  const std::vector<Reject>& rejects() const { return rejects_; }
  /// The frames that are kept, in all corpora.
  std::uint64_t frames() const { return frames_; }
  std::int64_t utterances() const { return utterances_; }
  double frames_per_hour() const { return members_.front().corpus.frames_per_hour_; }

  /// The corpus that one of the sampler's indices is in.
  std::size_t member_of(std::size_t index) const {
    return std::ranges::upper_bound(members_, index, {}, &MixtureMember::base) - members_.begin() - 1;
  }

  /// What an utterance counts for in a batch.
  std::int64_t length_of(const MixtureMember& member, std::size_t place) const {
    return packer_.length_of(member.corpus.source_len(place), member.corpus.target_len(place));
  }

  std::int64_t length_of(std::size_t index) const {
    const MixtureMember& member = members_[member_of(index)];
    require_option(index - member.base < member.corpus.size(), "an utterance's index", index, "one from a batch");
    return length_of(member, index - member.base);
  }

  Utterance at(std::size_t index) const {
    const std::size_t place = member_of(index);
    Utterance utterance = members_[place].corpus[index - members_[place].base];
    utterance.corpus = place;
    return utterance;
  }

  /// As `at`, for an utterance that is about to be read.
  Utterance to_read(std::size_t index) const {
    Utterance utterance = at(index);
    members_[utterance.corpus].corpus.require_unchanged(utterance);
    return utterance;
  }

  /// The fingerprint has no paths and no names, so a corpus may move.
  Facts fingerprint(std::int64_t batches_per_update) const {
    Facts facts = packer_.fingerprint();
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const MixtureMember& member = members_[i];
      facts[concat("corpus ", i + 1)] =
          concat(member.corpus.size(), " utterances (checksum ", member.index().summary().content, ", ", member.kept,
                 ")", members_.size() > 1 ? concat(" with a share of ", std::setprecision(12), shares_[i]) : "");
      if (member.index().summary().has_shards) {
        facts["open_shards"] = concat(options_.open_shards);
      }
    }
    if (members_.front().corpus.source_lens_) {
      facts[kMeasuredLengths] = measured_.text();
    }
    facts["shuffle_buffer"] = concat(options_.shuffle_buffer);
    if (options_.epoch_hours > 0) {
      facts["epoch_hours"] = concat(std::setprecision(12), options_.epoch_hours);
    }
    if (options_.epoch_updates > 0) {
      facts["batches in an epoch"] = concat(options_.epoch_updates * batches_per_update);
    }
    return facts;
  }

 private:
  void choose_names(const std::vector<WeightedCorpus>& corpora) {
    const auto file_of = [](const WeightedCorpus& one) {
      return (one.corpus.path() / "").parent_path().filename().string();
    };
    for (const WeightedCorpus& given : corpora) {
      const bool unique = std::ranges::count(corpora, file_of(given), file_of) == 1;
      const std::string by_path = unique ? file_of(given) : given.corpus.path().string();
      const std::string name = given.name.empty() ? by_path : given.name;
      if (std::ranges::count(names_, name) > 0) {
        throw InputError("two corpora are called '" + name + "': give each a name of its own");
      }
      names_.push_back(name);
    }
  }

  void add(Corpus corpus, std::map<std::int64_t, std::int64_t>& histogram) {
    corpus.reject_by_length(packer_.why_oversized(), [this](std::int64_t source_len, std::int64_t target_len) {
      return packer_.is_oversized(packer_.length_of(source_len, target_len));
    });
    rejects_.insert(rejects_.end(), corpus.rejects().begin(), corpus.rejects().end());
    const std::size_t base = members_.empty() ? 0 : members_.back().base + members_.back().corpus.size();
    MixtureMember& member = members_.emplace_back(MixtureMember{std::move(corpus), base});
    Checksum left_out;
    for (std::size_t i = 0; i < member.corpus.size(); ++i) {
      if (!member.keeps(i)) {
        left_out.add(little_endian(i));
        continue;
      }
      ++utterances_;
      member.frames += member.source_len(i);
      member.longest = std::max(member.longest, member.source_len(i));
      if (packer_.options().num_shapes > 0) {
        ++histogram[length_of(member, i)];
      }
    }
    // The transcripts' lengths change the order only where they count towards a batch's size.
    const bool by_token = packer_.options().batch_type == BatchType::token;
    for (const Corpus::Column& column : {member.corpus.source_lens_, by_token ? member.corpus.target_lens_ : nullptr}) {
      if (column) {
        measured_.add({reinterpret_cast<const char*>(column.get()), member.corpus.size() * sizeof(std::uint32_t)});
      }
    }
    member.kept = "filters " + left_out.text();
    frames_ += member.frames;
  }

  void choose_shares(const std::vector<WeightedCorpus>& corpora) {
    for (std::size_t i = 0; i < members_.size(); ++i) {
      if (members_[i].frames == 0 && members_.size() > 1) {
        throw InputError(concat("nothing is left of the corpus '", names_[i], "' (",
                                list_of(names_of(group_by_reason(members_[i].corpus.rejects()))),
                                "): change the filters, or take it out of the mixture"));
      }
      if (corpora[i].weight.has_value() != corpora[0].weight.has_value()) {
        throw InputError(concat("only one of the corpora '", names_[0], "' and '", names_[i],
                                "' has a weight: give all corpora one, or none"));
      }
      const double weight = corpora[i].weight.value_or(std::max(1.0, static_cast<double>(members_[i].frames)));
      require_option(weight >= 1e-15 && weight <= 1e15, "the weight of '" + names_[i] + "'", weight,
                     "from 1e-15 to 1e15");
      shares_.push_back(options_.temperature == 1 ? weight : std::pow(weight, 1 / options_.temperature));
    }
    const double sum = std::accumulate(shares_.begin(), shares_.end(), 0.0);
    std::ranges::for_each(shares_, [sum](double& share) { share /= sum; });
  }

  /// An epoch is sure to have an utterance if some corpus's share is no less than that corpus's longest utterance.
  void require_filled_epochs() const {
    double least = std::numeric_limits<double>::infinity();
    for (std::size_t i = 0; i < members_.size(); ++i) {
      least = std::min(least, static_cast<double>(members_[i].longest) / frames_per_hour() / shares_[i]);
    }
    require_option(options_.epoch_hours == 0 || options_.epoch_hours >= least, "epoch_hours", options_.epoch_hours,
                   concat("at least ", least, ", or some epochs would be empty"));
  }

  BatchPacker packer_;
  EpochOptions options_;
  std::vector<MixtureMember> members_;
  std::vector<std::string> names_;
  std::vector<double> shares_;
  std::vector<Reject> rejects_;
  std::uint64_t frames_ = 0;
  std::int64_t utterances_ = 0;
  Checksum measured_;
};

}  // namespace etude::detail
