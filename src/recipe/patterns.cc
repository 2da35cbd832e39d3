#include "recipe/patterns.h"

#include <weightpulse/error.h>

#include <regex>

#include "base/text.h"

namespace weightpulse {

struct Pattern::Compiled {
  std::regex expression;
};

Pattern::Pattern(const std::string& text, const std::string& followed_by) {
  try {
    compiled_ = std::make_shared<Compiled>(
        Compiled{std::regex(concat("(?:", text, ")", followed_by), std::regex::ECMAScript)});
  } catch (const std::regex_error& error) {
    throw InvalidArgument(
        concat("the recipe's pattern ", quote(text), " is not valid: ", error.what()));
  }
}

bool Pattern::matches(const std::string& name) const {
  return std::regex_search(name, compiled_->expression, std::regex_constants::match_continuous);
}

}  // namespace weightpulse
