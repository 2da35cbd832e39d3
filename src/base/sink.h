#pragma once

#include <weightpulse/bytes.h>

#include <functional>
#include <memory>

namespace weightpulse {

/// Takes bytes in order. Only finding their place has to be serial: copying, page faults and
/// hashing can then run on many threads at once.
class Sink {
 public:
  /// Finishes one `place`. Copies may run in any order, and beside later calls of `place`.
  using Copy = std::function<void()>;
  using Place = std::function<Copy(ByteView)>;

  /// Copies of the sink share `place`, and so any state that it has.
  explicit Sink(Place place) : place_(std::make_shared<Place>(std::move(place))) {}
  /// A sink that does all its work in order, in `take`.
  static Sink serial(std::function<void(ByteView)> take) {
    return Sink([take = std::move(take)](ByteView bytes) -> Copy {
      take(bytes);
      return [] {};
    });
  }
  /// Runs `copies` one after the other.
  static Copy all_of(std::vector<Copy> copies) {
    return [copies = std::move(copies)] {
      for (const Copy& copy : copies) copy();
    };
  }

  /// Puts `bytes` after all earlier bytes. They must stay valid until the result has run.
  [[nodiscard]] Copy place(ByteView bytes) const { return (*place_)(bytes); }
  void operator()(ByteView bytes) const { place(bytes)(); }

 private:
  std::shared_ptr<Place> place_;
};

}  // namespace weightpulse
