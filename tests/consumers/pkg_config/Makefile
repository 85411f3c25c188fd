# TORCH is LibTorch's folder, JSON the one that holds nlohmann/json.hpp, and PACKAGE etude or etude-compiled.
PACKAGE ?= etude
SOURCES := ../train.cpp $(wildcard $(addsuffix /*.cpp,$(shell pkg-config --variable=sourcedir $(PACKAGE))))
CXXFLAGS += -std=c++20 $(shell pkg-config --cflags $(PACKAGE)) -isystem $(TORCH)/include \
  -isystem $(TORCH)/include/torch/csrc/api/include -isystem $(JSON)
VPATH := $(dir $(SOURCES))

consumer: $(notdir $(SOURCES:.cpp=.o))
	$(CXX) $^ -o $@ -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -ltorch_cpu -lc10 $(shell pkg-config --libs $(PACKAGE)) $(LDFLAGS)
