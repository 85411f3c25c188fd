// Decides which utterances a loader leaves out, and whether that many may be left out.
#pragma once

#include <iomanip>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "etude/core/detail/amounts.hpp"
#include "etude/speech/detail/batch_maker.hpp"
#include "etude/speech/detail/length_tests.hpp"

namespace etude::detail {

/// The filter of one loader. Call `add` with each corpus or slice, then `decide`, and then `apply`.
class UtteranceFilter {
 public:
  /// Gives an utterance's key, from its corpus's number and its place there.
  using KeyOf = std::function<std::string(std::size_t, std::size_t)>;

  UtteranceFilter(LengthTests rules, bool training) : rules_(std::move(rules)), training_(training) {}
  UtteranceFilter(const UtteranceFilter&) = delete;
  UtteranceFilter& operator=(const UtteranceFilter&) = delete;

  /// Encodes the transcripts of a corpus that has been checked. The slices of a corpus have the same path.
  void add(Corpus corpus) {
    const SpeechPipeline& pipeline = rules_.pipeline;
    const auto column = [&](const char* task, const char* name,
                            const std::function<std::int64_t(const TokenIds&)>& of) {
      const auto measure = [&](const Utterance& utterance) -> std::uint32_t {
        try {
          return std::clamp<std::int64_t>(of(pipeline.encode(utterance)), 0, kRefused - 1);
        } catch (const InputError&) {
          return kRefused;
        }
      };
      return corpus.column(task, measure, pipeline.name.empty() ? "" : name + pipeline.name);
    };
    Member member{corpus,
                  column("counting the tokens", "tokens of ", [](const TokenIds& ids) { return std::ssize(ids); })};
    if (pipeline.min_frames) {
      member.min_frames = column("filtering the transcripts", "min_frames of ", pipeline.min_frames);
    }
    for (std::size_t place = 0; place < corpus.size() && member.refusals.size() < kMostRefusals; ++place) {
      if (member.tokens.get()[place] == kRefused) {
        member.refusals[place] = refusal_of(corpus[place]);
      }
    }
    rules_.per_second = corpus.frames_per_hour_ / 3600;
    member.corpus.index_.reset();  // only one slice's records are in memory at a time
    members_.push_back(std::move(member));
  }

  /// Lifts the default limits if they leave out too much. Throws InputError if too much is left out even so.
  void decide(const KeyOf& key_of) {
    tests_ = training_ ? rules_.for_training(/*lifted=*/false) : rules_.for_validation();
    std::map<std::string, Tally> tallies = tally();
    if (training_ && std::ranges::all_of(tallies, [this](const auto& entry) { return fits_no_batch(entry.second); })) {
      rules_.data.may_keep_oversized = false;  // such a batch_size is a mistake, and the trainer refuses the empty data
      tests_ = rules_.for_training(/*lifted=*/false);
      tallies = tally();
    }
    const auto needs_lifting = [](const auto& entry) { return entry.second.default_share() > kMostDefaultShare; };
    if (const auto found = std::ranges::find_if(tallies, needs_lifting); training_ && found != tallies.end()) {
      notices_.push_back(
          {.message =
               concat(found->first, ": the default limits would leave out ", percent(found->second.default_share()),
                      " of the hours (", found->second.by[Origin::defaults].listed(key_of),
                      "), so they are lifted. If memory runs out, set dataset_conf.max_source_length")});
      lifted_ = true;
      tests_ = rules_.for_training(/*lifted=*/true);
      tallies = tally();
    }
    for (const auto& [name, found] : tallies) {
      if (training_) {
        require_enough(name, found, key_of);
      } else {
        require_enough_to_validate(name, found, key_of);
      }
      if (found.left_out().count > 0) {
        notices_.push_back({.message = concat(name, ": ", training_ ? "training" : "validation", " leaves out ",
                                              found.left_out().out_of(found.all()))});
      }
    }
  }

