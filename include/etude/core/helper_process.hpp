// Nothing here is public. The benchmarks of commit 5ecd975 include this path.
#pragma once

#include "etude/detail/core/helper_process.hpp"
