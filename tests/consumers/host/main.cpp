#include <gflags/gflags.h>
#include <glog/logging.h>

#include "training.hpp"

#ifndef __clang_analyzer__
static_assert(__cplusplus == 201402L, "only the target that links etude is raised to C++20");
#endif

DEFINE_int32(epochs, 40, "How long to train");

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  google::InitGoogleLogging(argv[0]);
  CHECK_NEAR(train_inside_inference_mode(FLAGS_epochs), 3, 0.01);
  CHECK_NEAR(train_on_two_threads(FLAGS_epochs), 3, 0.01);
  return 0;
}
