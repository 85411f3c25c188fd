// Slices, unreadable utterances and the dry run.
#include "support/ranks.hpp"

namespace testing {
namespace {

/// Utterances `first` to `first + count`, in batches of two. Those in `bad` cannot be read.
etude::Loader<Batch> part_of_corpus(std::size_t first, std::size_t count, const std::set<std::size_t>& bad = {},
                                    bool shuffle = true) {
  const auto make = [=](const etude::Indices& indices, etude::Rng& /*rng*/) {
    std::vector<Batch> rows;
    std::vector<std::string> keys;
    for (const std::size_t index : indices) {
      keys.push_back("u" + std::to_string(first + index));
      if (bad.contains(first + index)) {
        throw etude::UnreadableUtterance(index, keys.back(), "it is cut short");
      }
      rows.push_back(make_batches({1}, first + index)[0]);
    }
    return Batch{joined(rows).x, joined(rows).y, keys};
  };
  return {etude::BatchSampler(std::vector<std::int64_t>(count, 1), {.batch_size = 2, .shuffle = shuffle}),
          make,
          {.num_workers = 1}};
}

const RankProgram kSlices("slices", [](const Rank& rank) {
  const etude::SlicedLoader corpus(
      4, [](std::int64_t slice) { return part_of_corpus(10 * slice, std::array{5, 0, 1, 8}[slice], {3, 20}); });
  const auto net = make_net({.dropout = 0.1});
  SavingRig rig = rank.rig("ddp", json::object(), "run");
  rig.after = preempt_at(rank.job.value("stop", -1));
  const etude::Summary summary =
      rig.fit(net, {.max_epoch = 2, .accum_grad = 2 / rank.world.size(), .max_unreadable = 2}, corpus);
  return json{
      {"weights", weights_of(net)}, {"utterances", summary.utterances}, {"unreadable", summary.unreadable_utterances}};
});

TEST_CASE("a corpus in slices, with unreadable utterances, trains alike on two ranks and across a resume", "[ranks]") {
  const json truth = kSlices.alone();
  CHECK(truth["utterances"] == 24);
  CHECK(truth["unreadable"] == 2);
  const TempDir dir;
  kSlices.run(2, {{"stop", 3}}, dir.path());
  for (const json& rank : kSlices.run(2, json::object(), dir.path())) {
    CHECK(distance(rank["weights"], truth["weights"]) < 1e-6);
    CHECK(rank["utterances"] == 24);
    CHECK(rank["unreadable"] == 2);
  }
}

TEST_CASE("only one slice is open at a time") {
  const auto held = std::make_shared<int>();
  const etude::SlicedLoader corpus(3, [&](std::int64_t slice) {
    CHECK(held.use_count() == 1);
    return etude::Loader(etude::BatchSampler(std::vector<std::int64_t>(2, 1), {.batch_size = 1}),
                         [held, slice](const etude::Indices&, etude::Rng&) { return slice; });
  });
  std::vector<std::int64_t> order;
  std::ranges::copy(corpus, std::back_inserter(order));
  CHECK(order == std::vector<std::int64_t>{0, 0, 1, 1, 2, 2});
}

TEST_CASE("an unreadable utterance is left out, named once and counted, up to the limit") {
  const auto data = part_of_corpus(0, 6, {1, 2, 3}, /*shuffle=*/false);
  const auto net = make_net();
  Rig rig;
  const etude::Summary summary =
      rig.fit(net, {.max_epoch = 2, .accum_grad = 3, .max_unreadable = 4}, data, part_of_corpus(6, 3, {7}));
  CHECK(summary.unreadable_utterances == 4);
  CHECK(summary.valid.value().utterances == 2);
  CHECK(rig.log.notices.size() == 4);
  const auto truth = make_net();
  const std::vector rows{make_batches({1}, 0)[0], make_batches({1}, 4)[0], make_batches({1}, 5)[0]};
  Rig{}.fit(truth, {.max_epoch = 2}, std::vector{joined(rows)});
  CHECK(gap(snapshot(net), snapshot(truth)) < 1e-6);

  CHECK_THAT(refusal_of([&] { Rig{}.fit(net, {}, data); }), ContainsSubstring("'u1' is unreadable (it is cut short)"));
  CHECK_THAT(refusal_of([&] { Rig{}.fit(net, {.max_unreadable = 2}, data); }),
             ContainsSubstring("'u3'") && ContainsSubstring("that makes 3"));
}

TEST_CASE("a dry run reports hours, batches, padding and rejects") {
  const std::vector<std::int64_t> lengths{1000, 800, 5000, 900, 900};
  const etude::Loader loader(
      etude::BatchSampler(
          lengths, {.batch_type = etude::BatchType::length, .batch_size = 2000, .sort_size = 0, .shuffle = false}),
      [&](const etude::Indices& indices, etude::Rng&) {
        const etude::Padded speech =
            etude::pad({torch::ones({lengths[indices[0]], 1}), torch::ones({lengths[indices[1]], 1})});
        return etude::SpeechBatch{{}, speech, speech};
      });
  const etude::DryRun found = etude::dry_run(loader);
  CHECK(found.hours() == 0.01);
  CHECK_THAT(to_string(found),
             ContainsSubstring("4 utterances, 36 seconds, 2 batches of 2 shapes, 5.26% padding, 1 rejected") &&
                 ContainsSubstring("1 longer than batch_size 2000: 2"));
  CHECK_THAT(to_string(etude::DryRun{.batches = 1, .utterances = 1, .frames = 82044, .shapes = 1}),
             ContainsSubstring("1 utterance, 13.7 minutes, 1 batch of 1 shape,"));
}

}  // namespace
}  // namespace testing
