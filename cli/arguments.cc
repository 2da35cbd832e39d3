#include "arguments.h"

#include <algorithm>
#include <fstream>

namespace weightpulse::cli {

void CastArguments::attach(Command& command) {
  command.optional("--dtype", dtype, "Round F32 tensors to bfloat16 or float16");
  command.optional("--keep", keep,
                   "A name or glob of tensors that --dtype leaves alone; may repeat");
}

Cast CastArguments::cast() const {
  return {dtype.empty() ? DType::kF32 : parse_dtype(dtype), keep};
}

void DiffArguments::attach(Command& command) {
  command.optional("--codec", codec,
                   "relative (smallest) or absolute (decodes without the old weights)");
  cast.attach(command);
}

DiffOptions DiffArguments::options(Console& console) const {
  return {parse_codec(codec), cast.cast(), console.execution()};
}

std::string read_token(const std::string& path) {
  if (path.empty()) return "";
  std::ifstream file(path);
  if (!file) throw NotFound("cannot read the token file \"" + path + "\"");
  std::string token;
  std::string more;
  file >> token >> more;
  if (token.starts_with("\xEF\xBB\xBF")) token.erase(0, 3);
  if (token.empty() || !more.empty() || printable(token) != token) {
    throw InvalidArgument("\"" + path + "\" must hold one token and nothing else");
  }
  return token;
}

void StoreArguments::attach(Command& command, const std::string& token_option) {
  command.optional("--timeout", timeout,
                   "Seconds that a request may go without progress, retries included");
  command.protection(token_option, token_file,
                     "A file with the bearer token for the URL (or set WEIGHTPULSE_TOKEN)");
  command.protection("--ca-file", ca_file,
                     "Certificates to trust for TLS, in place of the system's");
}

std::shared_ptr<Store> StoreArguments::open() const {
  return open_store(url, {Seconds(timeout), read_token(token_file), ca_file});
}

void StreamArguments::attach_reader(Command& command) {
  command.optional("--trust", trust,
                   "Read only records signed by a public key in this file; may repeat");
  command.protection("--secret", secret, "The file with the stream's encryption secret");
  command.protection("--stream-id", stream_id, "Refuse any stream but this one");
  attach(command);
}

void StreamArguments::attach_writer(Command& command) {
  command.protection("--sign-key", sign_key, "Sign with the private key in this file");
  attach_reader(command);
}

StreamOptions StreamArguments::options(Console& console) const {
  if (std::ranges::count(trust, "") != 0)
    throw InvalidArgument("--trust: the value is empty; is a variable unset?");
  return {sign_key,
          {trust.begin(), trust.end()},
          secret,
          stream_id,
          [&console](const std::string& message) { console.warn(message); },
          console.execution(),
          start_from};
}

void StreamArguments::attach_start(Command& command) {
  command.protection(
      "--start-from", start_from,
      "The checkpoint, or URL@STEP or URL@TAG of another stream, that the stream starts from");
}

void SubscriberArguments::attach_subscriber(Command& command) {
  command.optional(
      "--max-age", max_age,
      "Refuse a newest version that is older than this many seconds, or further ahead");
  command.protection("--probe", probe_address, "Answer liveness probes at this HOST:PORT");
  attach_reader(command);
}

SubscriberOptions SubscriberArguments::subscriber(Console& console) const {
  if (max_age && !(*max_age > 0))
    throw InvalidArgument("--max-age must be above 0; leave it out to set no limit");
  StreamOptions stream = options(console);
  if (!probe_address.empty()) stream.execution = Probe(probe_address).watching(stream.execution);
  return {max_age ? std::optional(Seconds(*max_age)) : std::nullopt, stream};
}

void VersionArguments::attach(Command& command, const std::string& verb) {
  command.optional("--step", step,
                   verb + " the newest version with this step, not the newest of all");
  command.optional("--sequence", sequence, verb + " the version with this number");
  command.protection("--tag", tag, verb + " the version with this tag");
}

VersionSelector VersionArguments::selector(const Command& command) const {
  return {tag.empty() ? std::nullopt : std::optional(tag), step,
          command.has("--sequence") ? std::optional(sequence) : std::nullopt};
}

Retention RetentionArguments::retention(const Command& command) const {
  Retention given;
  if (command.has("--keep-versions")) given.versions = versions;
  if (command.has("--keep-anchors")) given.anchors = anchors;
  if (command.has("--grace")) given.grace = Seconds(grace);
  return given;
}

void RetentionArguments::attach(Command& command) {
  command.optional("--keep-versions", versions,
                   "Keep at least this many of the newest versions (default: as last published, "
                   "which may be all; at first 100)");
  command.optional("--keep-anchors", anchors,
                   "Keep at least this many anchors, and all since the oldest (default: as last "
                   "published; at first 2)");
  command.optional("--grace", grace,
                   "Seconds between withdrawing a version and deleting it (default: as last "
                   "published; at first 600)");
}

PatchChain::PatchChain(const std::vector<std::string>& paths) {
  const bool has_base = !Patch::is_patch_file(paths.front());
  if (has_base) base = Checkpoint::open(paths.front());
  for (size_t i = has_base ? 1 : 0; i < paths.size(); ++i) patches.push_back(Patch::open(paths[i]));
  if (patches.empty()) throw InvalidArgument("name at least one patch after the checkpoint");
}

void run_until_signal(const std::function<void()>& body) {
  try {
    body();
  } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace weightpulse::cli
