#include "arguments.h"

namespace weightpulse::cli {

void define_profile(Command& command) {
  struct Arguments {
    std::vector<std::string> inputs;
    std::string html, recipe;
    ProfileOptions options;
    double step_time = options.step_time.count();
    CastArguments cast;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("CHECKPOINT", given.inputs,
                   "Two or more, taken in natural order; or the URL of a stream");
  command.protection("--in", given.stream.url,
                     "Take each CHECKPOINT as a step or tag of this stream");
  command.optional("--html", given.html, "Also write a page with charts");
  command.optional("--max-gap", given.options.max_gap,
                   "Compare weights up to this many steps apart");
  command.optional("--learning-rate", given.options.learning_rate,
                   "Report the weights too large to show an update of this size");
  command.optional("--step-time", given.step_time, "Size the link for steps of this many seconds");
  command.optional("--utilisation", given.options.utilisation,
                   "Size the link for this share of time spent working");
  command.protection("--quantize", given.recipe,
                     "View the weights as `publish` would with this recipe");
  given.cast.attach(command);
  given.stream.attach_reader(command);
  given.stream.attach_start(command);
  command.run = [&given, &console = command.console()] {
    ProfileOptions options = given.options;
    options.cast = given.cast.cast();
    if (!given.recipe.empty()) options.quantize = Recipe::open(given.recipe);
    options.step_time = Seconds(given.step_time);
    options.execution = console.execution();
    std::vector<VersionSelector> versions;
    if (!given.stream.url.empty())
      std::ranges::transform(given.inputs, std::back_inserter(versions),
                             Internal::parse_version_name);
    if (versions.empty()) given.stream.url = given.inputs.front();
    const Profile result =
        !versions.empty() ? profile_versions(given.stream.open(), versions, options,
                                             given.stream.options(console))
        : given.inputs.size() == 1 && Internal::is_stream(given.stream.url)
            ? profile(given.stream.open(), options, given.stream.options(console))
            : profile({given.inputs.begin(), given.inputs.end()}, options);
    if (!given.html.empty()) write_html(result, given.html);
    console.print(console.json ? to_json(result) : to_text(result));
  };
}

}  // namespace weightpulse::cli
