#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {

void define_publish(Command& command) {
  struct Arguments {
    std::string checkpoint, base, files, metadata, recipe;
    int64_t step = 0;
    bool anchor = false, keep_all = false, single_writer = false;
    DiffArguments diff;
    RetentionArguments retention;
    StreamArguments stream;
  };
  auto& given = command.state<Arguments>();
  command.required("CHECKPOINT", given.checkpoint,
                   "The weights; a folder's config and tokenizer go with them");
  command.required("URL", given.stream.url, "The stream, which is created if need be");
  command.required("--step", given.step, "The trainer's label for this version");
  command.optional("--base", given.base,
                   "A checkpoint that was published earlier; saves downloading an anchor");
  command.optional("--files", given.files, "Take the config and tokenizer files from this folder");
  command.protection("--quantize", given.recipe,
                     "Publish FP8 or 4-bit weights, by a rollout checkpoint or a JSON recipe");
  command.protection("--metadata", given.metadata, "JSON to keep with the version");
  command.flag("--anchor", given.anchor,
               "Send all the weights, which may then have other tensors than before");
  given.diff.attach(command);
  given.retention.attach(command);
  command.flag("--keep-all", given.keep_all, "Never prune");
  command.flag("--single-writer", given.single_writer,
               "Promise that nobody else publishes, so that the store needs no create-only writes");
  given.stream.attach_writer(command);
  given.stream.attach_start(command);
  command.run = [&command, &given, &console = command.console()] {
    Retention retention = given.retention.retention(command);
    if (given.keep_all && retention.versions)
      throw InvalidArgument("--keep-all keeps every version, so it takes no --keep-versions");
    if (given.keep_all) retention.versions = UINT64_MAX;
    const PublisherOptions options = {
        .codec = parse_codec(given.diff.codec),
        .cast = given.diff.cast.cast(),
        .files = given.files,
        .retention = retention,
        .single_writer = given.single_writer,
        .stream = given.stream.options(console),
        .quantize = given.recipe.empty() ? std::nullopt : std::optional(Recipe::open(given.recipe)),
    };
    const Checkpoint checkpoint = Checkpoint::open(given.checkpoint);
    const auto base =
        given.base.empty() ? std::nullopt : std::optional(Checkpoint::open(given.base));
    const Published done = publish(checkpoint, given.stream.open(), given.step, options,
                                   {given.anchor, given.metadata}, base);
    console.result({{"sequence", done.sequence},
                    {"step", done.step},
                    {"digest", done.digest.hex()},
                    {"is_anchor", done.is_anchor},
                    {"bytes", uint64_t{done.bytes}},
                    {"dense_bytes", done.dense_bytes},
                    {"changed", done.changed},
                    {"elements", done.elements}},
                   text_of(Version{done.sequence, done.digest, done.step}) + ": " +
                       text_of_size(done.bytes, done.dense_bytes, done.changed, done.elements,
                                    done.is_anchor));
  };
}

}  // namespace weightpulse::cli
