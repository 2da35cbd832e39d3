// Each target makes the checksums around its input right, so that the input reaches the decoders.
#include "fuzz/targets.h"

#include <fstream>

#include "base/clock.h"
#include "base/compress.h"
#include "base/file.h"
#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"
#include "kernels/crc.h"
#include "patch/collector.h"
#include "serve/http_message.h"
#include "serve/slot_file.h"
#include "store/http/url.h"
#include "store/s3/ini.h"
#include "stream/fleet/lineage.h"
#include "stream/format/attachments.h"
#include "stream/format/download_area.h"
#include "stream/format/envelope.h"
#include "stream/format/key_names.h"
#include "stream/format/splice.h"
#include "stream/publish/shard_plan.h"
#include "stream/subscribe/folder.h"
#include "support/reseal.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

Buffer<uint8_t> packed(ByteView bytes) {
  Buffer<uint8_t> out;
  write_packed(bytes, out);
  return out;
}

const TemporaryFolder& scratch() {
  static const TemporaryFolder folder;
  return folder;
}

void write_quickly(const fs::path& path, ByteView bytes) {
  std::ofstream(path, std::ios::binary) << as_text(bytes);
}

/// A patch either gives its target, or changes nothing.
void apply_checked(Bytes bytes) {
  const Patch patch = Patch::from_bytes(std::move(bytes));
  Model held = fuzz_model(false);
  try {
    const Update update = prepare(patch, held.target(), {1});
    for (const std::string& name : update.changed_tensors()) update.changes(name);
    update.commit();
  } catch (const Error&) {
    require(held == fuzz_model(false));
    patch.verify({1});
    throw;
  }
  require(digest(held.view(), {1}) == patch.target());
}

/// Two bytes pick a patch and its segment, and the rest replaces that.
void run_segment(ByteView input) {
  WireReader in(input);
  const Patch& patch = fuzz_patches()[in.fixed<uint8_t>() % fuzz_patches().size()];
  const auto pick = in.fixed<uint8_t>();
  Bytes bytes = reseal(patch, [&](Index& /*index*/, std::vector<Bytes>& segments) {
    segments[pick % segments.size()].assign(in.rest().begin(), in.rest().end());
  });
  // An engine decodes absolute patches without the old weights.
  error_of([&] {
    const Patch altered = Patch::from_bytes(bytes);
    if (altered.codec() != Codec::kAbsolute) return;
    const Chain chain({&altered, 1});
    for (size_t t = 0; t < altered.tensors().size(); ++t) {
      if (!gives_whole(chain, t)) collect(chain, t);
    }
  });
  apply_checked(std::move(bytes));
}

/// The sized segments, the sized start of the index, its sized layout before packing, and the rest.
void run_index(ByteView input) {
  WireReader in(input);
  Buffer<uint8_t> file;
  write_header(Sink::serial([&](ByteView bytes) { file.append(bytes); }));
  file.append(in.sized());
  Buffer<uint8_t> index(in.sized());
  write_packed(in.sized(), index);
  index.append(in.rest());
  WireWriter(index).fixed<uint64_t>(index.size());
  WireWriter(index).fixed(crc::of(index));
  file.append(index);
  apply_checked({file.begin(), file.end()});
}

void run_container(ByteView input) { apply_checked({input.begin(), input.end()}); }

void run_safetensors(ByteView input) {
  const FileHeader header = read_safetensors_header(BlobView(input), "input");
  for (size_t t = 0; t < header.tensors.size(); ++t)
    require(header.places[t].offset + header.tensors[t].bytes() <= input.size());
}

/// Whatever is accepted comes back, byte for byte, from its tensors alone.
void run_gguf(ByteView input) {
  error_of([&] { read_gguf_header_tensor(BlobView(input), 1, input.size() % 64); });
  read_gguf_header(BlobView(input), 1, "input");
  write_quickly(scratch() / "model.gguf", input);
  const CheckpointFiles files(scratch() / "model.gguf");
  FilePlan plan;
  require(error_of([&] { plan = plan_gguf(files, "model.gguf"); }) == "no error");
  const FileHeader& header = plan.files.front().header;
  Bytes again = header.raw;
  again.resize(input.size(), 0xEE);
  for (size_t t = 0; t < header.tensors.size(); ++t) {
    Bytes tensor(header.tensors[t].bytes());
    files.read(t, 0, tensor);
    header.places[t].for_each_stretch(0, tensor.size(), [&](uint64_t to, size_t skip, size_t size) {
      require(size == 0 || to + size <= again.size());
      if (size != 0) std::copy_n(&tensor[skip], size, &again[to]);
    });
  }
  require(std::ranges::equal(again, input));
}

/// A folder's JSON files.
void run_weight_map(ByteView input) {
  for (const char* name : {"modules.json", kPipelineConfigName}) {
    write_quickly(scratch() / name, input);
    error_of([&] { list_subfolders(scratch() / ""); });
    remove_file(scratch() / name);
  }
  ties_head({{kConfigName, {input.begin(), input.end()}}});
  write_quickly(scratch() / "index", input);
  for (const auto& [tensor, shard] : read_weight_map(scratch() / "index"))
    require(!shard.starts_with('/') && !shard.starts_with("../"));
}