  /// `corpus` is the one that `add` was given as number `i`.
  void apply(std::size_t i, Corpus& corpus) const {
    const Member& member = members_[i];
    const std::string other_refusal = kOtherRefusal;
    if (training_) {
      corpus.target_lens_ = member.tokens;
    }
    corpus.leave_out([&](std::size_t place) -> const std::string* {
      const LengthTest* failed = first_failed(member, place);
      return failed == nullptr ? nullptr : &reason_of(*failed, member, place, other_refusal);
    });
  }

  /// Whether an utterance that is longer than `batch_size` gets a batch of its own, whatever the sampler's options say.
  bool keeps_oversized() const { return lifted_ && rules_.data.may_keep_oversized; }
  const std::vector<Notice>& notices() const { return notices_; }

 private:
  using Origin = LengthTest::Origin;

  static constexpr double kMostDefaultShare = 0.01;
  /// So many utterances may be left out, whatever their share of the hours.
  static constexpr std::int64_t kFew = 5;
  /// In the columns, for a transcript that `encode` refuses.
  static constexpr std::uint32_t kRefused = std::numeric_limits<std::uint32_t>::max();
  /// So many refused transcripts of a corpus are given `encode`'s own words.
  static constexpr std::size_t kMostRefusals = 1000;
  static constexpr const char* kOtherRefusal = "its transcript cannot be encoded";

  struct Member {
    Corpus corpus;
    Corpus::Column tokens;
    Corpus::Column min_frames{};
    std::map<std::size_t, std::string> refusals{};
  };

  static std::string percent(double share) { return concat(std::setprecision(3), 100 * share, "%"); }

  struct Amount {
    std::int64_t count = 0;
    double hours = 0;
    /// For each reason, the corpus's number and the place of the first utterance.
    std::map<std::string, std::pair<std::size_t, std::size_t>> reasons{};

    void add(const Amount& other) {
      count += other.count;
      hours += other.hours;
      reasons.insert(other.reasons.begin(), other.reasons.end());
    }
    std::string listed(const KeyOf& key_of) const {
      std::string text;
      for (const auto& [reason, first] : reasons | std::views::take(3)) {
        text += concat(text.empty() ? "" : "; ", "first '", key_of(first.first, first.second), "': ", reason);
      }
      return text;
    }
    std::string out_of(const Amount& all) const {
      return concat(count, " of ", count_in_words(all.count, "utterance"), ", and ", duration_in_words(hours), " of ",
                    duration_in_words(all.hours), " (", percent(hours / all.hours), ")");
    }
  };

  /// A corpus's readable utterances, by their fates.
  struct Tally {
    Amount kept{};
    std::map<Origin, Amount> by{{Origin::user, {}}, {Origin::model, {}}, {Origin::defaults, {}}};

    Amount left_out() const {
      Amount sum;
      std::ranges::for_each(by, [&](const auto& entry) { sum.add(entry.second); });
      return sum;
    }
    Amount all() const {
      Amount sum = left_out();
      sum.add(kept);
      return sum;
    }
    /// Of the hours that the user and the model would train on.
    double default_share() const {
      const double hours = by.at(Origin::defaults).hours;
      return hours > 0 ? hours / (hours + kept.hours) : 0;
    }
  };

  bool fits_no_batch(const Tally& found) const {
    const auto& reasons = found.by.at(Origin::defaults).reasons;
    return found.kept.count == 0 && reasons.size() == 1 &&
           reasons.contains(BatchPacker(rules_.data.sampler).why_oversized());
  }

  std::string refusal_of(const Utterance& utterance) const {
    try {
      rules_.pipeline.encode(utterance);
    } catch (const InputError& error) {
      return error.what();
    }
    return kOtherRefusal;
  }

  static const std::string& reason_of(const LengthTest& failed, const Member& member, std::size_t place,
                                      const std::string& other_refusal) {
    if (!failed.reason.empty()) {
      return failed.reason;
    }
    const auto refusal = member.refusals.find(place);
    return refusal != member.refusals.end() ? refusal->second : other_refusal;
  }

