#include "stream/format/attachments.h"

#include "base/compress.h"
#include "base/text.h"
#include "stream/format/download.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxAttachmentBytes = kMaxSideBytes + (16 << 20);

std::string content_hash(ByteView content) { return to_hex(sha256(content)).substr(0, 32); }

bool is_intact(const StreamContext& context, const ObjectRef& object, bool thorough) {
  try {
    return thorough ? download(context, object) != nullptr : is_stored(context.store(), object);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return false;
  }
}

bool is_weights_name(std::string_view name) {
  return is_plain_path(name) && name.ends_with(".safetensors");
}

bool is_index_name(std::string_view name) {
  return is_plain_path(name) && name.ends_with(".safetensors.index.json");
}

std::string checked_name(bool (*is_allowed)(std::string_view), ByteView name) {
  const bool allowed = is_allowed(as_text(name));
  if (!allowed) {
    throw CorruptData(
        concat("the stream holds a file with the forbidden name ", quote(as_text(name))));
  }
  return std::string(as_text(name));
}

/// A safetensors file, of which only the header is at hand.
class HeaderOnly final : public Blob {
 public:
  HeaderOnly(uint64_t size, ByteView header) : size_(size), header_(header) {}
  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override {
    std::ranges::fill(out, 0);
    if (offset < header_.size())
      std::copy_n(&header_[offset], std::min(out.size(), header_.size() - offset), out.begin());
  }

 private:
  uint64_t size_;
  ByteView header_;
};

}  // namespace

Buffer<uint8_t> read_attachment(const StreamContext& context, const Attachment& attachment) {
  if (attachment.object.size > kMaxAttachmentBytes)
    throw CorruptData(concat(quote(attachment.object.key), " is too large"));
  const Bytes packed = context.background().run(
      [&context, object = attachment.object] { return download(context, object)->read_all(); });
  WireReader in(packed);
  return read_packed(in, kMaxAttachmentBytes);
}

Bytes encode_attachment(const Schema& schema) {
  Buffer<uint8_t> bytes;
  WireWriter out(bytes);
  for (const TensorInfo& tensor : schema) write_tensor_info(tensor, out);
  return {bytes.begin(), bytes.end()};
}

Bytes encode_attachment(const FolderFiles& files) {
  Buffer<uint8_t> bytes;
  WireWriter out(bytes);
  const auto add = [&](const std::string& name, ByteView content) {
    out.sized(as_bytes(name));
    out.sized(content);
  };
  const bool has_top = subfolder_of(files.weights_names.front()).empty();
  out.sized(as_bytes(has_top ? files.weights_names.front() : ""));
  for (const std::string& name : std::span(files.weights_names).subspan(has_top ? 1 : 0))
    add(name, {});
  for (const auto& [name, content] : files.side_files) add(name, content);
  if (!files.views.empty()) add(kViewsName, as_bytes(files.views));
  return {bytes.begin(), bytes.end()};
}

std::optional<Bytes> encode_attachment(const FilePlan& plan) {
  Buffer<uint8_t> bytes;
  WireWriter out(bytes);
  bool is_readable = std::ranges::all_of(plan.weights_names, is_weights_name);
  out.varint(plan.weights_names.size());
  for (const std::string& name : plan.weights_names) out.sized(as_bytes(name));
  out.varint(plan.files.size());
  for (const auto& [name, subfolder, header] : plan.files) {
    is_readable = is_readable && is_weights_name(name);
    out.sized(as_bytes(name));
    out.varint(subfolder.size());
    out.varint(header.file_size());
    out.sized(header.raw);
  }
  for (const auto& [name, content] : plan.indexes) {
    out.sized(as_bytes(name));
    out.sized(content);
  }
  if (!is_readable || bytes.size() > kMaxSideBytes) return std::nullopt;
  return Bytes(bytes.begin(), bytes.end());
}

