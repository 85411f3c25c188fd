// What sharding saves has to be saved in resident memory too, and not only in the tensors' bytes.
#include <malloc.h>
#include <sys/mman.h>

#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "etude/parallel/detail/zero/flat_buffer.hpp"
#include "support/malloc_allocator.hpp"
#include "support/ranks.hpp"
#include "support/tensor_bytes.hpp"

namespace testing {
namespace {

/// The resident memory that no file backs.
std::int64_t anonymous_megabytes() {
  std::int64_t size = 0;
  std::int64_t resident = 0;
  std::int64_t from_files = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> from_files;
  return (resident - from_files) * ::sysconf(_SC_PAGESIZE) >> 20;
}

TEST_CASE("a large unit's memory goes back to the system when the unit is released") {
  const etude::detail::FlatBuffer buffer(1 << 19, at::kFloat);
  buffer.storage()->set_allocator(c10::GetDefaultCPUAllocator());  // other tests count bytes with another
  buffer.release();
  buffer.allocate();
  CHECK(buffer.whole().fill_(1).sum().item<float>() == 1 << 19);
  void* pages = buffer.whole().data_ptr();
  CHECK(::msync(pages, 1, MS_ASYNC) == 0);
  buffer.release();
  CHECK(::msync(pages, 1, MS_ASYNC) == -1);
}

TEST_CASE("a rank gives the memory of the other rank's shard back to the system", "[ranks]") {
  const auto freed = etude::testing::run_on_ranks(2, [](const etude::World& world) {
    const auto net = make_net();
    for (int i = 0; i < 2048; ++i) {  // 128 MB, in weights that are too small for malloc to map
      net->register_parameter(c10::str("frozen", i), torch::ones({128, 128}), /*requires_grad=*/false);
    }
    const std::int64_t whole = anonymous_megabytes();
    std::int64_t sharded = whole;
    etude::Trainer{net,
                   etude::Sgd{},
                   etude::ConstantLr{},
                   etude::FsdpPolicy{world},
                   AfterUpdate{[&](etude::Run&) { sharded = anonymous_megabytes(); }},
                   Recorder{}}
        .fit(make_batches({2, 3}), {.max_epoch = 1});
    return json(whole - sharded);
  });
  CHECK(std::ranges::min(freed) > 32);
}

TEST_CASE("Gloo gathers large parts in place, and a rank that dies meanwhile is named", "[ranks]") {
  constexpr std::int64_t kPart = 1 << 18;
  const auto outcomes = etude::testing::try_on_ranks(3, [](const etude::World& world) {
    support::TensorBytes& bytes = support::TensorBytes::install();
    const etude::detail::ProcessGroup all = etude::detail::c10d_backend_of(world)->group(1, 3);
    const Tensor expected = torch::arange(3 * kPart, torch::kFloat);
    const Tensor whole = torch::zeros_like(expected);
    all.own_part(whole).copy_(all.own_part(expected));
    bytes.take_peak();
    all.wait(all.all_gather(whole));
    json seen{{"more bytes", bytes.take_peak() - bytes.held()}, {"right", whole.equal(expected)}};
    etude::Communicator(world).barrier();
    if (world.rank() == 2) {
      std::_Exit(1);
    }
    seen["error"] = error_of([&] { all.wait(all.all_gather(whole)); });
    return seen;
  });
  for (const json& seen : {outcomes[0].result, outcomes[1].result}) {
    CHECK(seen.at("right") == true);
    CHECK(seen.at("more bytes") == 0);
    CHECK_THAT(seen.at("error"), ContainsSubstring("rank 2 died"));
  }
}

const ChildProgram kMallocAllocator("malloc's allocator", [](const json&) {
  support::MallocAllocator::install();
  json seen{{"empty", torch::empty({0}).data_ptr() == nullptr}};
  try {
    torch::empty({std::int64_t{1} << 60}, torch::kByte);
  } catch (const std::exception& error) {
    seen["out of memory"] = etude::detail::is_out_of_memory(error);
  }
  // As forward does: a temporary is freed, while small objects and the result live on.
  const std::size_t before = ::mallinfo2().arena;
  std::vector<Tensor> kept;
  for (int layer = 0; layer < 500; ++layer) {
    const Tensor temporary = torch::ones({16384});
    kept.push_back((temporary + 1).view({128, 128}).mul(2).t());
  }
  seen["heap for each byte"] = static_cast<double>(::mallinfo2().arena - before) / (500 * 16384 * sizeof(float));
  seen["misaligned"] = std::ranges::count_if(
      kept, [](const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 64 != 0; });
  seen["sum"] = torch::stack(kept).sum(torch::kDouble).item<double>();
  return seen;
});

TEST_CASE("under etude-asr's allocator, the heap grows only by the tensors that are kept") {
  const json seen = kMallocAllocator.run({}).at("result");
  INFO(seen);
  CHECK(seen.at("heap for each byte") < 1.1);
  CHECK(seen.at("sum") == 4.0 * 500 * 16384);
  CHECK(seen.at("misaligned") == 0);
  CHECK(seen.at("empty") == true);
  CHECK(seen.at("out of memory") == true);
}

}  // namespace
}  // namespace testing
