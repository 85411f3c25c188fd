// Gloo's own header where it is installed, else what LibTorch needs of it.
#pragma GCC system_header
#if __has_include_next(<gloo/rendezvous/store.h>)
#include_next <gloo/rendezvous/store.h>
#else
#include "etude/parallel/detail/comm/gloo_names.hpp"
#endif