Attachment attach(const StreamContext& context, ByteView content,
                  const std::optional<Attachment>& previous, uint64_t sequence, bool thorough) {
  const std::string hash = content_hash(content);
  const bool is_same = previous && previous->content == hash;
  if (is_same && is_intact(context, previous->object, thorough)) return *previous;
  Buffer<uint8_t> packed;
  write_packed(content, packed);
  const auto upload_with = [&](const Bytes& salt) {
    Upload upload(context, salt);
    upload.append(packed);
    upload.finish();
    return upload;
  };
  if (is_same) {
    const ObjectRef& lost = previous->object;
    context.warn(context.label(lost.key) + " is missing or damaged; storing it again");
    // Storing the attachment under its old key repairs the earlier versions too. Another release of
    // zstd may give other bytes, which must not be stored with the old salt.
    const uint64_t number = *key_names::number_of(lost.key);
    if (const Upload again = upload_with(lost.salt); again.ref(number).key == lost.key)
      return {again.send(context.store(), number), hash};
  }
  return {upload_with({}).send(context.store(), sequence), hash};
}

Schema decode_schema(ByteView content) {
  Schema schema;
  for (WireReader in(content); !in.rest().empty();) read_next_tensor(in, schema);
  return schema;
}

Schema read_schema(const StreamContext& context, const Record& record) {
  return decode_schema(read_attachment(context, record.tensors));
}

FolderFiles read_folder_files(const StreamContext& context, const Record& record) {
  if (!record.files) return {};
  FolderFiles files = {.weights_names = {}};
  const Buffer<uint8_t> bytes = read_attachment(context, *record.files);
  WireReader in(bytes);
  if (const ByteView top = in.sized(); !top.empty())
    files.weights_names.push_back(checked_name(is_weights_name, top));
  while (!in.rest().empty()) {
    const ByteView name = in.sized();
    const ByteView content = in.sized();
    if (as_text(name) == kViewsName) {
      if (record.has_views) files.views = as_text(content);
    } else if (is_weights_name(as_text(name)) && std::ranges::count(name, '/') != 0) {
      files.weights_names.emplace_back(as_text(name));
    } else {
      files.side_files[checked_name(is_side_file, name)].assign(content.begin(), content.end());
    }
  }
  if (files.weights_names.empty()) throw CorruptData("the stream names no file for its weights");
  return files;
}

FilePlan read_file_plan(const StreamContext& context, const Record& record) {
  FilePlan plan;
  const Buffer<uint8_t> bytes = read_attachment(context, *record.headers);
  WireReader in(bytes);
  for (uint64_t left = in.varint(); left != 0; --left)
    plan.weights_names.push_back(checked_name(is_weights_name, in.sized()));
  for (uint64_t left = in.varint(); left != 0; --left) {
    const std::string name = checked_name(is_weights_name, in.sized());
    const std::string subfolder = name.substr(0, in.varint());
    const uint64_t size = in.varint();
    const ByteView raw = in.sized();
    if (raw.size() < 8 || load<uint64_t>(raw.data()) != raw.size() - 8)
      throw CorruptData(concat("the stream's header of ", quote(name), " has the wrong length"));
    plan.files.push_back(
        {name, subfolder, read_safetensors_header(HeaderOnly(size, raw), quote(name))});
  }
  while (!in.rest().empty()) {
    Bytes& index = plan.indexes[checked_name(is_index_name, in.sized())];
    const ByteView content = in.sized();
    index.assign(content.begin(), content.end());
  }
  return plan;
}

bool is_schema_of(const Record& record, const Schema& schema) {
  return content_hash(encode_attachment(schema)) == record.tensors.content;
}

void check_stream_schema(const StreamContext& context, const Record& record, const Schema& schema) {
  if (is_schema_of(record, schema)) return;
  check_same_schema(read_schema(context, record), concat("the stream ", context.store().name()),
                    schema, "these weights");
}

}  // namespace weightpulse
