#pragma once

#include <weightpulse/subscriber.h>

#include "stream/read/route_finder.h"

namespace weightpulse {

/// Weights that a Reader brings up to date: in memory, in a folder or in an engine. One object
/// serves one fetch, and keeps what that prepared. The calls come in the order below, and may start
/// again from `attach`.
class Holder {
 public:
  /// What weights that outlive a process remember of their stream.
  struct Note {
    std::string stream;
    uint64_t highest = 0;  ///< The newest version that was ever seen.
    std::optional<Version> version;
  };

  virtual ~Holder() = default;

  /// If the weights to patch are shared with other processes, keeps those out and returns their
  /// note. Otherwise they are the ones that the Reader's commits write.
  virtual std::optional<Note> lock() { return std::nullopt; }
  /// Gets ready for `wanted`, whose tensors it checks. `committed` is the Reader's version.
  virtual void attach(const Record& wanted, const std::optional<Version>& committed) = 0;
  /// The segments to download, if not all. The result may outlive the holder.
  virtual RouteFinder::Needs needs() const { return {}; }

  /// The real digest; empty if there are no usable weights. Skipped while the version is trusted.
  virtual std::optional<Digest> measure() = 0;
  /// After `measure` or `prepare`: the tensors that differ from the host copy that stood for them.
  virtual std::vector<std::string> altered() const { return {}; }
  /// Decodes and proves the patches, changing nothing. Throws BaseMismatch. Skipped if there are
  /// none.
  virtual void prepare(const std::vector<Patch>& patches) = 0;
  /// Does whatever else can be done before the pause. `highest` is for a Note.
  virtual void finish(const Synced& synced, uint64_t highest) = 0;
};

}  // namespace weightpulse
