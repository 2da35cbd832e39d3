#pragma once

#include <tuple>
#include <utility>

/// A struct that gains fields would break structured bindings of it. So it lists the fields that
/// it was released with, and bindings give those.
namespace weightpulse {

template <typename T>
concept HasReleasedFields = requires { T::released_fields(); };

template <size_t I, typename T>
  requires HasReleasedFields<std::remove_cvref_t<T>>
decltype(auto) get(T&& value) {
  return (std::forward<T>(value).*std::get<I>(std::remove_cvref_t<T>::released_fields()));
}

}  // namespace weightpulse

// NOLINTBEGIN(bugprone-std-namespace-modification): the concept admits only our own types.
template <weightpulse::HasReleasedFields T>
  requires(!std::is_const_v<T>)
struct std::tuple_size<T> : std::tuple_size<decltype(T::released_fields())> {};
template <size_t I, weightpulse::HasReleasedFields T>
  requires(!std::is_const_v<T>)
struct std::tuple_element<I, T>
    : std::remove_reference<decltype(weightpulse::get<I>(std::declval<T&>()))> {};
// NOLINTEND(bugprone-std-namespace-modification)
