// All of the kit for testing policies and callbacks on the CPU. docs/extending.md describes it.
#pragma once

#include "etude/testing/compare.hpp"
#include "etude/testing/ranks.hpp"
#include "etude/testing/temp_dir.hpp"
#include "etude/testing/trial.hpp"
