#include "stream/format/record.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using nlohmann::json;

void require(bool holds, const char* otherwise) {
  if (!holds) throw CorruptData(otherwise);
}

uint64_t read_count(const json& value) {
  require(value.is_number_unsigned(), "a count is not a whole number");
  return value.get<uint64_t>();
}

Digest read_digest(const json& value) {
  const Bytes bytes = from_hex(value.get<std::string>()).value_or(Bytes());
  Digest digest;
  require(bytes.size() == digest.bytes.size(), "a digest is malformed");
  std::ranges::copy(bytes, digest.bytes.begin());
  return digest;
}

json write_object(const ObjectRef& object) {
  json out = {{"key", object.key}, {"size", object.size}};
  if (!object.salt.empty()) out["salt"] = to_hex(object.salt);
  return out;
}

ObjectRef read_object(const json& in) {
  ObjectRef object = {in.at("key"), read_count(in.at("size")),
                      from_hex(in.value("salt", "")).value_or(Bytes())};
  require(object.key.starts_with(key_names::kObjects) && key_names::number_of(object.key) &&
              !object.key.ends_with(key_names::kChunkList),
          "an object's key is malformed");
  require(object.size != 0 && object.size <= kMaxObjectBytes, "an object's size is out of range");
  return object;
}

json write_link(const StoredLink& link) {
  json out = write_object(link.object);
  out["to"] = link.to;
  out["target"] = link.target.hex();
  if (link.from != 0) {
    out["from"] = link.from;
    out["base"] = link.base.hex();
  }
  for (const ObjectRef& part : link.parts) out["parts"].push_back(write_object(part));
  return out;
}

StoredLink read_link(const json& in) {
  StoredLink link = {.to = read_count(in.at("to")),
                     .target = read_digest(in.at("target")),
                     .object = read_object(in)};
  if (in.contains("from")) {
    link.from = read_count(in.at("from"));
    link.base = read_digest(in.at("base"));
  }
  for (const json& part : in.value("parts", json::array())) link.parts.push_back(read_object(part));
  require(link.bytes() <= kMaxObjectBytes, "a patch's size is out of range");
  require(link.from < link.to, "a patch runs backwards");
  return link;
}

json write_attachment(const Attachment& attachment) {
  json out = write_object(attachment.object);
  out["content"] = attachment.content;
  return out;
}

Attachment read_attachment(const json& in) { return {read_object(in), in.at("content")}; }

json write_retention(const RetentionPolicy& retention) {
  constexpr double kForever = 1e15;
  json out = {{"anchors", retention.anchors},
              {"grace", std::min(retention.grace.count(), kForever)}};
  if (retention.versions != kKeepAll) out["versions"] = retention.versions;
  return out;
}

RetentionPolicy read_retention(const json& in) {
  const RetentionPolicy retention = {read_count(in.value("versions", json(kKeepAll))),
                                     read_count(in.at("anchors")),
                                     Seconds(in.at("grace").get<double>())};
  require(retention.versions != 0 && retention.anchors != 0 && retention.grace >= Seconds(0),
          "its retention keeps nothing");
  return retention;
}

template <typename Read>
auto parse_as(std::string_view kind, std::string_view text, const std::string& label, Read read) {
  try {
    require(!is_nested_too_deeply(text), "it is nested too deeply");
    const json in = json::parse(text);
    require(in.at("kind").get<std::string>() == kind, "it is another kind of record");
    return read(in);
  } catch (const json::exception& error) {
    throw CorruptData(concat(label, " is malformed (JSON error ", error.id, ")"));
  } catch (const Error& error) {
    throw CorruptData(concat(label, " is malformed: ", error.what()));
  }
}

}  // namespace

bool Version::operator==(const Version& other) const {
  return sequence == other.sequence && digest == other.digest && step == other.step &&
         time == other.time;
}

std::vector<std::string> ObjectRef::keys() const {
  if (size <= key_names::kChunkBytes) return {key};
  return {key, concat(key, key_names::kChunkList)};
}

std::vector<ObjectRef> StoredLink::objects() const {
  std::vector<ObjectRef> all = {object};
  all.insert(all.end(), parts.begin(), parts.end());
  return all;
}

uint64_t StoredLink::bytes() const {
  uint64_t total = object.size;
  for (const ObjectRef& part : parts) total += part.size;
  return total;
}

std::vector<ObjectRef> Record::attachments() const {
  std::vector<ObjectRef> all = {tensors.object};
  if (files) all.push_back(files->object);
  if (headers) all.push_back(headers->object);
  if (untrained) all.push_back(untrained->object);
  return all;
}

