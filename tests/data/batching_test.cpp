// The sampler, the loader and padding.
#include <atomic>

#include "support/testing.hpp"

namespace testing {
namespace {

using etude::BatchSampler;
using etude::BatchType;
using etude::Indices;

TEST_CASE("any sampler gives each utterance once or rejects it, within the budget") {
  const auto seed = GENERATE(range(0, 200));
  etude::Rng rng(seed);
  std::vector<std::int64_t> lengths(rng.integer(0, 120));
  std::ranges::generate(lengths, [&] { return rng.integer(1, 300); });
  const bool by_length = seed % 4 != 0;
  const etude::SamplerOptions options{.batch_type = by_length ? BatchType::length : BatchType::example,
                                      .batch_size = rng.integer(1, by_length ? 1500 : 20),
                                      .sort_size = rng.integer(0, 2) * rng.integer(1, 70),
                                      .shuffle = seed % 3 != 0,
                                      .batch_size_sample_max = rng.integer(0, 6),
                                      .num_shapes = seed % 5 < 2 ? rng.integer(1, 9) : 0};
  CAPTURE(seed);
  const BatchSampler sampler(lengths, options);
  std::vector<int> seen(lengths.size());
  bool within = true;
  for (const Indices& batch : sampler.batches(seed, 1)) {
    std::int64_t longest = 0;
    for (const std::size_t index : batch) {
      longest = std::max(longest, lengths[index]);
      ++seen[index];
    }
    within = within && sampler.padded_length(batch) >= longest;
    within = within && !batch.empty() &&
             (by_length ? sampler.padded_length(batch) : 1) * std::ssize(batch) <= options.batch_size &&
             (!by_length || options.batch_size_sample_max == 0 || std::ssize(batch) <= options.batch_size_sample_max);
  }
  for (const etude::Reject& reject : sampler.rejects()) {
    ++seen[std::stoul(reject.key)];
    within = within && by_length && lengths[std::stoul(reject.key)] > options.batch_size;
  }
  CHECK(within);
  CHECK(seen == std::vector(lengths.size(), 1));
  std::set<std::pair<std::size_t, std::int64_t>> shapes;
  for (int epoch = 0; epoch < 4 && options.num_shapes > 0; ++epoch) {
    for (const Indices& batch : sampler.batches(seed, epoch)) {
      shapes.emplace(batch.size(), sampler.padded_length(batch));
    }
  }
  CHECK(std::ssize(shapes) <= options.num_shapes + 1);
}

TEST_CASE("the sampler's shapes pad the least, and it reports what they cost") {
  const BatchSampler sampler({8, 7, 16, 15, 80, 80, 75, 72}, {.batch_size = 2, .num_shapes = 2});
  const etude::EpochPlan plan = sampler.plan();
  CHECK(plan.shapes == 2);
  CHECK(plan.padded_frames == (4 * 16) + (4 * 80));
  CHECK(plan.padding() == Approx(1 - (353.0 / 384)));
}

TEST_CASE("orders differ by epoch and seed, repeat, and split into disjoint, complete shares") {
  const etude::Loader loader(BatchSampler(std::vector<std::int64_t>(64, 1), {.batch_size = 1}),
                             [](const Indices& indices, etude::Rng&) { return indices[0]; });
  std::set<Indices> orders;
  for (const auto& [seed, epoch] : {std::pair{0, 0}, {0, 1}, {0, 2}, {1, 0}, {0, 1}}) {
    loader.set_seed(seed);
    loader.set_epoch(epoch);
    Indices order;
    std::array shares{loader.stream(0, 2), loader.stream(1, 2)};
    for (const std::size_t index : loader) {
      CHECK(shares[order.size() % 2].next() == index);
      order.push_back(index);
    }
    CHECK(!shares[0].next());
    CHECK(std::set(order.begin(), order.end()).size() == 64);
    orders.insert(order);
  }
  CHECK(orders.size() == 4);
}

TEST_CASE("sorting cuts the padding, and does not leave batches in order of length") {
  std::vector<std::int64_t> lengths(2000);
  std::ranges::generate(lengths, [rng = etude::Rng(1)]() mutable { return rng.integer(100, 1500); });
  const auto batches = [&](std::int64_t sort_size) {
    return BatchSampler(lengths, {BatchType::length, 6000, sort_size}).batches(0, 0);
  };
  const std::vector<Indices> sorted = batches(2000);
  CHECK(static_cast<double>(sorted.size()) < 0.75 * static_cast<double>(batches(0).size()));
  CHECK(!std::ranges::is_sorted(sorted, {}, [&](const Indices& batch) { return lengths[batch[0]]; }));
}

TEST_CASE("an utterance over the budget is rejected by id, counted and reported") {
  etude::Manifest manifest;
  for (const int length : {100, 100, 900, 1500, 5}) {
    manifest.utterances.push_back(
        {.key = etude::detail::concat("n", manifest.size(), "-", length), .source_len = length});
  }
  manifest.limit_lengths({.min_source_length = 6});
  const auto loader = [&](std::int64_t budget, bool keep) {
    return etude::Loader(
        BatchSampler(manifest, {.batch_type = BatchType::length, .batch_size = budget, .keep_oversized = keep}),
        [](const Indices& indices, etude::Rng&) { return Reading{.weight = 1.0 * indices.size()}; });
  };
  Rig rig;
  const etude::Summary summary = rig.fit(std::make_shared<Dial>(), {.max_epoch = 1}, loader(1000, false));
  CHECK(summary.updates == 2);
  CHECK(summary.utterances == 3);
  CHECK(summary.rejected_utterances == 2);
  CHECK(rig.log.notices.at(0).keys == std::vector<std::string>{"n3-1500"});
  CHECK_THAT(rig.log.notices.at(1).message, ContainsSubstring("min_source_length 6") && ContainsSubstring("n4-5"));
  CHECK(loader(1000, true).size() == 3);
  CHECK_THAT(refusal_of([&] { rig.fit(std::make_shared<Dial>(), {}, loader(50, false)); }),
             ContainsSubstring("left 4 utterances out") && ContainsSubstring("batch_size 50"));
}

TEST_CASE("a new worker rounds its first batch as the training thread does") {
  const Tensor samples = torch::randn({1 << 17}, etude::Rng(1).generator());
  const auto spectrum = [&](std::int64_t workers) {
    const etude::Loader loader(BatchSampler(std::vector<std::int64_t>{1}, {.batch_size = 1}),
                               [&](const Indices&, etude::Rng&) { return torch::fft::rfft(samples); },
                               {.num_workers = workers});
    return Tensor(*loader.begin());
  };
  CHECK(spectrum(1).equal(spectrum(0)));
}

TEST_CASE("lengths 3, 7 and 5 pad to 3x7x80, identically for 0 and 4 workers") {
  const std::vector<std::int64_t> lengths{3, 7, 5, 2, 2, 9, 4};
  const auto batches = [&](std::int64_t workers) {
    const etude::Loader loader(BatchSampler(lengths, {.batch_size = 3, .sort_size = 0, .shuffle = false}),
                               [&](const Indices& indices, etude::Rng& rng) {
                                 std::vector<Tensor> features;
                                 for (const std::size_t index : indices) {
                                   features.push_back(torch::rand({lengths[index], 80}, rng.generator()));
                                 }
                                 return etude::pad(features, -1);
                               },
                               {.num_workers = workers});
    std::vector<etude::Padded> all;
    std::ranges::copy(loader, std::back_inserter(all));
    return all;
  };
  const std::vector<etude::Padded> alone = batches(0);
  CHECK(alone.at(0).values.sizes() == at::IntArrayRef{3, 7, 80});
  CHECK(alone.at(0).lengths.equal(torch::tensor({3, 7, 5})));
  CHECK(alone.at(0).values.ge(0).sum({1, 2}).equal(alone.at(0).lengths * 80));
  CHECK(std::ranges::equal(alone, batches(4), &Tensor::equal, &etude::Padded::values, &etude::Padded::values));
}

TEST_CASE("padding rounds up, and refuses sequences that do not agree") {
  CHECK(etude::pad({torch::ones({17})}, 0, 16).values.size(1) == 32);
  CHECK_THAT(refusal_of([] { etude::pad({torch::ones({80, 3}), torch::ones({80, 4})}); }),
             ContainsSubstring("sequence 1") && ContainsSubstring("time first"));
}

TEST_CASE("a worker's exception arrives in its turn, and workers stay a bounded way ahead") {
  std::atomic<int> built = 0;
  const etude::Loader loader(BatchSampler(std::vector<std::int64_t>(1000, 1), {.batch_size = 1, .shuffle = false}),
                             [&](const Indices& indices, etude::Rng&) {
                               ++built;
                               return indices[0] == 5 ? throw etude::InputError("bad audio") : indices[0];
                             },
                             {.num_workers = 3, .prefetch_factor = 2});
  Indices seen;
  CHECK(refusal_of([&] { std::ranges::copy(loader, std::back_inserter(seen)); }) == "bad audio");
  CHECK(seen == Indices{0, 1, 2, 3, 4});
  CHECK(built <= 12);
}

}  // namespace
}  // namespace testing
