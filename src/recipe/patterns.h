#pragma once

#include <memory>
#include <string>

namespace weightpulse {

/// A regular expression from a recipe. As in Python's `re.match`, it need only fit a name's start.
class Pattern {
 public:
  /// Throws InvalidArgument.
  explicit Pattern(const std::string& text, const std::string& followed_by = {});
  bool matches(const std::string& name) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace weightpulse