/// A byte picks a key of a real stream, and the rest becomes the body of that record or catalog.
void run_record(ByteView input) {
  const std::array<const char*, 3> keys = {"head", "catalog", "versions/000000000002"};
  WireReader in(input);
  const auto store = fuzz_stream();
  const char* key = keys.at(in.fixed<uint8_t>() % keys.size());
  store->put(key, BlobView(seal(as_text(in.rest()), Keyring({}))));
  const SimulatedClock clock;
  error_of([&] { inspect(store); });
  Worker worker(store, fuzz_model(false));
  const Digest reported = worker.subscriber.sync().version.digest;
  require(digest(worker.model.view(), {1}) == reported);
}

/// Whatever is taken as reports must be passed on as reports, and proves nothing without the
/// digest.
void run_reports(ByteView input) {
  const SimulatedClock clock;
  WorkerRegistry registry;
  error_of([&] { registry = WorkerRegistry::decode(input, true); });
  require(error_of([&] { WorkerRegistry::decode(registry.encode(), true); }) == "no error");
  Record head = {.stream = "ab"};
  head.version.sequence = 3;
  const Lineage lineage(Keyring({}), head);
  const std::vector<Report> reports = registry.reports();
  for (const Standing& standing : judge_reports(reports, &lineage)) {
    require(standing.proved == 0 || std::ranges::any_of(reports, [&](const Report& report) {
              return report.worker.name == standing.worker.name && report.stream == head.stream &&
                     report.digest == head.version.digest.hex();
            }));
  }
}

/// The lines of a record before its checksum, read with each kind of key.
void run_envelope(ByteView input) {
  static const std::vector<Keyring> keys = [] {
    keygen(scratch() / "run");
    return std::vector{Keyring({}), Keyring({.trust = {scratch() / "run.pub"}}),
                       Keyring({.secret = scratch() / "run.secret"})};
  }();
  const std::string sealed = concat(as_text(input), to_hex(sha256(input)), "\n");
  for (const Keyring& each : keys) error_of([&] { unseal(as_bytes(sealed), each, "input"); });
}

void run_attachment(ByteView input) {
  const StreamContext context(memory_store(), {});
  Record record;
  record.headers = record.files = record.tensors = attach(context, input, std::nullopt, 1);
  error_of([&] { read_schema(context, record); });
  const auto check_name = [](const std::string& name) {
    require(!name.starts_with('/') && !name.starts_with('.') &&
            name.find("/.") == std::string::npos);
  };
  const auto check_plan = [&] {
    std::ranges::for_each(read_file_plan(context, record).names(), check_name);
  };
  if (error_of(check_plan) == "no error") return;
  const FolderFiles files = read_folder_files(context, record);
  std::ranges::for_each(files.weights_names, check_name);
  for (const auto& [name, bytes] : files.side_files) check_name(name);
}

void run_splice(ByteView input) {
  const Buffer<uint8_t> list = packed(input);
  const Bytes part(300);
  open_splice({std::make_shared<BlobView>(list), std::make_shared<BlobView>(part),
               std::make_shared<BlobView>(part)})
      ->read_all();
}

void run_shards(ByteView input) {
  WireReader in(input);
  const ByteView first = in.sized();
  plan_shards(
      std::array{Bytes(first.begin(), first.end()), Bytes(in.rest().begin(), in.rest().end())});
}

/// The files that an earlier worker or relay may have left.
void run_leftovers(ByteView input) {
  write_quickly(scratch() / ".weightpulse.download", input);
  for (const auto& [key, bytes] : DownloadArea(scratch() / "").progress())
    require(bytes <= input.size());
  write_quickly(scratch() / "cache", input);
  SlotFile file(scratch() / "", "cache");
  for (const auto& [name, chunk] : file.recover()) chunk->read_all();
}

/// The small parsers, which all take a line or a file of text.
void run_text(ByteView input) {
  const std::string_view text = as_text(input);
  require(percent_decode(percent_encode(text)) == text);
  error_of([&] { percent_decode(text); });
  public_part(text);
  require(is_utf8(printable(text)) && printable(text).find('\x1b') == std::string::npos);
  key_names::number_of(text);
  require(!natural_less(text, text));
  natural_less(text.substr(0, text.size() / 2), text.substr(text.size() / 2));
  if (const auto range = parse_range(text, 1000)) require(range->length <= 1000);
  std::map<std::string, std::string> settings;
  error_of([&] { read_ini_section(text, "input", "default", settings); });
  const fs::path file = scratch() / ".weightpulse.json";
  write_quickly(file, input);
  const StreamContext context(memory_store(), {});
  SyncedFolder(context, file.parent_path()).note();
  error_of([&] { Keyring({.secret = file}); });
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> targets = {{"attachment", run_attachment},
                                                  {"container", run_container},
                                                  {"envelope", run_envelope},
                                                  {"gguf", run_gguf},
                                                  {"index", run_index},
                                                  {"leftovers", run_leftovers},
                                                  {"record", run_record},
                                                  {"reports", run_reports},
                                                  {"safetensors", run_safetensors},
                                                  {"segment", run_segment},
                                                  {"shards", run_shards},
                                                  {"splice", run_splice},
                                                  {"text", run_text},
                                                  {"weight_map", run_weight_map}};
  return targets;
}

}  // namespace weightpulse::test