std::vector<ObjectRef> Record::objects() const {
  std::vector<ObjectRef> all = attachments();
  std::ranges::copy(link.objects(), std::back_inserter(all));
  return all;
}

void check_metadata(std::string_view metadata) {
  constexpr size_t kMaxBytes = 4096;
  if (metadata.size() > kMaxBytes) {
    throw InvalidArgument(
        concat("the metadata takes ", metadata.size(), " bytes, but the limit is ", kMaxBytes));
  }
  if (!metadata.empty() &&
      (is_nested_too_deeply(metadata) || skip_bom(metadata) != metadata ||
       metadata.find('\0') != std::string_view::npos || !json::accept(metadata)))
    throw InvalidArgument("the metadata is not JSON, or is nested too deeply");
}

std::string to_json(const Record& record) {
  json out = {{"kind", record.tag.empty() ? "version" : "tag"},
              {"stream", record.stream},
              {"writer", record.writer},
              {"previous", record.previous},
              {"step", record.version.step},
              {"time", record.version.time},
              {"weights", write_link(record.link)},
              {"codec", to_string(record.codec)},
              {"tensors", write_attachment(record.tensors)},
              {"dense_bytes", record.dense_bytes},
              {"join_bytes", record.join_bytes}};
  if (record.files) out["files"] = write_attachment(*record.files);
  if (record.headers) out["headers"] = write_attachment(*record.headers);
  if (record.untrained) out["untrained"] = write_attachment(*record.untrained);
  if (record.has_views) out["views"] = true;
  if (const json retention = write_retention(record.retention); retention != write_retention({}))
    out["retention"] = retention;
  if (record.single_writer) out["single_writer"] = true;
  if (!record.version.metadata.empty()) out["metadata"] = record.version.metadata;
  if (!record.tag.empty()) out["tag"] = record.tag;
  return out.dump();
}

Record parse_record(std::string_view text, const std::string& label, std::string_view kind) {
  return parse_as(kind, text, label, [&](const json& in) {
    Record record;
    record.stream = in.at("stream");
    record.writer = in.at("writer");
    record.previous = in.at("previous");
    record.link = read_link(in.at("weights"));
    require(record.link.from == 0 || record.link.from + 1 == record.link.to,
            "its patch skips versions");
    require(in.at("step").is_number_integer(), "its step is not a whole number");
    record.version = {record.link.to, record.link.target, in.at("step"), in.at("time")};
    record.codec = parse_codec(in.at("codec").get<std::string>());
    record.tensors = read_attachment(in.at("tensors"));
    if (in.contains("files")) record.files = read_attachment(in.at("files"));
    if (in.contains("headers")) record.headers = read_attachment(in.at("headers"));
    if (in.contains("untrained")) record.untrained = read_attachment(in.at("untrained"));
    record.has_views = in.value("views", false) && record.files;
    record.dense_bytes = read_count(in.at("dense_bytes"));
    record.join_bytes = read_count(in.at("join_bytes"));
    if (in.contains("retention")) record.retention = read_retention(in.at("retention"));
    record.single_writer = in.value("single_writer", false);
    record.version.metadata = in.value("metadata", "");
    check_metadata(record.version.metadata);
    if (kind == "tag") record.tag = in.at("tag");
    return record;
  });
}

std::string to_json(const Catalog& catalog) {
  json out = {{"kind", "catalog"},
              {"stream", catalog.stream},
              {"generation", catalog.generation},
              {"shortcuts", json::array()},
              {"withdrawals", json::array()}};
  for (const StoredLink& link : catalog.links) out["shortcuts"].push_back(write_link(link));
  for (const auto& [oldest, time] : catalog.withdrawals)
    out["withdrawals"].push_back({{"oldest", oldest}, {"time", time}});
  if (catalog.thinned != 0) out["thinned"] = catalog.thinned;
  return out.dump();
}

Catalog parse_catalog(std::string_view text, const std::string& label) {
  return parse_as("catalog", text, label, [](const json& in) {
    Catalog catalog = {in.at("stream"), read_count(in.at("generation"))};
    for (const json& link : in.at("shortcuts")) catalog.links.push_back(read_link(link));
    for (const json& entry : in.at("withdrawals")) {
      const uint64_t oldest = read_count(entry.at("oldest"));
      require(oldest > catalog.oldest(), "its withdrawals are out of order");
      catalog.withdrawals.push_back({oldest, entry.at("time")});
    }
    if (in.contains("thinned")) catalog.thinned = read_count(in.at("thinned"));
    return catalog;
  });
}

}  // namespace weightpulse
