// A shared_ptr that costs nothing to compile in a program that never makes it.
#pragma once

#include <memory>
#include <utility>

namespace etude::detail {

/// Like std::make_shared, for a class with many virtual functions. make_shared's control block has a virtual function
/// which destroys a T, so g++ optimises all of T's virtual functions in every file that has any shared_ptr.
template <class T, class... Arguments>
std::shared_ptr<T> make_shared_erased(Arguments&&... arguments) {
  T* const object = new T(std::forward<Arguments>(arguments)...);
  void (*const destroy)(void*) = [](void* erased) { delete static_cast<T*>(erased); };
  return {std::shared_ptr<void>(static_cast<void*>(object), destroy), object};
}

}  // namespace etude::detail
