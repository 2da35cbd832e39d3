#pragma once

#include <weightpulse/subscriber.h>

#include "stream/read/route_finder.h"

namespace weightpulse {

/// Weights that a Reader brings up to date: in memory, in files or in an engine. One holder serves
/// one fetch, and keeps what that fetch prepared. The Reader calls `lock`, `attach`, `measure`,
/// `prepare` and `finish` in that order, and may start again from `attach`. With several ranks,
/// every rank gets the same calls, and must give the same answers to all but `needs`.
class Holder {
 public:
  /// What is remembered about the stream beside weights that outlive the process, such as files.
  struct Note {
    std::string stream;
    uint64_t highest = 0;  ///< The newest version that was ever seen.
    std::optional<Version> version;
    std::map<std::string, uint64_t> moves = {};  ///< The highest move that was seen of each tag.
  };

  virtual ~Holder() = default;

  /// If the weights are shared with other processes, locks those processes out and returns the
  /// weights' note. Empty for weights that only the Reader's commits write.
  virtual std::optional<Note> lock() { return std::nullopt; }
  /// Gets ready for `wanted`, and checks its tensors. `committed` is the Reader's version.
  virtual void attach(const Record& wanted, const std::optional<Version>& committed) = 0;
  /// Hashes the weights; empty if none are usable. Skipped while the believed version is trusted.
  virtual std::optional<Digest> measure() = 0;
  /// Decodes and proves the patches, changing nothing. Throws BaseMismatch. Skipped if there are
  /// no patches and no host copy.
  virtual void prepare(const std::vector<Patch>& patches) = 0;
  /// Does any other work that can come before the pause. `highest` is the value for Note::highest.
  virtual void finish(const Synced& synced, uint64_t highest) = 0;

  /// Whether `prepare` may be tried on the committed version, with no `measure` before it.
  virtual bool is_trusted() const { return true; }
  /// Whether the route must start from an anchor. `measure` or `prepare` may find that it must.
  virtual bool needs_anchor() const { return false; }
  /// The segments to download, if not all. The result may outlive the holder.
  virtual RouteFinder::Needs needs() const { return {}; }
  /// A holder for the host copy, if the patches go to such a copy instead of to these weights. Each
  /// rank updates the copy by itself, and `prepare` then takes the version from the copy.
  virtual std::unique_ptr<Holder> host_copy() { return nullptr; }
  /// After `measure` or `prepare`: names the tensors that were altered since the last commit. Empty
  /// if none were, or if the holder cannot tell.
  virtual std::string describe_damage() const { return ""; }
};

}  // namespace weightpulse
