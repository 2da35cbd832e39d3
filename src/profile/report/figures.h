#pragma once

#include <weightpulse/profile.h>

/// What the reports derive from a Profile, and how they spell numbers.
#include "page/page.h"

namespace weightpulse {

struct Figures {
  explicit Figures(const Profile& profile);

  /// The mean share of `group` that differs between weights that lie `gap` entries apart.
  double share(const Profile::Group& group, size_t gap = 1) const;
  /// The bandwidth, in bits per second, that keeps the chosen utilisation if `bytes` are sent once
  /// every `stride` steps.
  double link_for(double bytes) const;
  /// The gaps that the reports show: 1, 2, 4 and so on, and the longest.
  std::vector<size_t> shown_gaps() const;
  /// How many of the trainer's steps lie between weights that are `gap` entries apart, on average.
  double span_of(size_t gap) const;
  /// `span_of(gap)` in words, such as "1 step" or "about 20 steps".
  std::string steps_in(size_t gap) const;
  /// What lies between neighbouring entries: "a step", or `steps_in(1)`.
  std::string interval() const;
  std::string bytes_heading() const;
  std::string verdict() const;
  /// Pairs of a heading and its value.
  std::vector<std::pair<std::string, std::string>> headlines() const;

  const Profile& profile;
  Profile::Group all;
  double stride = 1;    ///< The mean number of the trainer's steps from one entry to the next.
  bool is_even = true;  ///< Whether all neighbours lie equally far apart.
  /// The mean size of a patch under the relative codec, and under the absolute codec.
  double relative_bytes = 0;
  double absolute_bytes = 0;
  std::optional<double> gradient_density;
};

double ratio(uint64_t part, uint64_t whole);
std::string percent(double share);

}  // namespace weightpulse
