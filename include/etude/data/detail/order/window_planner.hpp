// Cuts the endless stream of a mixture into windows, and makes the batches of any one of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "etude/data/detail/order/mixture.hpp"
#include "etude/data/detail/order/pass_order.hpp"

namespace etude::detail {

/// Each corpus is an endless stream of passes. A round takes each corpus's share of an epoch's hours from its stream,
/// and is one epoch unless epochs are counted in updates. A round is split into windows, each with an equal part of
/// each corpus's stretch. A window is batched alone.
struct WindowId {
  std::int64_t round = 0;
  std::uint64_t window = 0;
};

/// For one seed, and one thread at a time.
class WindowPlanner {
 public:
  WindowPlanner(std::shared_ptr<const Mixture> mixture, std::uint64_t seed)
      : mixture_(std::move(mixture)), seed_(seed), streams_(mixture_->members().size()) {}

  std::uint64_t seed() const { return seed_; }

  WindowId after(const WindowId& id) {
    return id.window + 1 < round(id.round).windows ? WindowId{id.round, id.window + 1} : WindowId{id.round + 1, 0};
  }

  std::vector<Indices> batches(const WindowId& id) {
    const Round& whole = round(id.round);
    Indices members;
    std::vector<std::int64_t> lengths;
    for (std::size_t corpus = 0; corpus < streams_.size(); ++corpus) {
      const MixtureMember& member = mixture_->members()[corpus];
      const std::uint64_t count = whole.ends[corpus] - whole.starts[corpus];
      // count * window / windows, without the product's overflow.
      const auto border = [&](std::uint64_t window) {
        return whole.starts[corpus] + (count / whole.windows * window) +
               (count % whole.windows * window / whole.windows);
      };
      const std::size_t first = members.size();
      walk(corpus, border(id.window), border(id.window + 1), [&](std::size_t place) {
        if (member.keeps(place)) {
          members.push_back(member.base + place);
        }
        return true;
      });
      // In a loop of their own, these reads from all over the table overlap.
      for (std::size_t i = first; i < members.size(); ++i) {
        lengths.push_back(mixture_->length_of(member, members[i] - member.base));
      }
    }
    Indices items(members.size());
    std::iota(items.begin(), items.end(), 0);
    Rng rng(derive_seed(seed_, Draw::window, id.round, static_cast<std::int64_t>(id.window)));
    std::vector<Indices> batches = mixture_->packer().pack(std::move(items), lengths, rng);
    for (Indices& batch : batches) {
      std::ranges::for_each(batch, [&](std::size_t& item) { item = members[item]; });
    }
    return batches;
  }

 private:
  struct Round {
    std::vector<std::uint64_t> starts{};
    std::vector<std::uint64_t> ends{};
    std::uint64_t windows = 1;
  };

  struct Stream {
    /// The passes that were used last.
    std::map<std::uint64_t, PassOrder> orders{};
    /// The place that was found last, from which the next search can go on: the frames before that place, and the
    /// frames before the previous utterance.
    std::uint64_t place = 0;
    std::uint64_t frames = 0;
    std::uint64_t frames_before_last = 0;
  };

  const Round& round(std::int64_t number) {
    if (const auto found = rounds_.find(number); found != rounds_.end()) {
      return found->second;
    }
    const EpochOptions& options = mixture_->options();
    const double frames = options.epoch_hours > 0 ? options.epoch_hours * mixture_->frames_per_hour()
                                                  : static_cast<double>(mixture_->frames());
    Round made;
    std::uint64_t count = 0;
    for (std::size_t corpus = 0; corpus < streams_.size(); ++corpus) {
      const std::uint64_t quota = std::max<std::int64_t>(1, std::llround(frames * mixture_->shares()[corpus]));
      made.starts.push_back(place_after(corpus, quota * number));
      made.ends.push_back(place_after(corpus, quota * (number + 1)));
      count += made.ends.back() - made.starts.back();
    }
    const auto size = static_cast<std::uint64_t>(
        std::max(options.shuffle_buffer, std::min<std::int64_t>(mixture_->packer().options().sort_size, 65536)));
    made.windows = std::max<std::uint64_t>(1, (count + size - 1) / size);
    if (rounds_.size() >= 4) {
      rounds_.erase(rounds_.begin());
    }
    return rounds_[number] = std::move(made);
  }

  /// The first place in a corpus's stream that has at least so many frames before it.
  std::uint64_t place_after(std::size_t corpus, std::uint64_t frames) {
    const MixtureMember& member = mixture_->members()[corpus];
    const std::uint64_t pass = frames / member.frames;
    Stream& stream = streams_[corpus];
    if (frames % member.frames == 0) {
      return pass * member.corpus.size();
    }
    if (stream.place < pass * member.corpus.size() || stream.frames_before_last >= frames) {
      stream.place = pass * member.corpus.size();
      stream.frames = stream.frames_before_last = pass * member.frames;
    }
    walk(corpus, stream.place, (pass + 1) * member.corpus.size(), [&](std::size_t place) {
      if (stream.frames >= frames) {
        return false;
      }
      stream.frames_before_last = stream.frames;
      stream.frames += member.keeps(place) ? member.source_len(place) : 0;
      ++stream.place;
      return true;
    });
    return stream.place;
  }

  /// Calls `visit` with the utterances at places `from` to `to` of a corpus's stream, while it gives true.
  template <class Visit>
  void walk(std::size_t corpus, std::uint64_t from, std::uint64_t to, const Visit& visit) {
    const std::uint64_t size = mixture_->members()[corpus].corpus.size();
    for (std::uint64_t pass = from / size; from < to; from = ++pass * size) {
      order(corpus, pass).walk(from - (pass * size), std::min(size, to - (pass * size)), visit);
    }
  }

  const PassOrder& order(std::size_t corpus, std::uint64_t pass) {
    std::map<std::uint64_t, PassOrder>& orders = streams_[corpus].orders;
    std::erase_if(orders, [pass](const auto& entry) { return entry.first + 1 < pass || entry.first > pass + 1; });
    const std::uint64_t seed =
        derive_seed(seed_, Draw::pass, static_cast<std::int64_t>(pass), static_cast<std::int64_t>(corpus));
    return orders
        .try_emplace(pass, mixture_->members()[corpus].index(),
                     mixture_->packer().options().shuffle ? std::optional(seed) : std::nullopt,
                     mixture_->options().open_shards)
        .first->second;
  }

  std::shared_ptr<const Mixture> mixture_;
  std::uint64_t seed_;
  std::vector<Stream> streams_;
  std::map<std::int64_t, Round> rounds_;
};

}  // namespace etude::detail