  const LengthTest* first_failed(const Member& member, std::size_t place) const {
    const std::uint32_t extent = member.corpus.extents_.get()[place];
    const bool is_stored = extent >= Corpus::kStoredFrames;
    const UtteranceLengths lengths{
        .source_len = member.corpus.source_lens_.get()[place],
        .tokens = member.tokens.get()[place],
        .samples = is_stored ? 0 : extent,
        .frames = is_stored ? extent - Corpus::kStoredFrames : rules_.frontend->num_frames(extent),
        .min_frames = member.min_frames ? member.min_frames.get()[place] : 0,
        .is_measured = extent > 0 || !member.corpus.faults_.contains(place),
        .is_empty = extent == 0,
        .is_refused = member.tokens.get()[place] == kRefused};
    const auto failed = std::ranges::find_if(tests_, [&](const LengthTest& test) { return test.is_unfit(lengths); });
    return failed != tests_.end() ? &*failed : nullptr;
  }

  /// By each corpus's path.
  std::map<std::string, Tally> tally() const {
    std::map<std::string, Tally> tallies;
    const std::string other_refusal = kOtherRefusal;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      const Corpus& corpus = member.corpus;
      Tally& sums = tallies[corpus.path().string()];
      for (std::size_t place = 0; place < corpus.size(); ++place) {
        if (corpus.faults_.contains(place)) {
          continue;
        }
        const LengthTest* failed = first_failed(member, place);
        Amount& amount = failed == nullptr ? sums.kept : sums.by[failed->origin];
        ++amount.count;
        amount.hours += corpus.source_lens_.get()[place] / corpus.frames_per_hour_;
        if (failed != nullptr) {
          amount.reasons.try_emplace(reason_of(*failed, member, place, other_refusal), i, place);
        }
      }
    }
    return tallies;
  }

  void require_enough(const std::string& name, const Tally& found, const KeyOf& key_of) const {
    const Amount all = found.all();
    if (found.default_share() > kMostDefaultShare) {
      const Amount& lost = found.by.at(Origin::defaults);
      throw InputError(concat(name, ": training would leave out ", lost.out_of(all), "; ", lost.listed(key_of),
                              ". Split those utterances, or set that key to the most that you want to train on"));
    }
    const double most = rules_.data.max_left_out_share;
    if (const Amount& lost = found.by.at(Origin::model);
        most < 1 && ((lost.count > kFew && lost.hours > most * all.hours) ||
                     static_cast<double>(lost.count) > std::max(most, 0.5) * static_cast<double>(all.count))) {
      throw InputError(concat(name, ": the model cannot take ", lost.out_of(all), "; ", lost.listed(key_of),
                              ". Correct the data, or raise dataset_conf.max_left_out_share from ", most,
                              " to train without those utterances"));
    }
  }

  /// What is left of the validation data chooses the best weights.
  void require_enough_to_validate(const std::string& name, const Tally& found, const KeyOf& key_of) const {
    const Amount lost = found.left_out();
    if (found.kept.count == 0 && lost.count > 0) {
      throw InputError(concat("nothing is left of the validation data ", name, " (", lost.listed(key_of),
                              "): validate on utterances that the model takes"));
    }
    if (lost.count > std::max(kFew, found.kept.count) && rules_.data.max_left_out_share < 1) {
      throw InputError(concat(name, ": validation would leave out ", lost.out_of(found.all()), "; ",
                              lost.listed(key_of), ". Correct the data, or set dataset_conf.max_left_out_share to 1"));
    }
  }

  LengthTests rules_;
  bool training_;
  bool lifted_ = false;
  std::vector<Member> members_;
  std::vector<LengthTest> tests_;
  std::vector<Notice> notices_;
};

}  // namespace etude::detail
