#include "base/compress.h"
#include "base/text.h"
#include "checkpoint/save.h"
#include "fuzz/targets.h"
#include "patch/container.h"
#include "stream/format/attachments.h"
#include "stream/publish/shard_plan.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

Bytes join(std::initializer_list<ByteView> sized, ByteView rest) {
  Buffer<uint8_t> out;
  for (const ByteView part : sized) WireWriter(out).sized(part);
  out.append(rest);
  return {out.begin(), out.end()};
}

Bytes after(Bytes prefix, ByteView rest) {
  prefix.insert(prefix.end(), rest.begin(), rest.end());
  return prefix;
}

/// Takes a patch apart as the target "index" puts it together.
Bytes index_seed(const Patch& patch) {
  const Bytes file = patch.blob().read_all();
  const auto size = load<uint64_t>(&file[file.size() - 16]);
  const ByteView index = ByteView(file).last(size + 16).first(size);
  WireReader in(index);
  in.take(patch.base() ? 66 : 34);
  in.varint();
  const ByteView start = index.first(size - in.rest().size());
  const Buffer<uint8_t> layout = read_packed(in, 1 << 20);
  return join({ByteView(file).subspan(8, file.size() - size - 24), start, layout}, in.rest());
}

/// A string, a long array and a nested one; then an F32 and a Q8_0 tensor.
Bytes gguf_seed() {
  Buffer<uint8_t> file(as_bytes("GGUF"));
  WireWriter out(file);
  const auto put = [&](std::string_view name, std::initializer_list<uint32_t> words) {
    out.fixed<uint64_t>(name.size());
    file.append(as_bytes(name));
    for (const uint32_t word : words) out.fixed(word);
  };
  for (const uint32_t word : {3, 2, 0, 4, 0}) out.fixed(word);
  put("general.alignment", {4, 8});
  put("general.name", {8, 4, 0, 0x61616161});
  put("long", {9, 0, 1024, 0});
  file.append(Bytes(1024, 1));
  put("nested", {9, 9, 1, 0, 5, 1, 0, 7});
  put("a", {1, 3, 0, 0, 0, 0});
  put("b", {2, 32, 0, 1, 0, 8, 16, 0});
  file.append(Bytes(64, 2));
  return {file.begin(), file.end()};
}

}  // namespace

const Model& fuzz_model(bool after) {
  static const std::array<Model, 2> models = [] {
    Model before;
    for (const DType dtype : {DType::kF4, DType::kF8E4M3, DType::kF16, DType::kBF16, DType::kF32,
                              DType::kC64, DType::kI64})
      before.add(std::string(to_string(dtype)), dtype, {300});
    before = scrambled(before, 1);
    // Long and narrow enough for its exponents to be stored in pairs.
    Bytes& paired = before.add("paired", DType::kBF16, {32'768});
    for (size_t i = 1; i < paired.size(); i += 2) paired[i] = i == 99 ? 1 : 0x3C;
    Model changed = before;
    Random random(1);
    for (auto& [name, tensor] : changed.tensors) {
      for (int i = 0; i < 40; ++i) ++tensor.bytes[random() % tensor.bytes.size() & ~size_t{1}];
    }
    return std::array{before, changed};
  }();
  return models.at(after ? 1 : 0);
}

const std::vector<Patch>& fuzz_patches() {
  const auto make = [](Codec codec) {
    return diff(fuzz_model(false).view(), fuzz_model(true).view(), {codec});
  };
  static const std::vector<Patch> patches = {make(Codec::kRelative), make(Codec::kAbsolute),
                                             anchor(fuzz_model(true).view())};
  return patches;
}

std::shared_ptr<Store> fuzz_stream() {
  static const std::shared_ptr<Store> stream = [] {
    auto store = memory_store();
    Publisher publisher(store);
    for (int step = 0; step < 3; ++step) publisher.publish(fuzz_model(step % 2 != 0).view(), step);
    merge(store, {.spans = {2}, .anchor = true});
    return store;
  }();
  return copy_of(*stream);
}

std::multimap<std::string, Bytes> fuzz_seeds() {
  std::multimap<std::string, Bytes> seeds;
  const auto add_text = [&](const char* target, std::string_view text) {
    seeds.emplace(target, after({}, as_bytes(text)));
  };
  add_text("leftovers", concat("objects/000000000001-", std::string(64, 'a'), "\x03",
                               std::string(7, '\0'), "\1abc"));
  add_text("leftovers", "1 head 0 3 " + std::string(250, ' '));
  uint8_t number = 0;
  for (const Patch& patch : fuzz_patches()) {
    seeds.emplace("container", patch.blob().read_all());
    seeds.emplace("index", index_seed(patch));
    uint8_t pick = 0;
    Buffer<uint8_t> scratch;
    for (const Segment& segment : patch.container().index().segments)
      seeds.emplace("segment", after({number, pick++}, patch.container().read(segment, scratch)));
    ++number;
  }
  const auto stream = fuzz_stream();
  number = 0;
  for (const char* key : {"head", "catalog", "versions/000000000002"}) {
    const Bytes sealed = read_key(*stream, key);
    seeds.emplace("record", after({number++}, as_bytes(split(as_text(sealed), '\n')[1])));
    seeds.emplace("envelope", Bytes(sealed.begin(), sealed.end() - 65));
  }
  add_text("envelope", concat("weightpulse-record 1 encrypted\n", std::string(80, 'a'), "\n",
                              std::string(192, 'b'), "\n"));

  const Schema schema = {{"a", DType::kBF16, {2, 2}}, {"b", DType::kF4, {8}}};
  seeds.emplace("safetensors", after(make_safetensors_headers(schema).front().raw, Bytes(12)));
  seeds.emplace("attachment",
                encode_attachment(FolderFiles{.side_files = {{"config.json", Bytes(9)}}}));
  seeds.emplace("attachment", *encode_attachment(plan_single_files(schema, {})));
  seeds.emplace("gguf", gguf_seed());
  add_text("reports", R"lines({"kind": "reports", "time": 5}
{"name": "w", "stream": "ab", "sequence": 3, "time": 1, "pause": 0.5, "made": 4, "heard": 4, "error": "e"}
{"name": "w", "id": "01", "stream": "ab", "sequence": 3, "time": 1, "pause": 0, "made": 5, "heard": 5, "ended": true, "digest": "0000000000000000000000000000000000000000000000000000000000000000"}
{"name": "(other workers)", "id": "00", "sequence": 0, "time": 0, "pause": 0, "made": 5, "heard": 5})lines");
  add_text("reports", R"lines({"kind": "reports", "time": 5}
{"name": "w", "sequence": 3e127, "time": 1, "pause": 0, "made": 4, "heard": 4})lines");
  seeds.emplace("splice", Bytes{1, 100, 2, 50, 1, 20});
  const Bytes half(4);
  seeds.emplace("shards", join({describe_share(Share(as_tensors({{schema[0], 0, half}}), {}))},
                               describe_share(Share(as_tensors({{schema[0], 4, half}}), {}))));
  add_text(
      "weight_map",
      R"({"metadata": {"total_size": [1]}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  for (
      const char* text :
      {"bytes=0-99", "[default]\nregion = x\ns3 =\n  a = b\n", "https://user:word@host/a%20b?key=1",
       "versions/000000000002",
       R"({"stream": "s", "highest": 1, "sequence": 1, "digest": "00", "step": 0, "time": 1, "files": ["a.json"]})"})
    add_text("text", text);
  return seeds;
}

}  // namespace weightpulse::test
